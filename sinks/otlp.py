"""Events and violations as OpenTelemetry log records, sent over OTLP/HTTP as protobuf."""

import gzip
import logging
import os
import time
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import unquote

import httpx
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import (
    ExportLogsServiceRequest,
    ExportLogsServiceResponse,
)
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.logs.v1.logs_pb2 import SEVERITY_NUMBER_INFO, SEVERITY_NUMBER_WARN, LogRecord

from execproof.schemas.errors import InputError
from execproof.schemas.events import BLOCKED, FAILED, IMPORTED
from execproof.schemas.findings import Violation, to_micros
from execproof.schemas.stored import StoredEvent
from execproof.sinks.posting import Poster, checked_url

MAX_BODY_BYTES = 32 << 10
MAX_REQUEST_BYTES = 2 << 20
MAX_ATTRIBUTE_CHARS = 1024
_PATH = "/v1/logs"
_HEADERS = {"content-type": "application/x-protobuf", "content-encoding": "gzip"}

log = logging.getLogger("execproof")


class OtlpTarget:
    """The `otlp` setting: a receiver's address, and `?content=false` to leave out what was said."""

    def __init__(self, setting: str) -> None:
        url = httpx.URL(checked_url(setting, "the otlp setting"))
        options = {name.lower(): value.lower() for name, value in url.params.multi_items()}
        if options not in ({}, {"content": "true"}, {"content": "false"}):
            raise InputError("the otlp setting: the only option is ?content=false")
        self.with_content = options.get("content") != "false"
        self.url = str(url.copy_with(path=url.path.rstrip("/").removesuffix(_PATH) + _PATH, query=None))
        self.headers = _extra_headers() | _HEADERS

    def event(self, row: StoredEvent) -> LogRecord:
        event = row.event
        content = event.content if self.with_content else b""
        # The cut may fall inside a character.
        body = content[:MAX_BODY_BYTES].decode(errors="ignore") or f"{event.kind} {event.tool}".strip()
        facts = {
            "log.record.uid": f"{event.trace_id.hex()}.{row.seq}",
            "execproof.kind": event.kind,
            "execproof.verdict": event.verdict,
            "execproof.blocked": bool(event.flags & BLOCKED),
            "execproof.failed": bool(event.flags & FAILED),
            "execproof.imported": bool(event.flags & IMPORTED),
            "execproof.erased": event.erased,
            "execproof.cut_from_bytes": len(content) if len(content) > MAX_BODY_BYTES else "",
        }
        place = _place(row.seq, event.agent, event.tool, row.session, row.user_id)
        return _record("execproof.event", event.time, event.trace_id, body, facts | place, warn=False)

    def violation(self, found: Violation) -> LogRecord:
        facts = {
            "log.record.uid": found.id,
            "execproof.kind": "violation",
            "execproof.policy_id": found.policy_id,
            "execproof.effect": found.effect,
            "execproof.blocked": found.blocked,
        }
        facts |= _place(found.seq, found.agent, found.tool, found.session, found.user_id)
        trace_id = bytes.fromhex(found.trace_id)
        return _record("execproof.violation", to_micros(found.time), trace_id, found.reason, facts, warn=True)

    def send(self, poster: Poster, records: Iterable[LogRecord]) -> None:
        batch: list[LogRecord] = []
        size = 0
        for record in records:
            batch.append(record)
            size += record.ByteSize()
            if size >= MAX_REQUEST_BYTES:
                self._post(poster, batch)
                batch, size = [], 0
        if batch:
            self._post(poster, batch)

    def _post(self, poster: Poster, records: list[LogRecord]) -> None:
        request = ExportLogsServiceRequest()
        resource = request.resource_logs.add()
        resource.resource.attributes.extend(_attributes({"service.name": "execproof"}))
        resource.scope_logs.add(scope={"name": "execproof"}, log_records=records)
        # OTLP forbids sending again what a receiver answered with 400.
        final = (400, 413) if len(records) > 1 else (400,)
        status, reply = poster.post(
            gzip.compress(request.SerializeToString(), 1), lambda: self.headers, final
        )
        if status == 413:
            self._post(poster, records[: len(records) // 2])
            self._post(poster, records[len(records) // 2 :])
        elif refused := len(records) if status == 400 else _partly_refused(reply):
            log.error(
                "the OTLP receiver refused %d of %d records, which stay in the store", refused, len(records)
            )


def _partly_refused(reply: bytes) -> int:
    try:
        return int(ExportLogsServiceResponse.FromString(reply).partial_success.rejected_log_records)
    except DecodeError:
        return 0


def _extra_headers() -> dict[str, str]:
    """OpenTelemetry's own variables, whose form is `name=value,...` with percent-encoding."""
    names = ("OTEL_EXPORTER_OTLP_LOGS_HEADERS", "OTEL_EXPORTER_OTLP_HEADERS")
    variable = next((name for name in names if os.environ.get(name)), names[0])
    pairs = [pair.partition("=") for pair in os.environ.get(variable, "").split(",") if pair.strip()]
    headers = {name.strip().lower(): unquote(value).strip() for name, _, value in pairs}
    if not all(
        name and value and (name + value).isascii() and (name + value).isprintable()
        for name, value in headers.items()
    ):
        raise InputError(f"{variable}: expected name=value,name=value in printable ASCII")
    return headers


def _place(seq: int, agent: str, tool: str, session: str, user_id: str) -> dict[str, Any]:
    return {
        "execproof.seq": seq,
        "gen_ai.agent.name": agent,
        "gen_ai.tool.name": tool,
        "gen_ai.conversation.id": session,
        "user.id": user_id,
    }


def _attributes(facts: Mapping[str, Any]) -> list[KeyValue]:
    def value(fact: Any) -> AnyValue:
        if isinstance(fact, str):
            return AnyValue(string_value=fact[:MAX_ATTRIBUTE_CHARS])
        return AnyValue(bool_value=fact) if isinstance(fact, bool) else AnyValue(int_value=fact)

    return [KeyValue(key=name, value=value(fact)) for name, fact in facts.items() if fact != ""]


def _record(
    name: str, micros: int, trace_id: bytes, body: str, facts: Mapping[str, Any], warn: bool
) -> LogRecord:
    return LogRecord(
        time_unix_nano=max(micros, 0) * 1000,
        observed_time_unix_nano=time.time_ns(),
        severity_number=SEVERITY_NUMBER_WARN if warn else SEVERITY_NUMBER_INFO,
        severity_text="WARN" if warn else "INFO",
        event_name=name,
        trace_id=trace_id,
        body=AnyValue(string_value=body),
        attributes=_attributes(facts),
    )
