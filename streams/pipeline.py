"""Runs the core over a driver's batches, and stores the results in an order that survives a crash.

1. Events. Each row holds its findings, so this one insert settles leaf order and verdicts.
2. Trace summaries, by which a trace is found again. Without one, a replay repeats step 1 exactly.
3. Violations, to the store and then to subscribers.
4. Seals. So whatever is sealed has been published, and loading a trace publishes the rest again.

The driver moves its offset only after all four.
"""

import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import groupby, islice, takewhile
from typing import Protocol

from msgspec.structs import replace

from execproof.policies.semantics import own_rules
from execproof.schemas.entries import Entry, Erasure, Statement, Tombstones
from execproof.schemas.errors import EvidenceError
from execproof.schemas.events import POLICY, START, Event, Run, identity_of, policy_digest
from execproof.schemas.findings import Rejection, Violation
from execproof.schemas.keys import Keyring, PublicKey
from execproof.schemas.settings import Settings
from execproof.schemas.stored import StoredEvent, TraceSummary
from execproof.schemas.wire import encode_run
from execproof.sinks.store import Store
from execproof.streams.auditor import Auditor
from execproof.streams.core import Judge, TraceState, check_run, violations_of
from execproof.streams.log import read_erasures, sign_entries

REFRESH_SECONDS = 1.0  # how stale a worker's keys, policies and tombstones may be
CACHED_EVENTS = 400_000
TRACE_WEIGHT = 12  # what a trace weighs in memory before its first event, in events
TRACES_A_SWEEP = 2000
RESTORED_AT_ONCE = 256  # events


class Outputs(Protocol):
    """Each method returns only once its items are durable."""

    def violations(self, violations: Sequence[Violation]) -> None: ...

    def entries(self, entries: Sequence[Entry]) -> None: ...

    def rejections(self, rejections: Sequence[Rejection]) -> None: ...


class Audits(Protocol):
    digests: tuple[str, ...]

    def refresh(self) -> None: ...

    def learn(self, texts: dict[str, str]) -> None: ...

    def judge(self, trace_id: str) -> Judge: ...


@dataclass
class _Work:
    rows: list[StoredEvent] = field(default_factory=list)
    violations: list[Violation] = field(default_factory=list)
    rejections: list[Rejection] = field(default_factory=list)
    statements: list[Statement] = field(default_factory=list)
    grown: dict[bytes, TraceState] = field(default_factory=dict)
    partition_of: Mapping[bytes, int] = field(default_factory=dict)  # by trace id


