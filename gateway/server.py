"""The gateway's HTTP server: all its doors on one port."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from execproof.gateway import api, envoy, otlp
from execproof.gateway.api_route import Retries
from execproof.gateway.desk import Desk
from execproof.gateway.gate import ENVOY, HEALTH, Gate, json_response, refused
from execproof.gateway.limits import Options, Refusal
from execproof.gateway.mcp_http import McpProxy
from execproof.gateway.span_recorder import SpanRecorder
from execproof.producers.guard import Guard
from execproof.producers.importers.span_inbox import ROOTED_SECONDS

STOP_SECONDS = 10  # for running requests, after SIGTERM

log = logging.getLogger("execproof")


class _Documented(FastAPI):
    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        return document | {"security": [{"token": []}]}


def documented_app(**options: Any) -> FastAPI:
    """The HTTP API alone, which is what the OpenAPI document describes."""
    app = _Documented(
        title="execproof gateway",
        version=version("execproof"),
        description="Ask before each tool call. Only status 200 allows.",
        docs_url=None,  # those pages load scripts from other hosts
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        telemetry={"tracing": False, "metrics": False, "logs": False},  # it would export unmasked requests
        **options,
    )
    app.router.routes += api.router.routes
    return app


def make_app(guard: Guard, options: Options) -> FastAPI:
    desk, spans = Desk(guard, options), SpanRecorder(guard)
    mcp = McpProxy(desk)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        stop = asyncio.Event()
        chores = asyncio.gather(_repeat(desk.sweep, stop), _repeat(lambda: spans.catch_up(time.time()), stop))
        yield
        stop.set()
        await chores
        await mcp.http.close()
        desk.close()
        spans.catch_up(time.time() + ROOTED_SECONDS)
        spans.inbox.close()
        guard.flush(STOP_SECONDS)

    app = documented_app(lifespan=lifespan, exception_handlers={HTTPException: _no_route})
    app.state.desk, app.state.spans, app.state.retries = desk, spans, Retries(options.call_seconds)
    app.router.routes[:0] = [
        Route(ENVOY + "{path:path}", envoy.check, methods=envoy.METHODS),
        Route("/mcp/{name}", mcp.serve, methods=["GET", "POST", "DELETE"]),
        Route("/v1/traces", otlp.receive, methods=["POST"]),
        Route(HEALTH, _health),
    ]
    app.add_middleware(Gate, desk=desk)
    return app


async def _health(_: Request) -> Response:
    return json_response({"status": "ok"})


async def _no_route(_: Request, error: HTTPException) -> Response:
    return refused(Refusal(error.status_code, error.detail))


async def _repeat(chore: Callable[[], None], stop: asyncio.Event) -> None:
    while not stop.is_set():
        pause = 0.5
        try:
            await asyncio.to_thread(chore)
        except Exception:
            log.exception("the gateway will try again")
            pause = 10
        with suppress(TimeoutError):
            await asyncio.wait_for(stop.wait(), pause)
