"""The core: check runs, grow traces, and seal them. No Kafka, no clock, no I/O.

A trace's leaf order is the order in which its runs arrive, so replaying a partition gives the same rows.
"""

from collections.abc import Mapping, Sequence
from typing import Protocol

from msgspec.structs import replace

from execproof.anchoring import chains
from execproof.anchoring.merkle import Frontier, leaf_hash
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
from execproof.schemas.findings import Finding, FindingsDigest, Violation
from execproof.schemas.keys import PublicKey
from execproof.schemas.stored import RunSignature, StoredEvent, TraceSummary

_CHAIN_FINDINGS = {
    chains.GAP: Finding(findings.GAP, ALERT, False, "earlier events of this writer are missing"),
    chains.FORK: Finding(findings.FORK, ALERT, False, "this writer signed two different histories"),
}
_NOBODY = ("", "")


class Judge(Protocol):
    """Audits the events of one trace, in order."""

    def feed(self, events: Sequence[Event], start: int) -> dict[int, list[Finding]]:
        """Findings by `seq`, of the events that have any. `start` is the first event's."""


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
        self._findings = FindingsDigest()
        self._identities: dict[bytes, tuple[str, str]] = {}
        self._whole_writer: bytes | None = None

    @property
    def unsealed(self) -> bool:
        return self._tree.size > self.summary.sealed

    @property
    def ready_to_seal(self) -> bool:
        return self.unsealed and (self._chains.ended or self.critical)

    def restore(self, rows: Sequence[StoredEvent]) -> None:
        """Take in stored events, which keep the findings that they have."""
        events = [row.event for row in rows]
        self._judge.feed(events, self._tree.size)
        self._grow(events, list(map(hash_event, events)))
        for row in rows:
            self._findings.add(row.seq, row.findings)
            self._chains.recovered |= bool(row.signed and row.signed.recovered)

    def accept(self, run: Run, hashes: Sequence[bytes], tombstones: Tombstones) -> list[StoredEvent]:
        """Add the events of a checked run that are new, and return their rows."""
        first, start = run.events[0], self._tree.size
        if first.flags & WHOLE and self._whole_writer not in (None, first.writer):
            return []
        events, hashes = self._chains.unheld(run.events, hashes)
        if not events:
            return []
        if events[-1] is not run.events[-1]:
            # Its signature would have no row to stand in.
            raise EvidenceError("the run fills a gap but overlaps a later run")
        # Judged before erasure, so that a replay finds what the first pass found.
        found = self._judge.feed(events, start)
        if tombstones.before or first.trace_id in tombstones.trace_ids:
            events = [_erased(event) if tombstones.cover(event) else event for event in events]
        rows, faults = self._grow(events, hashes)
        rows[-1].signed = RunSignature(first.position, run.key_id, run.recovered, run.signature)
        self._chains.recovered |= run.recovered
        for at, fault in faults.items():
            found.setdefault(start + at, []).append(_CHAIN_FINDINGS[fault])
        for seq in sorted(found):
            row = rows[seq - start]
            row.findings = tuple(sorted(found[seq], key=lambda finding: finding.policy_id))
            self._findings.add(seq, row.findings)
        return rows

    def _grow(
        self, events: Sequence[Event], hashes: Sequence[bytes]
    ) -> tuple[list[StoredEvent], dict[int, str]]:
        """The events' rows, as yet without signatures or findings, and the faults of their chains."""
        summary, identities, start, rows = self.summary, self._identities, self._tree.size, []
        if not start:
            summary.started, summary.agent = events[0].time, events[0].agent
        for seq, event in enumerate(events, start):
            if event.kind == START:
                identities[event.writer] = identity_of(event)
            if event.flags & WHOLE:
                self._whole_writer = event.writer
            if event.flags & CRITICAL and seq >= summary.sealed:
                self.critical = True
            user_id, session = identities.get(event.writer, _NOBODY) if event.salt else _NOBODY
            rows.append(StoredEvent(event, summary.started, seq, user_id, session, None, ()))
        if not start:
            summary.user_id, summary.session = rows[0].user_id, rows[0].session
        self._tree.extend(map(leaf_hash, hashes))
        summary.events = self._tree.size
        return rows, self._chains.extend(events, hashes)

    def forget_identities(self) -> None:
        self._identities.clear()
        self.summary.user_id, self.summary.session = _NOBODY

    def seal(self, now: int, audits: tuple[str, ...], rules: str) -> Seal:
        seal = Seal(
            trace_id=self.summary.trace_id,
            size=self._tree.size,
            root=self._tree.root().hex(),
            findings=self._findings.hex(),
            audits=audits,
            rules=rules,
            faults=self._chains.faults(),
            critical=self.critical,
            time=now,
        )
        self.summary.sealed, self.critical = seal.size, False
        return seal


def _erased(event: Event) -> Event:
    """A copy, since a batch that fails is tried again and must still verify."""
    blank = replace(event)
    blank.erase()
    return blank


def violations_of(rows: Sequence[StoredEvent]) -> list[Violation]:
    return [
        Violation.of(finding, row.event, row.seq, row.user_id, row.session)
        for row in rows
        if row.findings
        for finding in row.findings
    ]