class Pipeline:
    """Not thread-safe. After an exception it forgets its cache, so the same call can be made again."""

    def __init__(
        self,
        settings: Settings,
        store: Store,
        outputs: Outputs,
        partitions: Collection[int] = (0,),
        auditor: Audits | None = None,
        writer_keys: Callable[[], Mapping[str, PublicKey]] | None = None,
    ) -> None:
        self.capacity = CACHED_EVENTS
        self._settings = settings
        self._store = store
        self._outputs = outputs
        self._partitions = list(partitions)
        self._auditor = auditor or Auditor(settings, store)
        self._rules = own_rules()
        self._keyring = Keyring(settings.home)
        self._accepted_writers = writer_keys or self._keyring.accepted_writers
        self._tombstones = Tombstones()
        self._erasures_read_to = 0
        self._refreshed = -REFRESH_SECONDS
        self._traces: OrderedDict[bytes, tuple[float, TraceState]] = OrderedDict()  # least recent first
        self._unsealed_since: OrderedDict[bytes, float] = OrderedDict()  # of cached traces, oldest first
        self._weight = 0
        self._sweep_due: float | None = None

    def process(
        self, items: Sequence[Run | Rejection], partition_of: Mapping[bytes, int] | None = None
    ) -> None:
        """Check, audit and store a batch. A `Rejection` stands for a record that could not be read."""
        with self._working() as work:
            work.partition_of = partition_of or {}
            checked = self._check(items, work)
            self._load({run.events[0].trace_id for run, _ in checked}, work)
            for run, hashes in checked:
                self._accept(run, hashes, work)
            now = time.monotonic()
            for trace_id in work.grown:
                self._unsealed_since.setdefault(trace_id, now)
            self._seal([trace for trace in work.grown.values() if trace.ready_to_seal], work)
            self._evict(work, idle_since=0)

    def resume(self) -> None:
        """Seal, after one idle period, the traces that earlier owners of its partitions left open."""
        self._sweep_due = time.monotonic() + self._settings.idle_seconds

    def tick(self) -> None:
        """Seal the traces that went idle, or have grown unsealed for too long. Call it once a second."""
        now = time.monotonic()
        idle_since = now - self._settings.idle_seconds
        if self._traces and next(iter(self._traces.values()))[0] <= idle_since:
            with self._working() as work:
                self._evict(work, idle_since)
        overdue = idle_since - self._settings.idle_seconds
        if waiting := list(takewhile(lambda each: each[1] <= overdue, self._unsealed_since.items())):
            with self._working() as work:
                self._seal([self._traces[trace_id][1] for trace_id, _ in waiting], work)
        if self._sweep_due is not None and now >= self._sweep_due:
            self._sweep()

    def seal_all(self) -> None:
        """Seal every trace as it stands. Later events extend a trace under a new seal."""
        with self._working() as work:
            self._seal([trace for _, trace in self._traces.values()], work)
        self._sweep()

    def _sweep(self) -> None:
        after = ""
        while summaries := self._store.traces(
            "trace_id > {after:String} AND events > seal.1 AND partition IN {partitions:Array(UInt32)}",
            TRACES_A_SWEEP,
            after=after,
            partitions=self._partitions,
        ):
            after = summaries[-1].trace_id
            with self._working() as work:
                left = [
                    summary for summary in summaries if bytes.fromhex(summary.trace_id) not in self._traces
                ]
                self._seal(self._restore(left, work).values(), work)
        self._sweep_due = None

    @contextmanager
    def _working(self) -> Iterator[_Work]:
        work = _Work()
        try:
            self._refresh()
            yield work
            self._write(work)
        except BaseException:
            self._traces.clear()
            self._unsealed_since.clear()
            self._weight = 0
            self.resume()
            raise

    def _refresh(self) -> None:
        now = time.monotonic()
        if now - self._refreshed < REFRESH_SECONDS:
            return
        self._writer_keys = self._accepted_writers()
        self._log_key = self._keyring.log_key()
        self._auditor.refresh()
        size = self._store.log_size()
        if size > self._erasures_read_to:
            erasures = list(read_erasures(self._store, self._keyring, self._erasures_read_to))
            for _, erasure in erasures:
                self._tombstones.add(erasure)
            if erasures:
                self._forget_erased()
            self._erasures_read_to = size
        self._refreshed = now

    def _forget_erased(self) -> None:
        for trace_id, (_, trace) in self._traces.items():
            if trace_id in self._tombstones.trace_ids or trace.summary.started < self._tombstones.before:
                trace.forget_identities()

    def _check(self, items: Sequence[Run | Rejection], work: _Work) -> list[tuple[Run, list[bytes]]]:
        checked, policies = [], {}
        for item in items:
            if isinstance(item, Rejection):
                work.rejections.append(item)
                continue
            if item.key_id not in self._writer_keys and not work.rejections:
                self._writer_keys = self._accepted_writers()  # it may have been enrolled just now
            try:
                hashes = check_run(item, self._writer_keys)
            except EvidenceError as error:
                self._reject(item, error, work)
                continue
            if item.events[0].kind == POLICY:
                text = item.events[0].content.decode(errors="replace")
                policies[policy_digest(text)] = text
            else:
                checked.append((item, hashes))
        self._auditor.learn(policies)
        return checked

    def _reject(self, run: Run, error: EvidenceError, work: _Work) -> None:
        first = run.events[0] if run.events else None
        trace_id = first.trace_id[:16].hex() if first else ""
        record = encode_run(run) if first else b""
        partition = work.partition_of.get(first.trace_id, 0) if first else 0
        rejection = Rejection.of(str(error), f"partition {partition}", record, trace_id)
        erased = first and self._tombstones.cover(first)
        work.rejections.append(replace(rejection, record=b"") if erased else rejection)

    def _load(self, trace_ids: Collection[bytes], work: _Work) -> None:
        missing = [trace_id.hex() for trace_id in trace_ids if trace_id not in self._traces]
        restored = self._restore(self._store.traces_by_id(missing), work)
        now = time.monotonic()
        for trace_id in trace_ids:
            if trace_id in self._traces:
                trace = self._traces.pop(trace_id)[1]
            else:
                trace = restored.get(trace_id) or self._new_trace(
                    TraceSummary(trace_id.hex(), 0, "", "", "", 0, 0)
                )
                self._weight += TRACE_WEIGHT + trace.summary.events
            trace.summary.partition = work.partition_of.get(trace_id, 0)
            self._traces[trace_id] = now, trace

    def _new_trace(self, summary: TraceSummary) -> TraceState:
        return TraceState(summary, self._auditor.judge(summary.trace_id))

    def _restore(self, summaries: Sequence[TraceSummary], work: _Work) -> dict[bytes, TraceState]:
        traces = {bytes.fromhex(summary.trace_id): self._new_trace(summary) for summary in summaries}
        for trace_id, stored in groupby(self._store.events_of(summaries), lambda row: row.event.trace_id):
            trace = traces[trace_id]
            while rows := list(islice(stored, RESTORED_AT_ONCE)):
                trace.restore(rows)
                if unsealed := [row for row in rows if row.seq >= trace.summary.sealed]:
                    work.violations += violations_of(unsealed)
                    work.grown[trace_id] = trace
        return traces

    def _accept(self, run: Run, hashes: list[bytes], work: _Work) -> None:
        first = run.events[0]
        trace = self._traces[first.trace_id][1]
        if self._tombstones.subjects and first.kind == START:
            self._extend_erasure(first)
        try:
            rows = trace.accept(run, hashes, self._tombstones)
        except EvidenceError as error:
            self._reject(run, error, work)
            return
        if rows:
            self._weight += len(rows)
            work.rows += rows
            work.violations += violations_of(rows)
            work.grown[first.trace_id] = trace

    def _extend_erasure(self, start: Event) -> None:
        """Log a tombstone for a trace that was still on its way when its user was erased."""
        user_id, _ = identity_of(start)
        erased_at = self._tombstones.subjects.get(self._keyring.pseudonym(user_id), 0) if user_id else 0
        if start.time <= erased_at and start.trace_id not in self._tombstones.trace_ids:
            erasure = Erasure((start.trace_id.hex(),), "", 0, time.time_ns() // 1000)
            # Logged first: a blank body that no tombstone covers would look like tampering.
            self._outputs.entries(sign_entries([erasure], self._log_key))
            self._tombstones.add(erasure)

    def _seal(self, traces: Collection[TraceState], work: _Work) -> None:
        now, audits = time.time_ns() // 1000, self._auditor.digests
        work.statements += [trace.seal(now, audits, self._rules) for trace in traces if trace.unsealed]
        for trace in traces:
            self._unsealed_since.pop(bytes.fromhex(trace.summary.trace_id), None)

    def _evict(self, work: _Work, idle_since: float) -> None:
        """Seal and forget idle traces, and the least recent while memory is short."""
        evicted = []
        while self._traces:
            touched, trace = next(iter(self._traces.values()))
            # The last one stays, or a trace larger than the cache would be loaded for every batch.
            if touched > idle_since and (self._weight <= self.capacity or len(self._traces) == 1):
                break
            self._traces.popitem(last=False)
            self._weight -= TRACE_WEIGHT + trace.summary.events
            evicted.append(trace)
        self._seal(evicted, work)

    def _write(self, work: _Work) -> None:
        self._store.add_events(work.rows)
        self._store.add_traces(trace.summary for trace in work.grown.values())
        if work.violations:
            self._store.add_violations(work.violations)
            self._outputs.violations(work.violations)
        if work.rejections:
            self._store.add_rejections(work.rejections)
            self._outputs.rejections(work.rejections)
        if work.statements:
            self._outputs.entries(sign_entries(work.statements, self._log_key))
