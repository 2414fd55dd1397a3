"""One trace: its steps, and any one of them with the reasons for its verdict."""

from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, HTTPException, Path, Query, Response

from execproof.anchoring.trace_check import PolicyTexts
from execproof.audit.dashboard.context import Reply, Shared, sql_time
from execproof.audit.text import shorten
from execproof.audit.traces import find_trace
from execproof.policies.explain import explain_recorded
from execproof.schemas import events
from execproof.schemas.errors import EvidenceError, InputError
from execproof.schemas.events import JSON, hash_event, to_json
from execproof.schemas.findings import to_datetime
from execproof.schemas.stored import StoredEvent, TraceSummary
from execproof.sinks.store import Store

STEPS_A_PAGE = 10_000
PREVIEW_BYTES = 200
SHOWN_BYTES = 1 << 20  # of a step's content; the proof holds all of it
SHOWN_VALUE = 2000
FLAGS = {
    "blocked": events.BLOCKED,
    "failed": events.FAILED,
    "imported": events.IMPORTED,
    "untimed": events.UNTIMED,
    "digest_only": events.DIGEST,
    "critical": events.CRITICAL,
}
_FLAG_NAMES = [[name for name, bit in FLAGS.items() if flags & bit] for flags in range(256)]
_OF_TRACE = f"started = {sql_time('started')} AND trace_id = {{id:String}}"

router = APIRouter(prefix="/api/traces/{trace_id}")


def known_trace(store: Store, trace_id: str) -> TraceSummary:
    try:
        return find_trace(store, trace_id)
    except InputError as error:
        raise HTTPException(404, str(error).partition("; list them")[0]) from None


@router.get("")
def read_trace(shared: Shared, trace_id: str, start: Annotated[int, Query(ge=0, lt=1 << 62)] = 0) -> Response:
    with shared.access.use() as store:
        trace = known_trace(store, trace_id)
        rows = store.select(
            "SELECT seq, toUnixTimestamp64Micro(time), kind, agent, tool, verdict, flags, empty(salt),"
            " lower(hex(writer)), JSONExtractString(detail, 'id'),"
            f" toValidUTF8(substring(content, 1, {PREVIEW_BYTES})),"
            " arrayMap(found -> JSONExtractString(found, 'policy_id'), JSONExtractArrayRaw(findings))"
            f" FROM event_rows FINAL WHERE {_OF_TRACE} AND seq >= {{start:UInt64}}"
            f" AND seq < {{start:UInt64}} + {STEPS_A_PAGE} ORDER BY seq",
            started=trace.started,
            id=trace.trace_id,
            start=start,
        )
    steps = [
        {
            "seq": seq,
            "offset": (time - trace.started) / 1e6,
            "kind": kind,
            "agent": agent,
            "tool": tool,
            "verdict": verdict,
            "flags": _FLAG_NAMES[flags],
            "erased": bool(erased),
            "call": call and f"{writer}:{call}",
            "preview": preview.rstrip("\ufffd"),
            "violations": broken,
        }
        for seq, time, kind, agent, tool, verdict, flags, erased, writer, call, preview, broken in rows
    ]
    facts = {name: getattr(trace, name) for name in ("trace_id", "agent", "user_id", "session", "events")}
    more = start + STEPS_A_PAGE if start + STEPS_A_PAGE < trace.events else None
    return Reply(facts | {"started": to_datetime(trace.started), "steps": steps, "next": more})


@router.get("/steps/{seq}")
def read_step(shared: Shared, trace_id: str, seq: Annotated[int, Path(ge=0, lt=1 << 62)]) -> Response:
    with shared.access.use() as store:
        trace = known_trace(store, trace_id)
        place = {"started": trace.started, "id": trace.trace_id, "seq": seq}
        found = store.events(f"{_OF_TRACE} AND seq = {{seq:UInt64}}", None, **place)
        if not found:
            raise HTTPException(404, f"the trace has no step {seq}")
        (row,), policies = found, []
        if digests := _policy_sets(row):
            earlier = store.events(f"{_OF_TRACE} AND seq <= {{seq:UInt64}}", None, **place)
            for digest in digests:
                policies += _explain(store, digest, earlier)
    event = row.event
    return Reply(
        {
            "seq": seq,
            "time": to_datetime(event.time),
            **{name: getattr(event, name) for name in ("kind", "agent", "tool", "verdict", "erased")},
            "flags": _FLAG_NAMES[event.flags],
            "user_id": row.user_id,
            "session": row.session,
            "content": _shown(event.content, bool(event.flags & JSON)),
            "detail": _shown(event.detail, True),
            "violations": row.findings,
            "policies": policies,
            "hash": hash_event(event).hex(),
        }
    )


def _policy_sets(row: StoredEvent) -> list[str]:
    record = row.event.details().get("policy")
    named = [record.get("set") if isinstance(record, dict) else None, *(f.source for f in row.findings)]
    return list(dict.fromkeys(digest for digest in named if digest and isinstance(digest, str)))


def _explain(store: Store, digest: str, rows: list[StoredEvent]) -> list[dict[str, Any]]:
    try:
        policies = PolicyTexts(store.policy_text).get(digest[:64])
    except EvidenceError:
        return []  # the verification names the fault
    if policies is None:
        return []
    outcomes = explain_recorded([row.event for row in rows], policies)
    for part in (part for outcome in outcomes for part in outcome.evaluations):
        part.values = {name: _value_text(value) for name, value in part.values.items()}
    return [
        msgspec.structs.asdict(outcome)
        | {"set": policies.name, "description": policies.policies[outcome.policy_id].form.description}
        for outcome in outcomes
    ]


def _value_text(value: Any) -> str:
    try:
        return shorten(to_json(value).decode(), SHOWN_VALUE)
    except TypeError:
        return "(not on record)"


def _shown(content: bytes, is_json: bool) -> dict[str, Any]:
    """JSON goes as text, indented but with each number and key as it was signed."""
    size = len(content)
    if is_json and size <= SHOWN_BYTES:
        try:
            content = msgspec.json.format(content)
        except (msgspec.DecodeError, RecursionError):
            is_json = False
    text = content[:SHOWN_BYTES].decode(errors="replace")
    return {"text": text, "json": is_json, "bytes": size, "cut": len(content) > SHOWN_BYTES}
