"""Holding what SQL users read against the signed events: copied columns, summaries and violations."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from execproof.anchoring.trace_check import CheckedEvent, TraceCheck
from execproof.schemas.entries import Seal, Tombstones
from execproof.schemas.errors import EvidenceError
from execproof.schemas.events import START, identity_of
from execproof.schemas.findings import Violation
from execproof.schemas.stored import StoredEvent
from execproof.sinks.store import Store

_NOBODY = ("", "")
_VIOLATION = Violation.__struct_fields__
_Allowed = tuple[tuple[str, str], ...]  # the users and sessions that a row may show, the signed one first
_ONLY_NOBODY: _Allowed = (_NOBODY,)


class Summary(NamedTuple):
    """A row of `trace_rows`."""

    trace_id: str
    started: int
    agent: str
    user_id: str
    session: str
    events: int
    sealed: int
    seal_index: int
    root: str
    faults: str


class Copies(NamedTuple):
    """What the store derived from one trace."""

    summary: Summary | None
    violations: Sequence[Sequence[Any]]  # the fields of `Violation`, with the time in microseconds


def read_summaries(store: Store, where: str, limit: int, **parameters: Any) -> list[Summary]:
    columns = (
        "toUnixTimestamp64Micro(started), agent, user_id, session, events, seal.1, seal.2, seal.3, seal.4"
    )
    sql = f"SELECT trace_id, {columns} FROM trace_rows FINAL WHERE {where} ORDER BY trace_id LIMIT {limit:d}"
    return [Summary(*row) for row in store.select(sql, **parameters)]


def read_violations(
    store: Store, where: str, limit: int | None, **parameters: Any
) -> Sequence[Sequence[Any]]:
    columns = ", ".join("toUnixTimestamp64Micro(time)" if name == "time" else name for name in _VIOLATION)
    sql = f"SELECT {columns} FROM violation_rows FINAL WHERE {where} ORDER BY time, id"
    return store.select(sql + (f" LIMIT {limit:d}" if limit else ""), **parameters)


class ColumnCheck:
    """Wraps a trace's check. What an erasure covers may be blank, and nothing else may differ."""

    def __init__(self, check: TraceCheck, copies: Copies, tombstones: Tombstones) -> None:
        self.unerased = 0  # bodies that an erasure covers, but that are still there
        self._check = check
        self._summary = copies.summary
        self._violations: dict[int, list[Sequence[Any]]] = {}
        for stored in copies.violations:
            self._violations.setdefault(stored[2], []).append(stored)
        self._tombstones = tombstones
        self._writers: dict[bytes, _Allowed] = {}
        self._started = 0

    def runs(
        self, rows: Iterable[StoredEvent], seals: Sequence[tuple[int, Seal]], settled: int
    ) -> Iterator[list[CheckedEvent]]:
        """The summary must show the seals among the log's first `settled` entries."""
        for run in self._check.runs(rows):
            self._check_run(run)
            yield run
        if self._violations:
            problem = "it has a violation row, but there is no such event"
            raise self._check.fault(min(self._violations), problem)
        self._check_summary(seals, settled)

    def _check_run(self, run: Iterable[CheckedEvent]) -> None:
        fault, cover, writers = self._check.fault, self._tombstones.cover, self._writers
        for checked in run:
            row = checked.row
            event = row.event
            covered = cover(event)
            if event.kind == START:
                forgettable = covered or row.started < self._tombstones.before
                writers[event.writer] = (
                    (identity_of(event), _NOBODY) if forgettable else (identity_of(event),)
                )
            elif covered and event.salt:
                self.unerased += 1
            allowed = writers.get(event.writer, _ONLY_NOBODY) if event.salt else _ONLY_NOBODY
            if covered:
                allowed += _ONLY_NOBODY
            if not row.seq:
                self._started = event.time
                self._check_start(row, allowed)
            if row.started != self._started:
                raise fault(row.seq, "its column started is not the time of the trace's first event")
            if (row.user_id, row.session) not in allowed:
                column = "user_id" if row.user_id != allowed[0][0] else "session"
                raise fault(row.seq, f"its column {column} is not what was signed")
            if row.findings or row.seq in self._violations:
                self._check_violations(row, allowed)

    def _check_start(self, first: StoredEvent, allowed: _Allowed) -> None:
        if summary := self._summary:
            if (summary.started, summary.agent) != (first.event.time, first.event.agent):
                raise self._wrong_summary("has another start or agent than was signed")
            if (summary.user_id, summary.session) not in allowed:
                raise self._wrong_summary("has another user_id or session than was signed")

    def _check_violations(self, row: StoredEvent, allowed: _Allowed) -> None:
        due = {found.policy_id: found for found in row.findings}
        for stored in self._violations.pop(row.seq, ()):
            claimed = dict(zip(_VIOLATION, stored, strict=True))
            policy, identity = claimed["policy_id"], (claimed["user_id"], claimed["session"])
            if policy not in due:
                raise self._check.fault(
                    row.seq, f"it has a violation row of {policy[:100]} that no worker found"
                )
            violation = Violation.of(
                due.pop(policy), row.event, row.seq, *(identity if identity in allowed else allowed[0])
            )
            signed = msgspec.structs.asdict(violation) | {
                "time": row.event.time,
                "notify": list(violation.notify),
            }
            if changed := [name for name in _VIOLATION if claimed[name] != signed[name]]:
                problem = f"in its violation row of {policy}, the column {changed[0]} is not what was signed"
                raise self._check.fault(row.seq, problem)
        if due and row.seq < self._check.sealed:
            raise self._check.fault(row.seq, f"its violation row of {min(due)} is missing")

    def _check_summary(self, seals: Sequence[tuple[int, Seal]], settled: int) -> None:
        summary = self._summary
        shown = [(seal.size, index, seal.root, ",".join(seal.faults)) for index, seal in seals]
        least = max((one[:2] for one in shown if one[1] < settled), default=(0, 0))
        if summary is None:
            if least[0]:
                raise self._wrong_summary("is missing")
        elif not least[0] <= summary.events <= self._check.size or not self._check.size:
            raise self._wrong_summary(f"counts {summary.events} events, and the store has {self._check.size}")
        elif summary[6:] not in [(0, 0, "", ""), *shown] or (summary.sealed, summary.seal_index) < least:
            raise self._wrong_summary("has another root or status than the log")

    def _wrong_summary(self, problem: str) -> EvidenceError:
        return EvidenceError(f"trace {self._check.trace_id}: its row in the view traces {problem}")
