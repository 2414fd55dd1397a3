"""Whether each counter's recorded totals add up across traces."""

import sqlite3
from bisect import bisect_right, insort
from collections.abc import Iterator
from decimal import Decimal
from itertools import groupby

import msgspec

from execproof.policies.counters import KEEP_IDLE
from execproof.policies.recompute import Contradiction, recorded_number
from execproof.policies.recorded import UNREADABLE, detail_of
from execproof.policies.replay import Lookup
from execproof.policies.values import EXACT, ZERO
from execproof.schemas.events import IMPORTED, Event

_FORGETTING = 600_000_000  # a user's keys are dropped at most this long before the erasure is logged

# A key that lay idle, or whose owner was erased, may have begun again, so each stretch is checked alone.
_IN_ORDER = f"""
SELECT key, stretch, ordinal, total, amount, returns, time, rolling, name, trace_id, seq
FROM (SELECT *, total(amount IS NOT NULL AND (time - latest >= {KEEP_IDLE} OR (ordinal = 1
            AND EXISTS (SELECT 1 FROM erasures WHERE at BETWEEN latest AND time + {_FORGETTING}))))
        OVER (PARTITION BY key ORDER BY time) AS stretch
    FROM (SELECT *, max(iif(amount IS NULL, NULL, time))
        OVER (PARTITION BY key ORDER BY time ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS latest
        FROM counts))
ORDER BY key, stretch, ordinal, amount IS NULL, time, trace_id, seq
"""


class Discrepancy(msgspec.Struct, frozen=True):
    trace_id: str
    seq: int
    counter: str
    reason: str


class CounterTotals:
    """Takes events in any order. They are sorted in a temporary file, so memory stays bounded."""

    def __init__(self, sets: Lookup) -> None:
        self.checked = 0
        self.gaps = 0  # places where an addition is not on record: it was erased, or its writer died
        self._sets = sets
        self._db = sqlite3.connect("")
        self._db.execute(
            "CREATE TABLE counts (key, ordinal, total, amount, returns, time, rolling, name, trace_id, seq)"
        )
        self._db.execute("CREATE TABLE erasures (at INTEGER PRIMARY KEY)")

    def user_erased(self, time: int) -> None:
        self._db.execute("INSERT OR IGNORE INTO erasures VALUES (?)", (time,))

    def add(self, event: Event, seq: int) -> None:
        """What cannot be read is left to TraceReplay, which reports it."""
        if event.flags & IMPORTED or (b"ordinal" not in event.detail and b"\\u" not in event.detail):
            return
        try:
            record = detail_of(event).policy
            policies = self._sets(record.set) if record else None
            for count in record.counters if record and policies else ():
                counter = policies.counters.get(count.name) if policies else None
                if counter is not None and counter.window != "trace":
                    numbers = (count.ordinal, count.total, count.add, count.of, event.time, counter.rolling)
                    row = (count.key, *numbers, count.name, event.trace_id.hex(), seq)
                    self._db.execute("INSERT INTO counts VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", row)
        except UNREADABLE:
            return

    def discrepancies(self) -> Iterator[Discrepancy]:
        """Call once, after the last `add`."""
        for _, rows in groupby(self._db.execute(_IN_ORDER), key=lambda row: row[:2]):
            series = _Series()
            for _, _, ordinal, total, amount, returns, time, rolling, name, trace_id, seq in rows:
                self.checked += 1
                try:
                    added = None if amount is None else recorded_number(amount)
                    series.take(ordinal, recorded_number(total), added, returns, time, rolling)
                except Contradiction as contradiction:
                    yield Discrepancy(trace_id, seq, name, str(contradiction))
            self.gaps += series.gaps
        self._db.close()


class _Series:
    def __init__(self) -> None:
        self.ordinal, self.total, self.gaps = 0, ZERO, 0
        self._amounts: dict[int, Decimal] = {}  # by ordinal, since the last gap; without lapsed ones
        self._times: list[tuple[int, int]] = []  # time and ordinal, in a rolling window
        self._inside = ZERO  # the sum of `_amounts`
        self._whole_from = 0  # every change after this ordinal has been seen

    def take(
        self,
        ordinal: int,
        total: Decimal,
        added: Decimal | None,
        returns: int | None,
        time: int,
        rolling: int,
    ) -> None:
        seen = ordinal - (added is not None)
        if seen < self.ordinal:
            raise Contradiction(
                "two calls claim one ordinal: one did not count the other, or the state store lost it"
            )
        if seen > self.ordinal:
            if added is None:
                return
            self.gaps += 1
            self.total, self._inside, self._amounts, self._times, self._whole_from = total, ZERO, {}, [], seen
        lapsed = (
            self._times[: bisect_right(self._times, (time - rolling, ordinal))] if returns is None else []
        )
        least = self._inside if rolling else self.total
        for _, earlier in lapsed:
            least = EXACT.subtract(least, self._amounts.get(earlier, ZERO))
        holds = least <= total <= self.total
        if added is not None:
            del self._times[: len(lapsed)]
            for _, earlier in lapsed:
                self._amounts.pop(earlier, None)
            self.ordinal, self.total = ordinal, EXACT.add(total, added)
            self._inside = least if rolling else ZERO
            self._note(ordinal, added, returns, time if rolling else None)
        if not holds:
            raise Contradiction("the recorded total is not the sum of the additions before it")

    def _note(self, ordinal: int, added: Decimal, returns: int | None, time: int | None) -> None:
        if returns is None:
            if added < 0:
                raise Contradiction("a negative amount was added")
            self._amounts[ordinal], self._inside = added, EXACT.add(self._inside, added)
            if time is not None:
                insort(self._times, (time, ordinal))
            return
        given = self._amounts.pop(returns, None)
        self._inside = EXACT.subtract(self._inside, given or ZERO)
        if returns > self._whole_from and given != added.copy_negate():
            raise Contradiction("an amount was given back that had not been added")
