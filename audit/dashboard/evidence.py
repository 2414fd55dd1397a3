"""Verifying a trace each time that it is asked for, and handing out its proof."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Response

from execproof.anchoring.evidence import check_evidence
from execproof.anchoring.merkle import Tree, check_inclusion, leaf_hash, prove_inclusion
from execproof.anchoring.trust import Trust
from execproof.audit.dashboard.context import Context, Reply, Shared, download
from execproof.audit.dashboard.traces import known_trace
from execproof.audit.export import export_trace, trace_evidence
from execproof.audit.outcome import FAULTS, LEVELS
from execproof.audit.proofs import TraceProof, verify_trace
from execproof.audit.report import render_report
from execproof.schemas.errors import EvidenceError
from execproof.schemas.findings import to_datetime
from execproof.sinks.store import Store

router = APIRouter(prefix="/api")


@router.get("/traces/{trace_id}/verification")
def verification(shared: Shared, trace_id: str, step: Annotated[int | None, Query(ge=0)] = None) -> Response:
    try:
        with shared.access.use() as store:
            proof = verify_trace(store, known_trace(store, trace_id).trace_id)
        return Reply(_describe(proof, step))
    except EvidenceError as error:
        return Reply({"status": "failed", "error": str(error)})


def _describe(proof: TraceProof, step: int | None) -> dict[str, Any]:
    if proof.sealed is None:
        return {"status": "pending", "pending": proof.pending}
    sealed, (trace,) = proof.sealed, proof.sealed.traces
    seal, entry = trace.seal, trace.entry
    found: dict[str, Any] = {
        "status": "pending" if proof.pending else "verified",
        "pending": proof.pending,
        "level": str(sealed.level),
        "meaning": LEVELS[sealed.level],
        "faults": {fault: FAULTS[fault] for fault in seal.faults},
        "seal": {"size": seal.size, "root": seal.root, "logged": to_datetime(entry.logged)},
        "log": {"index": entry.at, "leaf": entry.leaf().hex(), "proof": [node.hex() for node in entry.proof]},
        "checkpoint": {"size": sealed.checkpoint.size, "note": sealed.note},
        "anchors": [anchor._asdict() | {"level": str(anchor.level)} for anchor in sealed.attestations],
    }
    if step is not None and step < min(seal.size, len(proof.events)):
        checked = proof.events[step]
        tree = Tree(leaf_hash(event.hash) for event in proof.events[: seal.size])
        path = prove_inclusion(step, seal.size, tree.read)
        check_inclusion(leaf_hash(checked.hash), step, seal.size, path, bytes.fromhex(seal.root))
        found["step"] = {
            "seq": step,
            "hash": checked.hash.hex(),
            "proof": [node.hex() for node in path],
            "verdict": checked.outcome,
        }
    return found


def _sealed(shared: Context, store: Store, wanted: str) -> str:
    """The trace's whole id. Embedded, an open trace is sealed as it stands, as `export` does."""
    trace = known_trace(store, wanted)
    if trace.sealed < trace.events:
        shared.access.catch_up()
    return trace.trace_id


@router.get("/traces/{trace_id}/proof")
def proof_file(shared: Shared, trace_id: str) -> Response:
    with shared.access.use() as store:
        trace_id = _sealed(shared, store, trace_id)
        bundle = export_trace(store, trace_id)
    return Response(bundle, 200, download(f"proof-{trace_id}.json"), "application/json")


@router.get("/traces/{trace_id}/report")
def report_file(shared: Shared, trace_id: str) -> Response:
    with shared.access.use() as store:
        trace_id = _sealed(shared, store, trace_id)
        verified = check_evidence(trace_evidence(store, trace_id), Trust.of_home(shared.settings))
    return Response(render_report(verified), 200, download(f"report-{trace_id}.html"), "text/html")


@router.get("/trust")
def trust_file(shared: Shared) -> Response:
    return Response(Trust.of_home(shared.settings).encode(), 200, download("trust.json"), "application/json")
