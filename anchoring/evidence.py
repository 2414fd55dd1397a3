"""Evidence for some traces, and its check from the anchors down to each event. No disk and no network.

The numbered steps are those under "A bundle" in docs/evidence.md.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from execproof.anchoring.anchors.base import Attestation, Level
from execproof.anchoring.anchors.receipts import check_receipt
from execproof.anchoring.checkpoint import Checkpoint, verify_checkpoint
from execproof.anchoring.merkle import check_consistency, check_inclusion, leaf_hash
from execproof.anchoring.trace_check import (
    CheckedEvent,
    Dispute,
    Grounds,
    PolicyTexts,
    TraceCheck,
    check_policy_text,
)
from execproof.anchoring.trust import Trust, authentic
from execproof.policies.recorded import UNREADABLE, detail_of
from execproof.schemas.entries import Entry, Erasure, Seal, Statement, Tombstones, leaf_data
from execproof.schemas.errors import EvidenceError, Unavailable
from execproof.schemas.keys import LOG, WRITER
from execproof.schemas.stored import StoredEvent


class Period(NamedTuple):
    """`[start, end)` in microseconds, by the times at which entries were logged."""

    start: int
    end: int


class ProvedEntry(NamedTuple):
    at: int  # its index in the log
    logged: int
    entry: Entry
    proof: Sequence[bytes]  # of inclusion in the newest checkpoint

    def leaf(self) -> bytes:
        return leaf_hash(leaf_data(self.logged, self.entry.digest()))


class ProvedCheckpoint(NamedTuple):
    note: str
    proof: Sequence[bytes]  # of consistency with the newest checkpoint
    receipts: Sequence[bytes]


@dataclass
class TraceEvidence:
    trace_id: str
    rows: list[StoredEvent]
    withheld: set[int] = field(default_factory=set)


@dataclass
class Evidence:
    traces: list[TraceEvidence]
    policies: dict[str, str]  # texts by digest
    entries: list[ProvedEntry]  # in the log's order
    checkpoints: list[ProvedCheckpoint]  # the newest first
    period: Period | None = None


@dataclass
class VerifiedTrace:
    trace_id: str
    events: list[CheckedEvent]
    withheld: set[int]
    erased: int
    forged: list[str]
    disputes: list[Dispute]
    seal: Seal  # the one that covers all of `events`
    entry: ProvedEntry  # where the log holds that seal


@dataclass
class Verified:
    traces: list[VerifiedTrace]
    policies: dict[str, str]
    checkpoints: list[Checkpoint]  # the newest first
    note: str  # the newest, as signed
    attestations: list[Attestation]  # only those that cover every trace
    period: Period | None
    statements: dict[int, Statement]  # by log index
    strays: int

    @property
    def checkpoint(self) -> Checkpoint:
        return self.checkpoints[0]

    @property
    def level(self) -> Level:
        return max((one.level for one in self.attestations), default=Level.SIGNED)

    @property
    def forged(self) -> list[str]:
        return [problem for trace in self.traces for problem in trace.forged]

    @property
    def disputes(self) -> list[Dispute]:
        return [dispute for trace in self.traces for dispute in trace.disputes]

    @property
    def unsettled(self) -> list[str]:
        """Anyone can claim other rules, so a dispute passes only if the worker agreed with the writer."""
        return [one.problem for one in self.disputes if one.reported or one.beyond]

    def check_verdicts(self) -> None:
        if self.forged:
            raise EvidenceError(self.forged[0])
        if self.unsettled:
            raise unsettled(self.unsettled[0])


def unsettled(problem: str) -> Unavailable:
    return Unavailable(f"{problem}. To settle it, verify with the release and libraries that recorded it")


def check_evidence(evidence: Evidence, trust: Trust) -> Verified:
    """Raises EvidenceError. Forged and disputed verdicts are left to `Verified.check_verdicts`."""
    log_keys = trust.keys_of(LOG)
    checkpoints = _check_checkpoints(evidence.checkpoints, trust)  # step 1
    _check_entries(evidence.entries, checkpoints[0])  # step 2
    statements: dict[int, Statement] = {}
    for proved in evidence.entries:
        if statement := authentic(proved.at, proved.entry, log_keys):
            statements[proved.at] = statement
        elif evidence.period is None:
            raise EvidenceError(f"the log's entry {proved.at} is not signed by a trusted log key")
    inside = _entries_inside(evidence.entries, evidence.period) if evidence.period else None  # step 3

    tombstones, seals = Tombstones(), dict[str, list[tuple[int, Seal]]]()
    for index, statement in statements.items():
        if isinstance(statement, Erasure):
            add_tombstone(tombstones, index, statement)
        elif isinstance(statement, Seal) and (inside is None or index < inside.stop):
            seals.setdefault(statement.trace_id, []).append((index, statement))
    due = {name for name, pairs in seals.items() if inside is None or pairs[-1][0] in inside}
    _check_listed([trace.trace_id for trace in evidence.traces], due, inside is not None)  # step 4

    grounds = Grounds(trust.keys_of(WRITER), tombstones, PolicyTexts(evidence.policies.get))
    entries = {proved.at: proved for proved in evidence.entries}
    traces = [_check_trace(trace, seals[trace.trace_id], grounds, entries) for trace in evidence.traces]
    named = policies_named(row for trace in evidence.traces for row in trace.rows)  # step 6
    for digest, text in evidence.policies.items():
        check_policy_text(digest, text)
        if digest not in named:
            raise EvidenceError(f"no event names policy set {digest[:16]}")

    last = inside.stop if inside is not None else max(trace.entry.at for trace in traces)
    attestations = []  # step 7
    for proved_checkpoint, checkpoint in zip(evidence.checkpoints, checkpoints, strict=True):
        for receipt in proved_checkpoint.receipts:
            attestation = check_receipt(receipt, proved_checkpoint.note, trust.anchors, log_keys.values())
            if checkpoint.size > last:
                attestations.append(attestation)
    note, strays = evidence.checkpoints[0].note, len(entries) - len(statements)
    return Verified(
        traces, evidence.policies, checkpoints, note, attestations, evidence.period, statements, strays
    )


def add_tombstone(tombstones: Tombstones, index: int, erasure: Erasure) -> None:
    try:
        tombstones.add(erasure)
    except ValueError:
        raise EvidenceError(f"the log's entry {index} erases something that is not a trace id") from None


def policies_named(rows: Iterable[StoredEvent]) -> set[str]:
    """The digests of the policy sets behind these events' verdicts and findings."""
    digests: set[str] = set()
    for row in rows:
        digests.update(found.source for found in row.findings if found.source)
        with suppress(*UNREADABLE):
            if record := detail_of(row.event).policy:
                digests.add(record.set)
    return digests


