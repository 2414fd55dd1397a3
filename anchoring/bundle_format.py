"""Evidence as a JSON document (format version 1). Each value has one accepted spelling."""

import re
from datetime import datetime
from typing import Annotated, Any, Final, Literal

import msgspec

from execproof.anchoring.evidence import Evidence, Period, ProvedCheckpoint, ProvedEntry, TraceEvidence
from execproof.schemas import events
from execproof.schemas.entries import Entry
from execproof.schemas.errors import EvidenceError
from execproof.schemas.events import Event
from execproof.schemas.findings import Finding, to_datetime, to_micros
from execproof.schemas.stored import RunSignature, StoredEvent

FORMAT: Final = "execproof-bundle-v1"
FLAGS: Final = {
    "blocked": events.BLOCKED,
    "imported": events.IMPORTED,
    "json": events.JSON,
    "failed": events.FAILED,
    "digest": events.DIGEST,
    "untimed": events.UNTIMED,
    "whole": events.WHOLE,
    "critical": events.CRITICAL,
}

_Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
_Hex = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]*\Z")]
_Hash = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]
_PLACE = re.compile(r"\$\.traces\[\d+\]\.events\[(\d+)\]")


class _Form(msgspec.Struct, forbid_unknown_fields=True):
    pass


class _Run(_Form):
    first: _Count
    key_id: str
    recovered: bool
    signature: _Hex


class _Finding(_Form):
    policy_id: str
    effect: str
    blocked: bool
    reason: str
    source: str
    notify: tuple[str, ...]


class _Event(_Form):
    seq: _Count
    time: str
    kind: str
    agent: str
    tool: str
    verdict: str
    flags: list[str]
    body: Literal["shown", "erased", "withheld"]
    content: str
    findings: list[_Finding]
    detail: str
    salt: _Hex
    writer: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{16}\Z")]
    position: _Count
    previous: _Hash
    commitment: _Hash
    run: _Run | None


class _Trace(_Form):
    trace_id: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]
    events: list[_Event]


class _Entry(_Form):
    index: _Count
    logged: str
    statement: str
    key_id: str
    signature: _Hex
    inclusion: list[_Hash]


class _Checkpoint(_Form):
    note: str
    consistency: list[_Hash]
    receipts: list[str]


class _Period(_Form):
    start: str
    end: str


class _Bundle(_Form):
    format: str
    period: _Period | None
    traces: list[_Trace]
    policies: dict[str, str]
    entries: list[_Entry]
    checkpoints: list[_Checkpoint]


def to_document(evidence: Evidence) -> dict[str, Any]:
    entries = [
        _Entry(at, _time(logged), _text(one.statement), one.key_id, one.signature.hex(), _hex(proof))
        for at, logged, one, proof in evidence.entries
    ]
    bundle = _Bundle(
        FORMAT,
        _Period(*map(_time, evidence.period)) if evidence.period else None,
        [_Trace(one.trace_id, [_write_event(row, one) for row in one.rows]) for one in evidence.traces],
        evidence.policies,
        entries,
        [
            _Checkpoint(note, _hex(proof), list(map(_text, receipts)))
            for note, proof, receipts in evidence.checkpoints
        ],
    )
    document: dict[str, Any] = msgspec.to_builtins(bundle)
    return document


def from_document(document: dict[str, Any]) -> Evidence:
    """What the document claims. Raises EvidenceError if it has not the form of a bundle."""
    try:
        bundle = msgspec.convert(document, _Bundle)
        period = Period(_micros(bundle.period.start), _micros(bundle.period.end)) if bundle.period else None
        checkpoints = [
            ProvedCheckpoint(one.note, _unhex(one.consistency), list(map(_bytes, one.receipts)))
            for one in bundle.checkpoints
        ]
        entries = list(map(_read_entry, bundle.entries))
    except (ValueError, OverflowError, msgspec.ValidationError) as error:
        problem = str(error) if len(str(error)) < 300 else f"{str(error)[:150]}...{str(error)[-100:]}"
        event = _PLACE.search(problem)
        raise EvidenceError(
            f"{f'event {event[1]}' if event else 'the bundle'} is malformed: {problem}"
        ) from None
    return Evidence(list(map(_read_trace, bundle.traces)), bundle.policies, entries, checkpoints, period)


