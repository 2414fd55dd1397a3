"""The core: check runs, grow traces, and seal them. No Kafka, no clock, no I/O.

A trace's leaf order is the order in which its runs arrive, so replaying a partition gives the same rows.
"""

from collections.abc import Mapping, Sequence
from typing import Protocol

from execproof.anchoring import chains
from execproof.anchoring.merkle import Frontier, leaf_hash
from execproof.policies.semantics import own_rules
from execproof.schemas import findings
from execproof.schemas.entries import Seal, Tombstones
from execproof.schemas.errors import EvidenceError
from execproof.schemas.events import (
    ALERT,
    CRITICAL,
    MAX_TIME,
    NO_HASH,
    SALT_BYTES,
    START,
    WHOLE,
    Event,
    Run,
    hash_event,
    identity_of,
    link,
    run_message,
)
from execproof.schemas.findings import Finding, Violation, digest_findings
from execproof.schemas.keys import PublicKey
from execproof.schemas.stored import RunSignature, StoredEvent, TraceSummary

_CHAIN_FINDINGS = {
    chains.GAP: Finding(findings.GAP, ALERT, False, "earlier events of this writer are missing"),
    chains.FORK: Finding(findings.FORK, ALERT, False, "this writer signed two different histories"),
}
_NOBODY = ("", "")


class Judge(Protocol):
    """Audits the events of one trace, in order."""

    def feed(self, event: Event, seq: int) -> list[Finding]: ...

    def restore(self, event: Event) -> None: ...


def check_run(run: Run, keys: Mapping[str, PublicKey]) -> list[bytes]:
    """Link the run's events and return their hashes, or raise `EvidenceError`."""
    key = keys.get(run.key_id)
    if key is None:
        raise EvidenceError(f"key {run.key_id[:32]!r} is not enrolled")
    if not run.events:
        raise EvidenceError("the run has no events")
    first = run.events[0]
    if len(first.trace_id) != 16 or len(first.writer) != 8:
        raise EvidenceError("the trace id must have 32 hex digits and the writer id 16")
    if not 0 <= first.position < 1 << 62 or (first.position == 0) != (first.previous == NO_HASH):
        raise EvidenceError("the run's first position and previous hash do not agree")
    hashes, head = [], first.previous
    for event in run.events:
        if not (0 <= event.time <= MAX_TIME and 0 <= event.flags <= 255 and len(event.salt) == SALT_BYTES):
            raise EvidenceError(f"event {event.position} has a time, flags or salt out of range")
        try:
            head = link(event, head)
        except ValueError as error:
            raise EvidenceError(f"event {event.position}: {error}") from None
        hashes.append(head)
    key.verify(run.signature, run_message(head, first.position, run.recovered))
    return hashes


class TraceState:
    """What a worker remembers of a trace. It can be rebuilt from the trace's stored events."""

    __slots__ = (
        "_chains",
        "_findings",
        "_identities",
        "_judge",
        "_tree",
        "_whole_writer",
        "critical",
        "summary",
    )

    def __init__(self, summary: TraceSummary, judge: Judge) -> None:
        self.summary = summary
        self.critical = False  # an unsealed event is critical
        self._judge = judge
        self._chains = chains.Chains()
        self._tree = Frontier()
        self._findings: list[tuple[int, Finding]] = []
        self._identities: dict[bytes, tuple[str, str]] = {}
        self._whole_writer: bytes | None = None

    @property
    def unsealed(self) -> bool:
        return self._tree.size > self.summary.sealed

    @property
    def ready_to_seal(self) -> bool:
        return self.unsealed and (self._chains.ended or self.critical)

    def restore(self, row: StoredEvent) -> None:
        self._grow(row.event, hash_event(row.event), row.signed)
        self._judge.restore(row.event)
        self._findings += [(row.seq, finding) for finding in row.findings]

    def accept(self, run: Run, hashes: Sequence[bytes], tombstones: Tombstones) -> list[StoredEvent]:
        """Add the events of a checked run that are new, and return their rows."""
        first, last = run.events[0], run.events[-1]
        if first.flags & WHOLE and self._whole_writer not in (None, first.writer):
            return []
        holds = self._chains.holds
        new = [pair for pair in zip(run.events, hashes, strict=True) if not holds(*pair)]
        if new and new[-1][0] is not last:
            # Its signature would have no row to stand in.
            raise EvidenceError("the run fills a gap but overlaps a later run")
        signature = RunSignature(first.position, run.key_id, run.recovered, run.signature)
        rows = []
        for event, event_hash in new:
            seq, signed = self._tree.size, signature if event is last else None
            # Judged before erasure, so that a replay finds what the first pass found.
            found = self._judge.feed(event, seq)
            if tombstones.cover(event):
                event.erase()
            if fault := self._grow(event, event_hash, signed):
                found.append(_CHAIN_FINDINGS[fault])
            if found:
                found.sort(key=lambda finding: finding.policy_id)
                self._findings += [(seq, finding) for finding in found]
            user_id, session = self._identities.get(event.writer, _NOBODY) if event.salt else _NOBODY
            rows.append(StoredEvent(event, self.summary.started, seq, user_id, session, signed, tuple(found)))
        return rows

    def _grow(self, event: Event, event_hash: bytes, signed: RunSignature | None) -> str | None:
        summary = self.summary
        if event.kind == START:
            self._identities[event.writer] = identity_of(event)
        if not self._tree.size:
            summary.started, summary.agent = event.time, event.agent
            summary.user_id, summary.session = self._identities.get(event.writer, _NOBODY)
        if event.flags & WHOLE:
            self._whole_writer = event.writer
        if event.flags & CRITICAL and self._tree.size >= summary.sealed:
            self.critical = True
        if signed and signed.recovered:
            self._chains.recovered = True
        self._tree.append(leaf_hash(event_hash))
        summary.events = self._tree.size
        return self._chains.add(event, event_hash)

    def forget_identities(self) -> None:
        self._identities.clear()
        self.summary.user_id, self.summary.session = _NOBODY

    def seal(self, now: int, audits: tuple[str, ...]) -> Seal:
        seal = Seal(
            trace_id=self.summary.trace_id,
            size=self._tree.size,
            root=self._tree.root().hex(),
            findings=digest_findings(self._findings),
            audits=audits,
            rules=own_rules(),
            faults=self._chains.faults(),
            critical=self.critical,
            time=now,
        )
        self.summary.sealed, self.critical = seal.size, False
        return seal


def violations_of(rows: Sequence[StoredEvent]) -> list[Violation]:
    return [
        Violation.of(finding, row.event, row.seq, row.user_id, row.session)
        for row in rows
        for finding in row.findings
    ]
