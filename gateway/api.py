"""The HTTP API, for an agent that runs its own tools and asks first."""

import asyncio
from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Body, Query, Request, Response

from execproof.gateway import api_models as models
from execproof.gateway.api_route import RETRYABLE, StrictRoute
from execproof.gateway.gate import (
    TRACE_HEADER,
    at_desk,
    body_of,
    client_of,
    desk_of,
    json_response,
)

_REFUSALS: dict[int | str, dict[str, Any]] = {
    403: {"model": models.Refused, "description": "Denied, withheld, or waiting for approval."},
    "default": {"model": models.Refused, "description": "Not decided. Treat it as a denial."},
}

router = APIRouter(prefix="/v1", responses=_REFUSALS, route_class=StrictRoute)


@router.post("/calls", response_model=models.AllowedCall, openapi_extra=RETRYABLE)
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
@router.post("/runs", response_model=models.OpenedTrace, openapi_extra=RETRYABLE)
async def open_trace(request: Request, trace: models.NewTrace | None = None) -> Response:
    """Open the trace of one run of an agent. Its user, session and context are fixed from now on."""
    stated = trace or models.NewTrace.model_validate({})
    about = len(body_of(request)), stated.user, stated.session, stated.context, stated.trace_id
    trace_id, token = await at_desk(request, desk_of(request).open_trace, *about)
    return json_response({"trace_id": trace_id, "token": token})


@router.post("/runs/{trace_id}/events", response_model=models.Allowed, openapi_extra=RETRYABLE)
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
