"""Reads OpenTelemetry spans, as OTLP JSON or as the lists that SDKs and tracers export."""

import base64
import re
from typing import Any

import msgspec

from execproof.producers.importers.messages import as_list, as_object, first, to_time


class Span(msgspec.Struct, eq=False):
    trace_id: str  # hex
    id: str
    parent: str  # empty for a root
    name: str
    start: int | None  # microseconds since 1970
    end: int | None
    failed: bool
    attributes: dict[str, Any]  # over those of its resource and its events


def holds_spans(value: dict[str, Any]) -> bool:
    is_span = "attributes" in value and bool(value.keys() & {"span_id", "spanId", "context"})
    return is_span or bool(value.keys() & {"resourceSpans", "resource_spans", "batches", "spans", "spanId"})


def read_spans(document: dict[str, Any]) -> list[Span]:
    """The spans of an OTLP or Tempo export, of `{"spans": [...]}`, or of one span. Raises ValueError."""
    batches = first(document, "resourceSpans", "resource_spans", "batches")
    if batches is None:
        listed = _objects(document["spans"], "spans") if "spans" in document else [document]
        return [_span(span, span.get("resource")) for span in listed]
    return [
        _span(span, batch.get("resource"))
        for batch in _objects(batches, "resourceSpans")
        for scope in _objects(
            first(batch, "scopeSpans", "scope_spans", "instrumentationLibrarySpans"), "scopeSpans"
        )
        for span in _objects(scope.get("spans"), "spans")
    ]


def _objects(value: Any, name: str) -> list[dict[str, Any]]:
    return [as_object(item, f"each of `{name}`") for item in as_list(value, f"`{name}`")]


def _span(span: dict[str, Any], resource: Any) -> Span:
    ids = span["context"] if isinstance(span.get("context"), dict) else span
    parent = first(span, "parentSpanId", "parent_span_id", "parent_id", "parent")
    trace_id = _hex(first(ids, "traceId", "trace_id"), 16)
    span_id = _hex(first(ids, "spanId", "span_id"), 8)
    if not trace_id or not span_id:
        raise ValueError("a span needs a trace id and a span id")
    attributes = _attributes(resource.get("attributes")) if isinstance(resource, dict) else {}
    for event in _objects(first(span, "events", "span_events"), "events"):
        attributes |= _attributes(event.get("attributes"))
    attributes |= _attributes(span.get("attributes"))
    status = span.get("status")
    code = str(first(status, "code", "status_code") if isinstance(status, dict) else status).upper()
    if isinstance(status, dict) and (message := status.get("message") or status.get("description")):
        attributes.setdefault("exception.message", message)
    start = to_time(first(span, "startTimeUnixNano", "start_time_unix_nano", "start_time"))
    return Span(
        trace_id=trace_id,
        id=span_id,
        parent=_hex(parent.get("span_id") if isinstance(parent, dict) else parent, 8),
        name=str(span.get("name") or ""),
        start=start,
        end=to_time(first(span, "endTimeUnixNano", "end_time_unix_nano", "end_time")) or start,
        failed=code == "2" or code.endswith("ERROR") or "error.type" in attributes,
        attributes=attributes,
    )


def _hex(value: Any, size: int) -> str:
    """OTLP JSON spells ids in hex, protobuf's own JSON in base64, and the Python SDK as numbers.

    Exporters put quotes around numbers that are so large.
    """
    if isinstance(value, float):
        raise ValueError("a span's id was saved as a rounded number; export the ids as text")
    text = str(value or "")
    if isinstance(value, int) or (text.isdecimal() and 2 * size < len(text) < 3 * size):
        return f"{int(value):0{2 * size}x}"
    if len(text) == 4 * -(-size // 3) and re.fullmatch(r"[A-Za-z0-9+/]+=+", text):
        return base64.b64decode(text).hex()
    return text.lower().removeprefix("0x")


def _attributes(attributes: Any) -> dict[str, Any]:
    if isinstance(attributes, dict):
        return dict(attributes)
    return {
        str(pair.get("key")): _any_value(pair.get("value")) for pair in _objects(attributes, "attributes")
    }


def _any_value(value: Any) -> Any:
    for kind, held in as_object(value or {}, "an attribute's value").items():
        if kind.startswith("array"):
            return [_any_value(item) for item in as_list(as_object(held, kind).get("values"), kind)]
        if kind.startswith("kvlist"):
            return _attributes(as_object(held, kind).get("values"))
        return int(held) if kind.startswith("int") and isinstance(held, str) else held
    return None
