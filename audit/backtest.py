"""What stored history would have met under another policy set. It only reads the store."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import count, groupby
from typing import Any

import msgspec

from execproof.policies.engine import Decision
from execproof.policies.recorded import (
    NO_DETAIL,
    STAGES,
    UNREADABLE,
    Detail,
    RecordedTrace,
    Writer,
    detail_of,
)
from execproof.policies.rehearsal import Rehearsal
from execproof.policies.sets import PolicySet
from execproof.policies.step import NOT_ALLOWED, UNCOUNTED, Step
from execproof.schemas.events import ACTION, ALERT, ALLOW, BLOCKED, FAILED, IMPORTED, OBSERVATION
from execproof.schemas.findings import BUILT_IN
from execproof.schemas.stored import StoredEvent
from execproof.sinks.store import Store

_GOES_AHEAD = (ALLOW, ALERT)
_CAUSES = (NOT_ALLOWED, UNCOUNTED)


class Change(msgspec.Struct):
    trace_id: str
    seq: int
    time: int
    kind: str
    tool: str
    verdict_before: str
    verdict_after: str
    fires: list[str]  # policies that would fire and did not
    stops: list[str]  # policies that fired and would not


class Report(msgspec.Struct):
    traces: int = 0
    actions: int = 0
    violations: Counter[str] = msgspec.field(default_factory=Counter)  # by policy, under the new set
    unevaluated: Counter[str] = msgspec.field(default_factory=Counter)
    erased: int = 0  # steps that could not be judged
    newly_blocked: int = 0
    newly_allowed: int = 0
    changed: int = 0
    changes: list[Change] = []  # the first of them


class _Trace:
    def __init__(self) -> None:
        self.recorded = RecordedTrace()
        self.attempted: set[str] = set()  # as it would have been
        self.succeeded: set[str] = set()
        self.running: dict[Any, tuple[Step, Decision] | None] = {}  # None if it would have been blocked


def backtest(
    store: Store,
    policies: PolicySet,
    *,
    since: int = 0,
    until: int | None = None,
    agent: str | None = None,
    max_changes: int = 1000,
    progress: Callable[[int], None] | None = None,
) -> Report:
    """Over the traces that started in `[since, until)`, in microseconds. Counters start at zero."""
    run = _Backtest(policies, max_changes)
    rows = _stored_events(store, since, until, progress)
    for row, trace in _in_time_order(rows, interleave=policies.shared_state() is not None):
        run.take(row, trace, agent in (None, row.event.agent))
    return run.report


def _stored_events(
    store: Store, since: int, until: int | None, progress: Callable[[int], None] | None
) -> Iterator[StoredEvent]:
    where = f"started >= fromUnixTimestamp64Micro({since:d}, 'UTC')"
    if until is not None:
        where += f" AND started < fromUnixTimestamp64Micro({until:d}, 'UTC')"
    for page in store.event_pages(where):
        yield from page
        if progress:
            progress(len(page))


def _in_time_order(rows: Iterable[StoredEvent], interleave: bool) -> Iterator[tuple[StoredEvent, _Trace]]:
    """Traces come by their start. Only those that overlap are held, each in its own order."""
    waiting: list[tuple[int, int, StoredEvent, _Trace]] = []
    arrival = count()
    for (started, _), events in groupby(rows, lambda row: (row.started, row.event.trace_id)):
        while waiting and waiting[0][0] <= started:
            yield heapq.heappop(waiting)[2:]
        trace, time = _Trace(), started
        for row in events:
            if interleave:
                time = max(time, row.event.time)
                heapq.heappush(waiting, (time, next(arrival), row, trace))
            else:
                yield row, trace
    while waiting:
        yield heapq.heappop(waiting)[2:]


class _Backtest:
    def __init__(self, policies: PolicySet, max_changes: int) -> None:
        self.report = Report()
        self._engine, self._max_changes = Rehearsal(policies), max_changes

    def take(self, row: StoredEvent, trace: _Trace, wanted: bool) -> None:
        event = row.event
        writer = trace.recorded.enter(event)
        try:
            detail = detail_of(event)
        except UNREADABLE:
            detail = NO_DETAIL
        if wanted:
            self.report.traces += row.seq == 0
            self.report.actions += event.kind == ACTION
            if event.kind in STAGES and event.erased:
                self.report.erased += 1
            elif event.kind in STAGES:
                self._step(row, trace, writer, detail)
        trace.recorded.leave(writer, event, detail)

    def _step(self, row: StoredEvent, trace: _Trace, writer: Writer, detail: Detail) -> None:
        event, call = row.event, (row.event.writer, detail.id)
        if event.kind == ACTION:
            self._action(row, trace, writer, detail)
        elif event.kind != OBSERVATION:
            self._judge(row, trace, writer, detail)
        elif (running := trace.running.pop(call, ())) is not None:
            self._judge(row, trace, writer, detail)
            if running:
                self._finish(trace, *running, not event.flags & FAILED)

    def _action(self, row: StoredEvent, trace: _Trace, writer: Writer, detail: Detail) -> None:
        event = row.event
        judged = self._judge(row, trace, writer, detail)
        assert judged is not None
        step, decision = judged
        if not event.flags & BLOCKED:
            trace.running[event.writer, detail.id] = None if decision.blocked else judged
        if not decision.blocked:
            trace.attempted.add(event.tool)
            self._engine.ran(step, "attempted")
            if event.flags & BLOCKED:  # it never ran, and is taken to succeed
                self._finish(trace, step, decision, True)

    def _finish(self, trace: _Trace, step: Step, decision: Decision, ok: bool) -> None:
        self._engine.finished(step, decision, ok)
        if ok:
            trace.succeeded.add(step.tool)
            self._engine.ran(step, "succeeded")

    def _judge(
        self, row: StoredEvent, trace: _Trace, writer: Writer, detail: Detail
    ) -> tuple[Step, Decision] | None:
        event, record = row.event, detail.policy
        if not self._engine.applies(
            STAGES[event.kind], event.tool if event.kind in (ACTION, OBSERVATION) else ""
        ):
            if row.findings:
                self._compare(row, ALLOW, [], ())
            return None
        step, masked = trace.recorded.step(writer, event, detail, as_decided=False)
        step.attempted, step.succeeded = trace.attempted, trace.succeeded
        approved, answers = (record.approved, record.opa) if record else (False, None)
        found = self._engine.rehearse(step, not event.flags & IMPORTED, approved, masked, answers)
        self._compare(row, found.decision.verdict, [*found.fired], found.unevaluated)
        return step, found.decision

    def _compare(
        self, row: StoredEvent, verdict: str, fired: list[str], unevaluated: tuple[str, ...]
    ) -> None:
        report, event = self.report, row.event
        was = event.verdict or ALLOW
        if not (fired or unevaluated or row.findings or verdict != was):
            return
        report.violations.update(fired)
        report.unevaluated.update(unevaluated)
        names = [finding.policy_id for finding in row.findings]
        before = [name for name in names if not name.startswith(BUILT_IN) or name in _CAUSES]
        fires = [name for name in fired if name not in before]
        stops = [name for name in before if name not in fired and name not in unevaluated]
        if unevaluated and verdict in _GOES_AHEAD and not (fires or stops):
            return  # nothing is known to change
        if fires or stops or verdict != was:
            report.changed += 1
            report.newly_blocked += was in _GOES_AHEAD and verdict not in _GOES_AHEAD
            report.newly_allowed += was not in _GOES_AHEAD and verdict in _GOES_AHEAD
            if len(report.changes) < self._max_changes:
                place = (event.trace_id.hex(), row.seq, event.time, event.kind, event.tool)
                report.changes.append(Change(*place, was, verdict, fires, stops))
