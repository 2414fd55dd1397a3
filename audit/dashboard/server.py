"""The dashboard as an ASGI application."""

from pathlib import Path
from urllib.parse import SplitResult

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from execproof.audit.dashboard import (
    approvals,
    editor,
    evidence,
    overview,
    search,
    signin,
    suggestions,
    traces,
    violations,
)
from execproof.audit.dashboard.context import Context, Reply
from execproof.audit.dashboard.gate import Gate, refusal
from execproof.audit.dashboard.sessions import Sessions
from execproof.policies.approvals import Approvals
from execproof.policies.state import open_state
from execproof.schemas.errors import ExecproofError
from execproof.streams.access import StoreAccess

PAGES = ("/", "/traces", "/traces/{trace_id}", "/violations", "/approvals", "/policies")
_STATUS = {1: 409, 2: 400, 3: 503}  # by an error's exit code
# Not the system's table, which can give scripts a type that browsers refuse.
_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


def build_app(access: StoreAccess, sessions: Sessions, url: SplitResult, policies: Path | None) -> FastAPI:
    # FastAPI's own telemetry would export the sign-in link.
    app = FastAPI(
        openapi_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False},
    )
    app.state.context = Context(access, Approvals(open_state(access.settings)), policies)
    app.state.sessions, app.state.url = sessions, url
    app.add_middleware(Gate, sessions=sessions, url=url)
    for error in (ExecproofError, HTTPException, RequestValidationError, ClientDisconnect):
        app.add_exception_handler(error, _refuse)
    for part in (signin, overview, search, traces, evidence, violations, approvals, suggestions, editor):
        app.include_router(part.router)
    app.add_api_route("/health", _health)
    for path in PAGES:
        app.add_api_route(path, _page)
    assets = {
        file.relative_to(signin.STATIC).as_posix(): file
        for file in signin.STATIC.rglob("*")
        if file.suffix in _TYPES
    }

    @app.get("/static/{name:path}")
    async def asset(name: str) -> Response:
        if name not in assets:
            raise HTTPException(404, "there is no such file")
        return FileResponse(assets[name], media_type=_TYPES[assets[name].suffix])

    return app


async def _health() -> Response:
    return Reply({"status": "ok"})


async def _page() -> Response:
    return FileResponse(signin.STATIC / "index.html")


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, ExecproofError):
        return refusal(_STATUS[error.exit_code], str(error))
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"][1:])) or first["loc"][0]
        return refusal(400, f"{place}: {first['msg'].removeprefix('Value error, ')}")
    if isinstance(error, HTTPException):
        return refusal(error.status_code, error.detail)
    return refusal(400, "the body did not arrive")
