"""The HTTP API, for an agent that runs its own tools and asks first."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Coroutine
from contextlib import suppress
from hashlib import sha256
from typing import Annotated, Any, Final

from cachetools import TTLCache
from fastapi import APIRouter, Body, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute

from execproof.gateway import api_models as models
from execproof.gateway import strictjson
from execproof.gateway.gate import (
    TRACE_HEADER,
    at_desk,
    body_of,
    client_of,
    desk_of,
    json_response,
    media_type,
    refused,
)
from execproof.gateway.limits import MAX_REMEMBERED, Refusal
from execproof.producers.refusals import Denied

Handler = Callable[[Request], Coroutine[Any, Any, Response]]

MAX_KEY_CHARS: Final = 200
_REFUSALS: dict[int | str, dict[str, Any]] = {
    403: {"model": models.Refused, "description": "Denied, withheld, or waiting for approval."},
    "default": {"model": models.Refused, "description": "Not decided. Treat it as a denial."},
}
_RETRYABLE = {
    "parameters": [
        {
            "name": "Idempotency-Key",
            "in": "header",
            "description": "The same request again under this key gets the first answer, and adds nothing.",
            "schema": {"type": "string", "maxLength": MAX_KEY_CHARS},
        }
    ]
}

router = APIRouter(prefix="/v1", responses=_REFUSALS)


class Retries:
    """Answers by Idempotency-Key. A retry that overtakes the first attempt waits for its answer."""

    def __init__(self, seconds: float) -> None:
        self._answers: defaultdict[str, TTLCache[tuple[str, str], tuple[bytes, asyncio.Task[Response]]]]
        self._answers = defaultdict(lambda: TTLCache(MAX_REMEMBERED, seconds))

    async def answer(self, key: str, request: Request, handle: Handler) -> Response:
        if len(key) > MAX_KEY_CHARS:
            raise Refusal(400, f"an Idempotency-Key is limited to {MAX_KEY_CHARS} characters")
        client = client_of(request)
        answers, slot = self._answers[client.agent], (client.trace_id, key)
        named = request.headers.get(TRACE_HEADER, "").encode()
        asked = sha256(b" ".join((request.scope["raw_path"], named, body_of(request)))).digest()
        known = answers.get(slot)
        if known is None:
            known = answers[slot] = asked, asyncio.create_task(handle(request))
        elif known[0] != asked:
            raise Refusal(409, "this Idempotency-Key was used for another request")
        try:
            return await asyncio.shield(known[1])
        except Exception:  # nothing was decided, so a retry may try again
            answers.pop(slot, None)
            raise


class _StrictRequest(Request):
    async def json(self) -> Any:
        return self.scope["execproof.json"]


class _Route(APIRoute):
    def get_route_handler(self) -> Handler:
        validate_and_run = super().get_route_handler()

        async def handle(request: Request) -> Response:
            try:
                return await validate_and_run(_StrictRequest(request.scope, request.receive))
            except Denied as denied:
                return refused(denied)
            except RequestValidationError as error:
                first = error.errors()[0]
                raise Refusal(400, f"{'.'.join(map(str, first['loc']))[:200]}: {first['msg']}") from None

        async def handle_once(request: Request) -> Response:
            if body := body_of(request):
                if media_type(request.headers) != "application/json":
                    raise Refusal(415, "send the body with Content-Type: application/json")
                request.scope["execproof.json"] = strictjson.parse(body)
            key = request.headers.get("idempotency-key")
            if key and request.method == "POST":
                retries: Retries = request.app.state.retries
                return await retries.answer(key, request, handle)
            return await handle(request)

        return handle_once


router.route_class = _Route


@router.post("/calls", response_model=models.AllowedCall, openapi_extra=_RETRYABLE)
async def decide(request: Request, call: models.NewCall) -> Response:
    """Decide a tool call and record it. Run the tool only on status 200, then report its result."""
    desk = desk_of(request)
    trace = desk.trace(client_of(request), call.trace_id or request.headers.get(TRACE_HEADER))
    asked = trace, call.tool, call.params, call.call_id, call.approval_id
    begun = await at_desk(request, desk.begin, len(body_of(request)), *asked)
    return json_response(
        {"allowed": True, "id": begun.id, "verdict": begun.verdict, "trace_id": begun.trace.id}
    )


@router.post("/calls/{id}/result", response_model=models.Allowed)
async def report_result(request: Request, id: str, outcome: models.Result) -> Response:
    """Record how a call ended. Show the result to the model only on status 200. It is safe to repeat."""
    raised = outcome.error is not None
    value = outcome.error if raised else outcome.result
    await at_desk(request, desk_of(request).end_call, id, value, raised or outcome.failed)
    return json_response({"allowed": True})


@router.get("/approvals/{id}", response_model=models.ApprovalStatus)
async def await_approval(
    request: Request,
    id: str,
    wait: Annotated[float, Query(ge=0, le=60, description="Seconds to wait for an answer.")] = 0,
) -> Response:
    """Where an approval stands. Once it is not pending, send the call again with `approval_id`."""
    desk = desk_of(request)
    approval = await at_desk(request, desk.approval, id)
    desk.traces.get(approval.agent, approval.trace_id)  # a trace that waits is not idle
    with suppress(TimeoutError):
        async with asyncio.timeout(wait):
            approval = await desk.guard.approvals.wait_async(approval)
    return json_response({"approval_id": approval.id, "status": approval.status})


# The path /v1/traces is OTLP's, where exporters send spans by default.
@router.post("/runs", response_model=models.OpenedTrace, openapi_extra=_RETRYABLE)
async def open_trace(request: Request, trace: models.NewTrace | None = None) -> Response:
    """Open the trace of one run of an agent. Its user, session and context are fixed from now on."""
    stated = trace or models.NewTrace.model_validate({})
    about = len(body_of(request)), stated.user, stated.session, stated.context, stated.trace_id
    trace_id, token = await at_desk(request, desk_of(request).open_trace, *about)
    return json_response({"trace_id": trace_id, "token": token})


@router.post("/runs/{trace_id}/events", response_model=models.Allowed, openapi_extra=_RETRYABLE)
async def emit_event(
    request: Request, trace_id: str, event: Annotated[models.Text | models.Usage, Body(discriminator="kind")]
) -> Response:
    """Record a step other than a call. Act on an instruction, or send an answer, only on status 200."""
    value = event.text if isinstance(event, models.Text) else event.model_dump(exclude={"kind"})
    await at_desk(request, desk_of(request).note, trace_id, event.kind, value, len(body_of(request)))
    return json_response({"allowed": True})


@router.delete("/runs/{trace_id}", status_code=204)
async def end_trace(request: Request, trace_id: str) -> None:
    """End a trace, and with it its token. It is safe to repeat."""
    await at_desk(request, desk_of(request).end_trace, trace_id)
