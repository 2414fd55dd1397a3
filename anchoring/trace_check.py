"""Checking one trace against its seals. Bundles and the store are checked by this same code.

The numbered steps are those under "A trace" in docs/evidence.md.
"""

import struct
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import msgspec

from execproof.anchoring import chains
from execproof.anchoring.merkle import Frontier, leaf_hash
from execproof.policies.recorded import UNREADABLE, detail_of
from execproof.policies.replay import (
    MISMATCH,
    NO_VERDICT,
    NOT_RECOMPUTABLE,
    UNKNOWN_POLICY,
    VERDICT_DISPUTED,
    VERDICT_MISMATCH,
    Lookup,
    TraceReplay,
)
from execproof.policies.semantics import Difference
from execproof.policies.sets import PolicySet
from execproof.policies.step import Record
from execproof.schemas import findings
from execproof.schemas.entries import Seal, Tombstones
from execproof.schemas.errors import EvidenceError, InputError
from execproof.schemas.events import SALT_BYTES, commit_to_body, hash_event, policy_digest, run_message
from execproof.schemas.findings import Finding, FindingsDigest
from execproof.schemas.keys import PublicKey
from execproof.schemas.stored import RunSignature, StoredEvent

CACHED_POLICY_SETS = 256
_CHAIN_FINDINGS = {chains.GAP: findings.GAP, chains.FORK: findings.FORK}


class CheckedEvent(msgspec.Struct, gc=False):
    row: StoredEvent
    hash: bytes
    outcome: str  # what became of its verdict: one of the constants in policies.replay


class Dispute(NamedTuple):
    """A verdict that was reached under other rules of evaluation, and that ours do not give."""

    seq: int
    problem: str
    reported: bool  # the worker disputed it too
    beyond: bool  # this release cannot follow those rules at all


class PolicyTexts:
    """Policy sets by digest, from a source that is not trusted."""

    def __init__(self, text_of: Callable[[str], str | None]) -> None:
        self._text_of = text_of
        self.get: Lookup = lru_cache(CACHED_POLICY_SETS)(self._load)

    def holds(self, digest: str) -> bool:
        """True also of a text that does not load here."""
        return self._text_of(digest) is not None

    def _load(self, digest: str) -> PolicySet | None:
        text = self._text_of(digest)
        if text is None:
            return None
        check_policy_text(digest, text)
        try:
            return PolicySet.parse(text)
        except InputError:
            return None


class Grounds(NamedTuple):
    """What a trace is judged by, all of it already authenticated."""

    writers: Mapping[str, PublicKey]
    tombstones: Tombstones
    sets: PolicyTexts


def check_policy_text(digest: str, text: str) -> None:
    try:
        if policy_digest(text) == digest:
            return
    except UnicodeError:
        pass
    raise EvidenceError(f"the text of policy set {digest[:16]} was changed")


