"""Verifying one stored trace, from its columns up to its anchors."""

from collections.abc import Sequence
from dataclasses import dataclass

from execproof.anchoring.anchors.base import Level
from execproof.anchoring.evidence import Verified, add_tombstone, check_evidence
from execproof.anchoring.trace_check import CheckedEvent, Grounds, PolicyTexts, TraceCheck
from execproof.anchoring.trust import Trust, authentic_of
from execproof.audit.columns import ColumnCheck, Copies, read_summaries, read_violations
from execproof.audit.export import sealed_evidence
from execproof.audit.traces import find_trace
from execproof.schemas.entries import Erasure, Seal, Tombstones
from execproof.schemas.errors import EvidenceError
from execproof.schemas.keys import LOG, WRITER
from execproof.sinks.store import Store


@dataclass
class TraceProof:
    trace_id: str
    events: list[CheckedEvent]  # all that are stored, each signed by a trusted writer
    sealed: Verified | None  # what the newest checkpoint covers; its one trace is `sealed.traces[0]`

    @property
    def pending(self) -> int:
        """How many of the last events no checkpoint covers yet."""
        return max(len(self.events) - (len(self.sealed.traces[0].events) if self.sealed else 0), 0)

    @property
    def level(self) -> Level | None:
        return self.sealed.level if self.sealed else None


def verify_trace(store: Store, wanted: str) -> TraceProof:
    """Raises EvidenceError, for a forged verdict too. It never waits, writes or uses the network."""
    trust, trace_id = Trust.of_home(store.settings), find_trace(store, wanted).trace_id
    check, events = check_stored_trace(store, trace_id, trust)
    if check.forged:
        raise EvidenceError(check.forged[min(check.forged)])
    evidence = sealed_evidence(store, trace_id)
    sealed = check_evidence(evidence, trust) if evidence else None
    if sealed:
        sealed.check_verdicts()
    return TraceProof(trace_id, events, sealed)


def check_stored_trace(
    store: Store, trace_id: str, trust: Trust, known: Sequence[tuple[int, Seal]] = ()
) -> tuple[TraceCheck, list[CheckedEvent]]:
    """Reads in the opposite order to that in which workers write, so work in flight is no fault."""
    mine, keys = "trace_id = {id:String}", trust.keys_of(LOG)
    latest = store.latest_checkpoint()
    summaries = read_summaries(store, mine, 1, id=trace_id)
    logged = authentic_of(Seal, store.log_rows(mine, id=trace_id), keys)
    found = {row.index: seal for row, seal in logged if seal.trace_id == trace_id}
    seals = sorted((found | dict(known)).items())
    copies = Copies(summaries[0] if summaries else None, read_violations(store, mine, None, id=trace_id))
    rows = store.events(mine, id=trace_id)
    tombstones = Tombstones()
    read_tombstones(store, trust, tombstones)
    check = TraceCheck(
        trace_id, seals, Grounds(trust.keys_of(WRITER), tombstones, PolicyTexts(store.policy_text))
    )
    runs = ColumnCheck(check, copies, tombstones).runs(rows, seals, latest.size if latest else 0)
    return check, [checked for run in runs for checked in run]


def read_tombstones(store: Store, trust: Trust, tombstones: Tombstones, start: int = 0) -> None:
    rows = store.log_rows("idx >= {start:UInt64} AND kind = 'erasure'", start=start)
    for row, erasure in authentic_of(Erasure, rows, trust.keys_of(LOG)):
        add_tombstone(tombstones, row.index, erasure)