def _check_checkpoints(proved: Sequence[ProvedCheckpoint], trust: Trust) -> list[Checkpoint]:
    if not proved:
        raise EvidenceError("there is no checkpoint")
    keys = trust.keys_of(LOG).values()
    checkpoints = [verify_checkpoint(one.note, trust.origin, keys, sole=True) for one in proved]
    newest = checkpoints[0]
    for one, checkpoint in zip(proved, checkpoints, strict=True):
        check_consistency(checkpoint.size, newest.size, one.proof, checkpoint.root, newest.root)
    return checkpoints


def _check_entries(entries: Sequence[ProvedEntry], checkpoint: Checkpoint) -> None:
    for proved in entries:
        check_inclusion(proved.leaf(), proved.at, checkpoint.size, proved.proof, checkpoint.root)
    for earlier, later in pairwise(entries):
        if earlier.at >= later.at or earlier.logged > later.logged:
            raise EvidenceError(f"the log's entries {earlier.at} and {later.at} are out of order")


def _entries_inside(entries: Sequence[ProvedEntry], period: Period) -> range:
    """The period's indexes, if every one is present between an earlier entry and a later one."""
    start = max((proved.at + 1 for proved in entries if proved.logged < period.start), default=0)
    stop = next((proved.at for proved in entries if proved.logged >= period.end), None)
    if stop is None or period.start >= period.end:
        raise EvidenceError("no entry of the log closes the period, so traces may be left out")
    present = {proved.at for proved in entries}
    if (absent := next((index for index in range(start, stop) if index not in present), None)) is not None:
        raise EvidenceError(f"the log's entry {absent} is left out of the period")
    return range(start, stop)


def _check_listed(listed: Sequence[str], due: set[str], may_be_empty: bool) -> None:
    if left_out := due.difference(listed):
        raise EvidenceError(f"trace {min(left_out)} is sealed in the log, but is left out")
    if unsealed := set(listed) - due:
        raise EvidenceError(f"trace {min(unsealed)} has no seal here")
    if len(listed) != len(due):
        raise EvidenceError("a trace is listed twice")
    if not listed and not may_be_empty:
        raise EvidenceError("there is no trace")


def _check_trace(
    trace: TraceEvidence, seals: list[tuple[int, Seal]], grounds: Grounds, entries: dict[int, ProvedEntry]
) -> VerifiedTrace:
    """Step 5."""
    check = TraceCheck(trace.trace_id, seals, grounds, trace.withheld)
    events = [checked for run in check.runs(trace.rows) for checked in run]
    if check.size > check.sealed or not events:
        raise check.fault(check.sealed, "no seal covers it")
    index, seal = next(pair for pair in seals if pair[1].size == check.size)
    return VerifiedTrace(
        trace.trace_id,
        events,
        trace.withheld,
        check.erased,
        list(check.forged.values()),
        check.disputes,
        seal,
        entries[index],
    )