def _write_event(row: StoredEvent, trace: TraceEvidence) -> _Event:
    event, signed = row.event, row.signed
    return _Event(
        seq=row.seq,
        time=_time(event.time),
        kind=event.kind,
        agent=event.agent,
        tool=event.tool,
        verdict=event.verdict,
        flags=_flag_names(event.flags),
        body="withheld" if row.seq in trace.withheld else "erased" if event.erased else "shown",
        content=_text(event.content),
        findings=[_Finding(*msgspec.structs.astuple(found)) for found in row.findings],
        detail=_text(event.detail),
        salt=event.salt.hex(),
        writer=event.writer.hex(),
        position=event.position,
        previous=event.previous.hex(),
        commitment=event.commitment.hex(),
        run=_Run(signed.first, signed.key_id, signed.recovered, signed.signature.hex()) if signed else None,
    )


def _read_trace(trace: _Trace) -> TraceEvidence:
    rows, trace_id = [], bytes.fromhex(trace.trace_id)
    for seq, form in enumerate(trace.events):
        try:
            rows.append(_read_event(trace_id, form))
        except (ValueError, OverflowError) as error:
            raise EvidenceError(f"trace {trace.trace_id}, event {seq}: {str(error)[:200]}") from None
    return TraceEvidence(trace.trace_id, rows, {form.seq for form in trace.events if form.body == "withheld"})


def _read_event(trace_id: bytes, form: _Event) -> StoredEvent:
    flags = sum(FLAGS.get(name, 0) for name in form.flags)
    if _flag_names(flags) != form.flags:
        raise ValueError(f"its flags are not some of {', '.join(FLAGS)}, in that order")
    if (form.body == "shown") != bool(form.salt):
        raise ValueError(f"its body is said to be {form.body}, and it has {'a' if form.salt else 'no'} salt")
    event = Event(
        trace_id, bytes.fromhex(form.writer), form.position, _micros(form.time), form.kind, form.agent,
        form.tool, form.verdict, flags, bytes.fromhex(form.salt), _bytes(form.detail), _bytes(form.content),
        bytes.fromhex(form.previous), bytes.fromhex(form.commitment),
    )  # fmt: skip
    run = form.run
    signed = RunSignature(run.first, run.key_id, run.recovered, bytes.fromhex(run.signature)) if run else None
    findings = tuple(Finding(*msgspec.structs.astuple(found)) for found in form.findings)
    events.to_json(findings)  # refuses text that has no UTF-8 form
    return StoredEvent(event, 0, form.seq, "", "", signed, findings)


def _read_entry(form: _Entry) -> ProvedEntry:
    entry = Entry(_bytes(form.statement), form.key_id.encode().decode(), bytes.fromhex(form.signature))
    return ProvedEntry(form.index, _micros(form.logged), entry, _unhex(form.inclusion))


def _flag_names(flags: int) -> list[str]:
    return [name for name, flag in FLAGS.items() if flags & flag]


def _hex(hashes: Any) -> list[str]:
    return [one.hex() for one in hashes]


def _unhex(hashes: list[str]) -> list[bytes]:
    return list(map(bytes.fromhex, hashes))


def _text(raw: bytes) -> str:
    return raw.decode(errors="surrogateescape")


def _bytes(text: str) -> bytes:
    raw = text.encode(errors="surrogateescape")
    if _text(raw) != text:
        raise ValueError("a text spells UTF-8 as escaped bytes")
    return raw


def _time(micros: int) -> str:
    return to_datetime(micros).isoformat(timespec="microseconds").replace("+00:00", "Z")


def _micros(text: str) -> int:
    micros = to_micros(datetime.fromisoformat(text)) if text.endswith("Z") and "T" in text else -1
    if micros < 0 or _time(micros) != text:
        raise ValueError(f"{text[:40]!r} is not a time like 2027-01-31T09:30:00.000000Z")
    return micros