class TraceCheck:
    """Exhaust `runs`; the attributes then describe the trace. Failures raise EvidenceError."""

    def __init__(
        self,
        trace_id: str,
        seals: Sequence[tuple[int, Seal]],
        grounds: Grounds,
        withheld: Collection[int] = (),
    ) -> None:
        """`seals` are authentic `(log index, seal)` pairs. `withheld` bodies are absent on purpose."""
        self.trace_id = trace_id
        self.size = 0
        self.sealed = max((seal.size for _, seal in seals), default=0)
        self.erased = 0
        self.forged: dict[
            int, str
        ] = {}  # by seq: verdicts that the policies do not give, as the worker reported
        self.disputes: list[Dispute] = []
        self.violations = 0
        self.faults: tuple[str, ...] = ()  # as its largest seal has them
        self._chains = chains.Chains()
        self._seals = seals
        self._due = sorted(seals, key=lambda pair: -pair[1].size)
        self._grounds = grounds
        self._withheld = withheld
        self._tree = Frontier()
        self._findings = FindingsDigest()
        self._replay = TraceReplay()
        self._previous: dict[bytes, bytes] = {}  # by hash, of every signed event so far
        self._whole = True  # no body so far is absent

    def runs(self, rows: Iterable[StoredEvent]) -> Iterator[list[CheckedEvent]]:
        """Yields events only once the signature over them has been checked."""
        run: list[CheckedEvent] = []
        for due, row in enumerate(rows):
            if row.seq != due:  # step 1
                raise self.fault(min(due, row.seq), "it is missing" if row.seq > due else "it is there twice")
            if run and row.event.previous != run[-1].hash:
                self._check_bridge(run[-1], row)
            run.append(CheckedEvent(row, self._hash(row), NO_VERDICT))
            if row.signed:
                self._check_signature(run, row.signed)
                start = self.size
                while self.size <= due:  # a seal is checked where it ends, even inside a run
                    stop = max(self._due[-1][1].size, self.size + 1) if self._due else due + 1
                    self._accept(run[self.size - start : stop - start])
                yield run
                run = []
        if self._due and self.size + len(run) < self.sealed:
            raise self.fault(self.size + len(run), f"it is missing: {self.sealed} events were sealed")
        if run:
            raise self.fault(run[0].row.seq, "no writer signed it")

    def fault(self, seq: int, problem: str) -> EvidenceError:
        return EvidenceError(f"trace {self.trace_id}, event {seq}: {problem}")

    def _hash(self, row: StoredEvent) -> bytes:
        """Step 2: the body is the one that the header commits to, or its absence is accounted for."""
        event = row.event
        if event.salt:
            if len(event.salt) != SALT_BYTES or commit_to_body(event) != event.commitment:
                raise self.fault(row.seq, "its content is not what was signed")
        elif event.detail or event.content:
            raise self.fault(row.seq, "it has content but no salt, so the content is not what was signed")
        elif row.seq not in self._withheld:
            if not self._grounds.tombstones.cover(event):
                raise self.fault(row.seq, "its body is blank, and the log holds no erasure that covers it")
            self.erased += 1
        try:
            return hash_event(event)
        except (ValueError, struct.error):
            raise self.fault(row.seq, "its header is out of range") from None

    def _check_bridge(self, earlier: CheckedEvent, row: StoredEvent) -> None:
        """Step 3. A run's middle may have arrived first, under its own signature."""
        link: bytes | None = row.event.previous
        while link is not None and link != earlier.hash:
            link = self._previous.get(link)
        if link is None:
            problem = f"it is not the event that event {row.seq} follows; one was changed, moved or inserted"
            raise self.fault(earlier.row.seq, problem)

    def _check_signature(self, run: Sequence[CheckedEvent], signed: RunSignature) -> None:
        """Step 4."""
        first, last, last_hash = run[0].row, run[-1].row, run[-1].hash
        key = self._grounds.writers.get(signed.key_id)
        if key is None:
            raise self.fault(first.seq, f"it is signed by key {signed.key_id[:32]}, which is not trusted")
        try:
            key.verify(signed.signature, run_message(last_hash, signed.first, signed.recovered))
        except (EvidenceError, struct.error):
            raise self.fault(last.seq, f"it is not what key {key.id} signed") from None
        if first.event.position < signed.first:
            raise self.fault(first.seq, "no writer signed it")
        until = key.until
        if until is not None and not any(at < until and seal.size > last.seq for at, seal in self._seals):
            raise self.fault(
                first.seq, f"it is signed by key {key.id}, and was not sealed before its revocation"
            )
        self._chains.recovered |= signed.recovered

    def _accept(self, part: Sequence[CheckedEvent]) -> None:
        hashes = [checked.hash for checked in part]
        faults = self._chains.extend([checked.row.event for checked in part], hashes)
        replay, sets, previous = self._replay, self._grounds.sets.get, self._previous
        for at, checked in enumerate(part):
            row = checked.row
            if checked.hash in previous:  # step 5
                raise self.fault(row.seq, "it repeats an earlier event")
            previous[checked.hash] = row.event.previous
            if at in faults and all(found.policy_id != _CHAIN_FINDINGS[faults[at]] for found in row.findings):
                problem = f"its writer's chain has a {faults[at]} here that the worker did not see"
                raise self.fault(row.seq, problem)
            if not row.event.salt:
                self._whole = False
            found = replay.feed(row.event, sets)
            checked.outcome = replay.outcome
            if found or row.findings:
                checked.outcome = self._compare_findings(row, found, checked.outcome)
                self._findings.add(row.seq, row.findings)
                self.violations += len(row.findings)
        self._tree.extend(map(leaf_hash, hashes))
        self.size += len(part)
        while self._due and self._due[-1][1].size <= self.size:
            self._check_seal(*self._due.pop())

    def _compare_findings(self, row: StoredEvent, found: Sequence[Finding], outcome: str) -> str:
        """Step 6: the worker reported all that the event's own policy set finds."""
        again = {one.policy_id: one for one in found}
        recorded = {one.policy_id: one for one in row.findings}
        if UNKNOWN_POLICY in again and UNKNOWN_POLICY not in recorded:
            if not self._grounds.sets.holds(_record_of(row).set):
                raise self.fault(row.seq, "the text of the policy set that decided it is missing")
            self._dispute(row, "its policy set does not load here", reported=False, beyond=True)
            return outcome
        if self._whole and UNKNOWN_POLICY not in recorded:
            self._check_reported(row, again, recorded)
        shown = again if self._whole else {}
        if forgery := recorded.get(VERDICT_MISMATCH) or shown.get(VERDICT_MISMATCH):
            self.forged[row.seq] = str(self.fault(row.seq, f"its verdict is forged: {forgery.reason}"))
            return MISMATCH
        if dispute := shown.get(VERDICT_DISPUTED):
            later = Difference(_record_of(row).rules).later
            self._dispute(row, dispute.reason, reported=VERDICT_DISPUTED in recorded, beyond=later)
        elif VERDICT_DISPUTED in recorded and not self._whole and self._withheld:
            self._dispute(row, recorded[VERDICT_DISPUTED].reason, reported=True, beyond=False)
        return NOT_RECOMPUTABLE if outcome == MISMATCH else outcome

    def _check_reported(
        self, row: StoredEvent, again: Mapping[str, Finding], recorded: Mapping[str, Finding]
    ) -> None:
        if VERDICT_MISMATCH in again:
            if VERDICT_MISMATCH in recorded or VERDICT_DISPUTED in recorded:
                return
            reason = again[VERDICT_MISMATCH].reason
            raise self.fault(row.seq, f"its verdict is forged, and unreported: {reason}")
        for name, found in again.items():
            if name in recorded or name == VERDICT_DISPUTED:
                continue
            # The writer's rules count too: the worker that seals may be newer than the one that judged.
            record, policies = _record_of(row), self._grounds.sets.get(found.source) if found.source else None
            policy = policies.policies.get(name) if policies else None
            for rules in (*(seal.rules for _, seal in self._due[-1:]), record.rules):
                other = Difference(rules)
                if name not in record.fired and other.touches(policy.expressions if policy else ()):
                    problem = f"judged under rules {rules}; under ours, it breaks {name}"
                    self._dispute(row, problem, reported=False, beyond=other.later)
                    break
            else:
                raise self.fault(row.seq, f"it breaks {name}, which the record leaves out")

    def _dispute(self, row: StoredEvent, problem: str, *, reported: bool, beyond: bool) -> None:
        self.disputes.append(Dispute(row.seq, str(self.fault(row.seq, problem)), reported, beyond))

    def _check_seal(self, index: int, seal: Seal) -> None:
        """Step 7."""
        for name, sealed, found in (
            ("events", seal.root, self._tree.root().hex()),
            ("findings", seal.findings, self._findings.hex()),
            ("faults", seal.faults, self._chains.faults()),
        ):
            if sealed != found:
                raise EvidenceError(
                    f"trace {self.trace_id}, events 0 to {self.size - 1}: the {name} are not those"
                    f" that the log's entry {index} sealed"
                )
        self.faults = seal.faults


def _record_of(row: StoredEvent) -> Record:
    with suppress(*UNREADABLE):
        return detail_of(row.event).policy or Record("")
    return Record("")
