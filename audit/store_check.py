"""Verifying the whole store, in bounded memory, while workers write.

Workers write events, summaries, violations, log entries, summaries' seals, and last a checkpoint. The
check reads so that whatever a row rests on is read after that row. Work in flight is then only pending.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from itertools import chain, groupby
from operator import attrgetter

from execproof.anchoring.anchors.base import Level
from execproof.anchoring.checkpoint import Checkpoint, parse_checkpoint, verify_checkpoint
from execproof.anchoring.evidence import add_tombstone, unsettled
from execproof.anchoring.trace_check import CheckedEvent, Grounds, PolicyTexts, TraceCheck, check_policy_text
from execproof.anchoring.trust import Trust
from execproof.audit import pages
from execproof.audit.columns import ColumnCheck, Copies
from execproof.audit.log_check import PAGE, LogCheck, check_since
from execproof.audit.outcome import MAX_NAMED
from execproof.audit.proofs import check_stored_trace, read_tombstones
from execproof.audit.scratch import Scratch
from execproof.audit.store_report import Covered, StoreReport
from execproof.audit.table_check import check_definitions, check_texts
from execproof.policies.replay import MISMATCH
from execproof.policies.totals import CounterTotals
from execproof.schemas.entries import Erasure, Seal, Tombstones
from execproof.schemas.errors import EvidenceError, Unavailable
from execproof.schemas.keys import LOG, WRITER, Keyring
from execproof.schemas.stored import StoredEvent
from execproof.sinks.store import Store
from execproof.streams.anchorer import read_anchors_back
from execproof.streams.log import last_signed_file, log_origin

# What the engine says of a file that is not as it was written.
_DAMAGED = re.compile(
    r"\((CHECKSUM_DOESNT_MATCH|CORRUPTED_DATA|UNKNOWN_CODEC|CANNOT_DECOMPRESS|TOO_LARGE_SIZE_COMPRESSED)\)"
)
_TRACE_ID = attrgetter("event.trace_id")

Progress = Callable[[int, int], None]  # rows done, and rows in all


def verify_store(
    store: Store,
    trust: Trust | None = None,
    since: Checkpoint | None = None,
    progress: Progress = lambda done, total: None,
    *,
    ask_anchors: bool = True,
    excuse: int = 0,
) -> StoreReport:
    """Raises EvidenceError for a store that was changed or a verdict that is forged, as a bundle does."""
    report = examine_store(store, trust, since, progress, ask_anchors=ask_anchors, excuse=excuse)
    report.check_verdicts()
    return report


def examine_store(
    store: Store,
    trust: Trust | None,
    since: Checkpoint | None,
    progress: Progress,
    *,
    ask_anchors: bool,
    excuse: int = 0,
) -> StoreReport:
    """Raises EvidenceError, naming the first problems on a line each. Without `trust`, uses the home's.

    Verdicts that the worker flagged are left to `StoreReport.check_verdicts`, which passes over those that
    the log's first `excuse` entries seal.
    """
    with closing(Scratch()) as scratch:
        check = _StoreCheck(store, trust, scratch, progress, excuse)
        try:
            check.run(since, ask_anchors)
        except Unavailable as error:
            if damage := _DAMAGED.search(str(error)):
                check.fail(f"a file of the store was changed or damaged ({damage[1]}): {str(error)[:200]}")
            if not check.problems:
                raise
    if more := check.failures - len(check.problems):
        check.problems.append(f"and {more:,} more")
    if check.problems:
        raise EvidenceError("\n".join(check.problems))
    if check.obstacle and not check.report.new_forgery:
        raise check.obstacle
    return check.report


def shows_sealed_traces_as_open(store: Store) -> bool:
    """A catch-up would seal those again as they now stand, and write their violations again."""
    shown = "SELECT trace_id AS id, seal.1 AS sealed FROM trace_rows FINAL WHERE events > seal.1"
    return bool(store.value(f"{shown} LIMIT 1")) and bool(
        store.value(
            f"SELECT 1 FROM log_rows JOIN ({shown}) AS shown ON JSONExtractString(statement, 'trace_id') = id"
            " WHERE JSONExtractUInt(statement, 'size') > sealed LIMIT 1"
        )
    )


class _StoreCheck:
    def __init__(
        self, store: Store, trust: Trust | None, scratch: Scratch, progress: Progress, excuse: int
    ) -> None:
        self.report = StoreReport()
        self.problems: list[str] = []
        self.failures = 0
        self.obstacle: Unavailable | None = None
        self._store = store
        self._pinned = trust
        self._scratch = scratch
        self._progress = progress
        self._excuse = excuse
        self._tombstones = Tombstones()
        self._sets = PolicyTexts(store.policy_text)
        self._counters = CounterTotals(self._sets.get)
        self._done = self._total = self._erasures_read_to = 0

    def run(self, since: Checkpoint | None, ask_anchors: bool) -> None:
        store, report = self._store, self.report
        check_definitions(store)
        with self._collecting():
            check_texts(store)
        memory = last_signed_file(store.settings)
        remembered = parse_checkpoint(memory.read_text("utf-8")) if memory.exists() else None
        promised = store.value("SELECT max(size) FROM receipt_rows")
        if latest := store.latest_checkpoint():
            report.size, report.note = latest.size, latest.note
        for summaries in pages.summaries(store):
            self._scratch.add_summaries(summaries)
        size = self._erasures_read_to = store.log_size()
        self._total = size + store.value("SELECT count() FROM event_rows")
        self._load_trust()
        with self._collecting():
            if (signed := max(report.size, promised)) > size:
                raise EvidenceError(f"the log was rolled back: it had size {signed}, and now has {size}")
            self._check_log(size)
            self._check_signer()
            for earlier in filter(None, (since, remembered)):
                check_since(store, earlier, size)
            self._check_traces()
        if not report.note and self._trust.origin != log_origin(store.settings):
            self.obstacle = Unavailable(f"the store holds nothing of the log {self._trust.origin}")
        if ask_anchors:
            with self._collecting():
                self._ask_anchors()
        for level in (level for level in Level if level > report.level):
            first = store.log_rows("idx = {first:UInt64}", first=report.reach(level))
            report.lacking_since[level] = first[0].logged if first else 0

    def _ask_anchors(self) -> None:
        store, report = self._store, self.report
        report.readings, report.retired = read_anchors_back(
            store.settings, lambda: nullcontext(store), self._trust.anchors
        )
        for reading in report.readings:
            if isinstance(reading.error, EvidenceError):
                self.fail(str(reading.error))
        # A log that was rolled back to a cosigned checkpoint still has that receipt.
        report.anchored = [
            Covered(size, one._replace(level=min(one.level, Level.TIMESTAMPED)))
            for size, one in report.anchored
        ]

    def _load_trust(self) -> None:
        self._trust = self._pinned or Trust.of_home(self._store.settings)
        writers = Keyring(self._store.settings.home).quickened(WRITER, self._trust.keys_of(WRITER))
        self._grounds = Grounds(writers, self._tombstones, self._sets)

    def _check_log(self, size: int) -> None:
        check = LogCheck(self._store, self._trust)
        self._scratch.add_seals(self._seals(check, size))
        self.report.checkpoints, self.report.anchored = check.checkpoints, list(check.anchored.values())

    def _check_signer(self) -> None:
        """Whoever stole a log key can sign a whole other log, but not the entry that revokes it."""
        keys = self._trust.keys_of(LOG).values()
        if any(key.until is not None for key in keys):
            if not self.report.note:
                raise EvidenceError("the log was rolled back to before a log key was revoked")
            verify_checkpoint(
                self.report.note, self._trust.origin, [key for key in keys if key.until is None]
            )

    def _seals(self, check: LogCheck, size: int) -> Iterator[tuple[int, Seal]]:
        for row, statement in check.entries(size):
            if isinstance(statement, Seal):
                yield row.index, statement
            elif isinstance(statement, Erasure):
                add_tombstone(self._tombstones, row.index, statement)
                self.report.erasures += 1
                if statement.subject:
                    self._counters.user_erased(statement.time)
            elif statement is None:
                self.report.strays += 1
            if row.index % PAGE == PAGE - 1 or row.index == size - 1:
                self._advance(row.index + 1 - self._done)

    def _check_traces(self) -> None:
        store, scratch, report = self._store, self._scratch, self.report
        for violations in pages.violations(store):
            scratch.add_violations(violations)
        scratch.index()
        for digest, text in pages.policies(store):
            with self._collecting():
                check_policy_text(digest, text)
        for raw_id, rows in groupby(chain.from_iterable(self._event_pages()), _TRACE_ID):
            trace_id = raw_id.hex()
            if taken := scratch.take(trace_id):
                self._check_trace(trace_id, rows, *taken)
            else:
                self.fail(f"trace {trace_id}: its events do not agree on the column started")
        for trace_id, seals in scratch.untaken():
            held = f"the log's entry {seals[0][0]} seals it" if seals else "the views show it"
            self.fail(f"trace {trace_id[:64]}: all its events are missing, though {held}")
        for wrong in self._counters.discrepancies():
            self.fail(f"trace {wrong.trace_id}, event {wrong.seq}: counter {wrong.counter}: {wrong.reason}")
        report.totals, report.total_gaps = self._counters.checked, self._counters.gaps

    def _event_pages(self) -> Iterator[list[StoredEvent]]:
        for page in self._store.event_pages():
            self._scratch.fetch(map(bytes.hex, dict.fromkeys(map(_TRACE_ID, page))))
            yield page
            self._advance(len(page))
            del page

    def _check_trace(
        self, trace_id: str, rows: Iterable[StoredEvent], seals: Sequence[tuple[int, Seal]], copies: Copies
    ) -> None:
        report = self.report
        check = TraceCheck(trace_id, seals, self._grounds)
        columns = ColumnCheck(check, copies, self._tombstones)
        # An erasure starts its user's counters afresh.
        counted = bytes.fromhex(trace_id) not in self._tombstones.trace_ids
        outcomes: list[str] = []
        try:
            for run in columns.runs(rows, seals, report.size):
                for checked in run:
                    outcomes.append(checked.outcome)
                    # A mismatch is on record already.
                    if checked.row.event.detail and counted and checked.outcome != MISMATCH:
                        self._counters.add(checked.row.event, checked.row.seq)
        except EvidenceError as error:
            rechecked = self._recheck(trace_id, seals, copies)
            if rechecked is None:
                self.fail(str(error))
                return
            check, outcomes = rechecked[0], [checked.outcome for checked in rechecked[1]]
        report.traces += 1
        report.events += check.size
        report.violations += check.violations
        report.erased += check.erased
        report.unerased += columns.unerased
        report.pending += check.size - max((seal.size for at, seal in seals if at < report.size), default=0)
        report.outcomes.update(outcomes)
        if check.forged or check.disputes:
            excused = max((seal.size for at, seal in seals if at < self._excuse), default=0)
            self._note_verdicts(check, excused)
        for fault in check.faults if check.size == check.sealed else ():
            report.faults[fault] += 1

    def _note_verdicts(self, check: TraceCheck, excused: int) -> None:
        report = self.report
        for seq, problem in check.forged.items():
            report.forged += [problem][: MAX_NAMED - len(report.forged)]
            if seq >= excused:
                report.new_forgery = report.new_forgery or problem
        for dispute in check.disputes:
            report.disputes += 1
            report.disputed += [dispute.problem][: MAX_NAMED - len(report.disputed)]
            if dispute.reported and dispute.seq >= excused:
                report.new_dispute = report.new_dispute or dispute.problem
            elif dispute.beyond and not dispute.reported:
                self.obstacle = self.obstacle or unsettled(dispute.problem)

    def _recheck(
        self, trace_id: str, seals: Sequence[tuple[int, Seal]], copies: Copies
    ) -> tuple[TraceCheck, list[CheckedEvent]] | None:
        """An erasure or a new key can overtake the check, so a trace that they touch is read afresh."""
        if self.failures >= MAX_NAMED:
            return None
        size, trust = self._store.log_size(), self._trust
        self._load_trust()
        read_tombstones(self._store, self._trust, self._tombstones, self._erasures_read_to)
        self._erasures_read_to = size
        started = copies.summary.started if copies.summary else 0
        erased = bytes.fromhex(trace_id) in self._tombstones.trace_ids or started < self._tombstones.before
        if not erased and trust == self._trust:
            return None
        try:
            return check_stored_trace(self._store, trace_id, self._trust, seals)
        except EvidenceError:
            return None

    def _advance(self, rows: int) -> None:
        self._done += rows
        self._progress(self._done, max(self._done, self._total))

    def fail(self, problem: str) -> None:
        self.failures += 1
        if len(self.problems) < MAX_NAMED:
            self.problems.append(problem.replace("\n", " "))

    @contextmanager
    def _collecting(self) -> Iterator[None]:
        try:
            yield
        except EvidenceError as error:
            self.fail(str(error))
