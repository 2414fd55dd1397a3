"""The OTLP/HTTP receiver. Status 200 says that every span not reported as rejected is on the disk."""

import asyncio
import gzip
import io
import time
import zlib
from collections import defaultdict
from typing import Any, Final

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)
from starlette.requests import Request
from starlette.responses import Response

from execproof.gateway import strictjson
from execproof.gateway.gate import body_of, client_of, json_response, media_type
from execproof.gateway.limits import MAX_EXPANDED_BYTES, MIB, Refusal
from execproof.producers.call import checked_name
from execproof.producers.importers.genai import conversation_of
from execproof.producers.importers.span_inbox import MAX_TRACE_BYTES, InboxFull, SpanInbox
from execproof.producers.importers.spans import Span, read_spans
from execproof.producers.trace import new_trace_id
from execproof.schemas.errors import InputError
from execproof.schemas.events import ACTION

PROTOBUF: Final = "application/x-protobuf"
MAX_SPANS: Final = 20_000
MAX_SKEW_SECONDS: Final = 3600  # a later time would let counters of the present expire


async def receive(request: Request) -> Response:
    return await asyncio.to_thread(_receive, request, request.app.state.spans.inbox)


def _receive(request: Request, inbox: SpanInbox) -> Response:
    client, kind, now = client_of(request), media_type(request.headers), time.time()
    if client.trace_id:
        raise Refusal(403, "a trace's token cannot send spans")
    if kind not in (PROTOBUF, "application/json"):
        raise Refusal(415, f"send spans as {PROTOBUF} or application/json")
    body = _expanded(body_of(request), request.headers.get("content-encoding", "identity").lower())
    traces: defaultdict[str, list[Span]] = defaultdict(list)
    reasons = []
    for span in _spans(body, kind):
        try:
            traces[_checked(span, now).trace_id].append(span)
        except ValueError as error:
            reasons.append(str(error))
    try:
        refused = inbox.add(client.agent, client.trusted, traces, now)
    except InboxFull as full:
        raise Refusal(429, str(full)) from None
    reasons += [f"a trace is limited to {MAX_TRACE_BYTES // MIB} MiB"] * refused
    answer = ExportTraceServiceResponse()
    if reasons:
        answer.partial_success.rejected_spans = len(reasons)
        answer.partial_success.error_message = reasons[0][:500]
    if kind == PROTOBUF:
        return Response(answer.SerializeToString(), media_type=PROTOBUF)
    return json_response(MessageToDict(answer))


def _expanded(body: bytes, encoding: str) -> bytes:
    if encoding == "identity":
        return body
    if encoding != "gzip":
        raise Refusal(415, "the only Content-Encoding is gzip")
    try:
        body = gzip.GzipFile(fileobj=io.BytesIO(body)).read(MAX_EXPANDED_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"the body is not gzip: {error}") from None
    if len(body) > MAX_EXPANDED_BYTES:
        raise Refusal(413, f"a request is limited to {MAX_EXPANDED_BYTES // MIB} MiB once unzipped")
    return body


def _spans(body: bytes, kind: str) -> list[Span]:
    too_many = Refusal(413, f"a request is limited to {MAX_SPANS:,} spans")
    try:
        if kind == PROTOBUF:
            message = ExportTraceServiceRequest.FromString(body)
            scopes = (scope for batch in message.resource_spans for scope in batch.scope_spans)
            if sum(len(scope.spans) for scope in scopes) > MAX_SPANS:
                raise too_many
            document: Any = MessageToDict(message)
        else:
            document = strictjson.parse(body)
        if not isinstance(document, dict):
            raise ValueError("it is not an object")
        spans = read_spans(document) if document else []
    except (DecodeError, ValueError) as error:
        raise InputError(f"the body is not an OTLP export of spans: {error}") from None
    if len(spans) > MAX_SPANS:
        raise too_many
    return spans


def _checked(span: Span, now: float) -> Span:
    """A span that could not be recorded later is rejected now, while its sender can be told."""
    span.trace_id = new_trace_id(span.trace_id)
    if max(span.start or 0, span.end or 0) > (now + MAX_SKEW_SECONDS) * 1e6:
        raise ValueError(f"span {span.id[:40]} is dated over an hour ahead")
    conversation = conversation_of([span])
    for step in conversation.steps if conversation else ():
        if step.kind == ACTION:
            checked_name(step.tool, "a tool")
    return span
