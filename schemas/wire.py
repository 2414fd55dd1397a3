"""Kafka record values: Avro in the Confluent framing (a zero byte, a schema id, the datum).

Signatures never cover the frame, because ids belong to one registry. Each topic has one schema, so
readers here skip the id; without a registry, writers use the ids below.
"""

import json
from functools import cache
from io import BytesIO
from pathlib import Path
from typing import Any

import msgspec
from fastavro import parse_schema, schemaless_reader, schemaless_writer

from execproof.schemas.entries import Entry
from execproof.schemas.errors import InputError
from execproof.schemas.events import VERSION, Event, Run
from execproof.schemas.findings import Rejection, Violation

SCHEMA_IDS = {"run": 1, "entry": 2, "violation": 3, "rejection": 4}


def schema_text(name: str) -> str:
    return (Path(__file__).parent / "avro" / f"{name}.avsc").read_text("utf-8")


@cache
def _schema(name: str) -> Any:
    return parse_schema(json.loads(schema_text(name)))


def _write(name: str, datum: dict[str, Any], schema_id: int | None) -> bytes:
    out = BytesIO()
    out.write(b"\0" + (schema_id or SCHEMA_IDS[name]).to_bytes(4))
    schemaless_writer(out, _schema(name), datum)
    return out.getvalue()


def _read(name: str, value: bytes) -> Any:
    if len(value) < 5 or value[0]:
        raise InputError(f"not an Avro {name}: the Confluent frame is missing")
    source = BytesIO(value)
    source.seek(5)
    try:
        datum = schemaless_reader(source, _schema(name))
    except Exception as error:  # fastavro raises whatever the damaged field happens to cause
        raise InputError(f"not an Avro {name}: truncated or malformed ({type(error).__name__})") from None
    if source.tell() != len(value):
        raise InputError(f"not an Avro {name}: bytes follow its end")
    return datum


def encode_run(run: Run, schema_id: int | None = None) -> bytes:
    first = run.events[0]
    events = [
        {
            "time": event.time,
            "kind": event.kind,
            "tool": event.tool,
            "verdict": event.verdict,
            "flags": event.flags,
            "salt": event.salt,
            "detail": event.detail.decode(),
            "content": event.content.decode(),
        }
        for event in run.events
    ]
    datum = {
        "version": VERSION,
        "trace_id": first.trace_id.hex(),
        "writer": first.writer.hex(),
        "agent": first.agent,
        "first": first.position,
        "previous": first.previous,
        "events": events,
        "key_id": run.key_id,
        "recovered": run.recovered,
        "signature": run.signature,
    }
    return _write("run", datum, schema_id)


def decode_run(value: bytes) -> Run:
    """The run as it claims to be. Only its first event is linked; checking it links the rest."""
    datum = _read("run", value)
    if datum["version"] != VERSION:
        raise InputError(f"the run has format version {datum['version']}; this release reads {VERSION}")
    try:
        trace_id, writer = bytes.fromhex(datum["trace_id"]), bytes.fromhex(datum["writer"])
    except ValueError:
        raise InputError("the run's trace or writer id is not hexadecimal") from None
    agent, previous = datum["agent"], datum["previous"]
    events = [
        Event(
            trace_id,
            writer,
            position,
            event["time"],
            event["kind"],
            agent,
            event["tool"],
            event["verdict"],
            event["flags"],
            event["salt"],
            event["detail"].encode(),
            event["content"].encode(),
            previous,
        )
        for position, event in enumerate(datum["events"], datum["first"])
    ]
    return Run(events, datum["key_id"], datum["recovered"], datum["signature"])


def encode_entry(entry: Entry, schema_id: int | None = None) -> bytes:
    datum = {"statement": entry.statement.decode(), "key_id": entry.key_id, "signature": entry.signature}
    return _write("entry", datum, schema_id)


def decode_entry(value: bytes) -> Entry:
    datum = _read("entry", value)
    return Entry(datum["statement"].encode(), datum["key_id"], datum["signature"])


def encode_violation(violation: Violation, schema_id: int | None = None) -> bytes:
    return _write("violation", msgspec.structs.asdict(violation), schema_id)


def decode_violation(value: bytes) -> Violation:
    """Read a record of the violations topic."""
    return msgspec.convert(_read("violation", value), Violation)


def encode_rejection(rejection: Rejection, schema_id: int | None = None) -> bytes:
    return _write("rejection", msgspec.structs.asdict(rejection), schema_id)


def decode_rejection(value: bytes) -> Rejection:
    return Rejection(**_read("rejection", value))
