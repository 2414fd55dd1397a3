"""Checking that each counter's recorded totals add up across traces.

Every change of a counter's key has an ordinal and records the total before it. A missing ordinal, left
by a crash or an erasure, makes the next total unknown. It is counted, and is no fault.
"""

import heapq
import sqlite3
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from decimal import Decimal
from itertools import groupby
from typing import NamedTuple

from execproof.anchoring.trace_check import CheckedEvent
from execproof.policies.recompute import Contradiction, recorded_number
from execproof.policies.recorded import UNREADABLE, detail_of
from execproof.policies.replay import MISMATCH, Lookup
from execproof.policies.values import EXACT, ZERO
from execproof.schemas.events import IMPORTED

_ERASURE_SLACK = 3600 * 10**6  # an erasure removes counters some time after it is logged


class _Count(NamedTuple):
    key: str
    life: int  # a key that expires or is erased starts again from ordinal 1
    ordinal: int
    time: int
    total: str
    added: str | None
    of: int | None
    keep: int
    rolling: int
    name: str
    action: str
    trace_id: str
    seq: int


class CounterCheck:
    """`note` every checked event, then exhaust `problems`."""

    def __init__(self, db: sqlite3.Connection, sets: Lookup) -> None:
        self.changes = 0
        self.unknown = 0  # changes whose predecessor is not in the store
        self._db = db
        self._sets = sets
        db.execute(f"CREATE TABLE counts ({', '.join(_Count._fields)})")
        db.execute("CREATE TABLE lives AS SELECT * FROM counts")
        self._values = ", ".join("?" * len(_Count._fields))

    def note(self, checked: CheckedEvent) -> None:
        event = checked.row.event
        if b'"counters"' not in event.detail and b"\\u" not in event.detail:
            return
        if event.flags & IMPORTED or checked.outcome == MISMATCH:
            return  # an import counts in memory, and a forged verdict is on record already
        try:
            detail = detail_of(event)
        except UNREADABLE:
            return
        record = detail.policy
        policies = self._sets(record.set) if record else None
        for count in record.counters if record else ():
            counter = policies.counters.get(count.name) if policies else None
            if counter and max(abs(count.ordinal), abs(count.of or 0)) < 1 << 62:
                row = (
                    count.key, 0, count.ordinal, event.time, count.total, count.add, count.of, counter.keep,
                    counter.rolling or 0, count.name, str(detail.id), event.trace_id.hex(), checked.row.seq,
                )  # fmt: skip
                self._db.execute(f"INSERT INTO counts VALUES ({self._values})", row)

    def problems(self, erasures: Sequence[int]) -> Iterator[str]:
        """`erasures` are the times at which users were erased, in order."""
        self._db.executemany(f"INSERT INTO lives VALUES ({self._values})", self._with_lives(erasures))
        rows = self._db.execute("SELECT * FROM lives ORDER BY key, life, ordinal, added IS NULL, time")
        for _, counts in groupby(map(_Count._make, rows), lambda count: count[:2]):
            series = _Series()
            for count in counts:
                try:
                    series.take(count)
                except Contradiction as problem:
                    yield f"trace {count.trace_id}, event {count.seq}: counter {count.name}: {problem}"
            self.changes += series.changes
            self.unknown += series.unknown

    def _with_lives(self, erasures: Sequence[int]) -> Iterator[_Count]:
        rows = map(_Count._make, self._db.execute("SELECT * FROM counts ORDER BY key, time"))
        for _, counts in groupby(rows, lambda count: count.key):
            life, last = 0, None
            for count in counts:
                if count.added is not None and count.of is None:
                    if last and count.ordinal == 1:
                        after = bisect_left(erasures, last.time - _ERASURE_SLACK)
                        erased = after < len(erasures) and erasures[after] <= count.time
                        life += erased or count.time - last.time >= last.keep
                    last = count
                yield count._replace(life=life)


class _Series:
    """One life of one key, in the order of its ordinals."""

    def __init__(self) -> None:
        self.changes = self.unknown = 0
        self._last: _Count | None = None
        self._ordinal, self._total = 0, ZERO
        self._live: dict[int, Decimal] = {}  # of a rolling window: additions known to be inside it
        self._lapsing: list[tuple[int, int]] = []
        self._floor = ZERO  # their sum

    def take(self, count: _Count) -> None:
        total, last = recorded_number(count.total), self._last
        if count.added is None:
            if count.ordinal == self._ordinal and not count.rolling and total != self._total:
                raise Contradiction("the total that it read is not the sum of the earlier calls")
            return
        if last and count.ordinal == last.ordinal:
            if (count.action, count.total, count.added) != (last.action, last.total, last.added):
                raise Contradiction(f"its total leaves out event {last.seq} of trace {last.trace_id}")
            return
        added, follows = recorded_number(count.added), count.ordinal == self._ordinal + 1
        most = self._total
        self._last, self._ordinal, self._total = count, count.ordinal, EXACT.add(total, added)
        self.changes += 1
        if not follows:
            self.unknown += 1
            self._live, self._lapsing, self._floor = {}, [], ZERO
        least = self._slide(count, added) if count.rolling else most
        if follows and not least <= total <= most:
            raise Contradiction("the total that it recorded is not the sum of the earlier calls")

    def _slide(self, count: _Count, added: Decimal) -> Decimal:
        """The least that the window can have held before this change."""
        while count.of is None and self._lapsing and self._lapsing[0][0] <= count.time - count.rolling:
            self._drop(heapq.heappop(self._lapsing)[1])
        least = self._floor
        if count.of is None:
            heapq.heappush(self._lapsing, (count.time, count.ordinal))
            self._live[count.ordinal], self._floor = added, EXACT.add(self._floor, added)
        else:
            self._drop(count.of)
        return least

    def _drop(self, ordinal: int) -> None:
        self._floor = EXACT.subtract(self._floor, self._live.pop(ordinal, ZERO))
