"""What every HTTP request passes first: its host and origin, its token, and the agent's limits."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import Any, Final, TypeVar

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from execproof.gateway import limits
from execproof.gateway.desk import Client, Desk
from execproof.gateway.limits import MIB, Refusal, explain, leaves_evidence
from execproof.producers.refusals import ApprovalPending, Denied
from execproof.schemas.events import DENY, REQUIRE_APPROVAL, to_json
from execproof.schemas.headers import LOOPBACK, bearer_secret, host_name

R = TypeVar("R")

ENVOY: Final = "/v1/envoy/"
HEALTH: Final = "/healthz"
TOKEN_HEADER: Final = "execproof-token"
TRACE_HEADER: Final = "execproof-trace"


def json_response(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(value), status, headers, "application/json")


def _is_call(scope: Scope) -> bool:
    path: str = scope["path"]
    return path.startswith(ENVOY) or (
        scope["method"] == "POST" and path.startswith(("/v1/calls", "/mcp/")) and not path.endswith("/result")
    )


def refused(error: Exception) -> Response:
    status, message = explain(error)
    answer: dict[str, Any] = {"allowed": False, "message": message}
    headers = {"retry-after": "1"} if status in (429, 503) else {}
    if status == 401:
        headers["www-authenticate"] = "Bearer"
    if isinstance(error, Denied):
        answer |= {"verdict": DENY, "policy_ids": error.policy_ids, "trace_id": error.trace_id}
    if isinstance(error, ApprovalPending):
        answer |= {"verdict": REQUIRE_APPROVAL, "approval_id": error.approval_id}
    return json_response(answer, status, headers)


def client_of(request: Request) -> Client:
    client: Client = request.scope["execproof.client"]
    return client


def body_of(request: Request) -> bytes:
    body: bytes = request.scope["execproof.body"]
    return body


def desk_of(request: Request) -> Desk:
    desk: Desk = request.app.state.desk
    return desk


def at_desk(request: Request, work: Callable[..., R], *arguments: Any) -> Awaitable[R]:
    return desk_of(request).run(client_of(request), len(body_of(request)), work, *arguments)


def media_type(headers: Any) -> str:
    return str(headers.get("content-type", "")).partition(";")[0].strip().lower()


class _Allowance:
    def __init__(self, rate: float) -> None:
        self._rate, self._burst = rate, max(1.0, 2 * rate)
        self._credit, self._checked = self._burst, time.monotonic()
        self.running = self.bytes = 0

    def spend(self) -> None:
        now = time.monotonic()
        self._credit = min(self._burst, self._credit + (now - self._checked) * self._rate)
        self._checked = now
        if self._credit < 1:
            raise Refusal(429, f"this agent is over its {self._rate:g} requests a second")
        if self.running >= limits.MAX_RUNNING:
            raise Refusal(429, f"this agent already has {limits.MAX_RUNNING} requests running")
        self._credit -= 1


class Gate:
    """ASGI middleware. Whatever goes wrong behind it, the answer is not 200."""

    def __init__(self, app: ASGIApp, desk: Desk) -> None:
        self._app, self._desk = app, desk
        self._hosts = LOOPBACK | {host.lower().strip("[]") for host in desk.options.hosts}
        self._allowances: defaultdict[str, _Allowance] = defaultdict(lambda: _Allowance(desk.options.rate))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] == HEALTH:
            return await self._app(scope, receive, send)
        started = False

        async def sending(message: Message) -> None:
            nonlocal started
            started = True
            await send(message)

        try:
            await self._serve(scope, receive, sending)
        except ClientDisconnect:
            pass
        except Exception as error:
            if started:
                raise
            response = refused(error)
            if "execproof.client" in scope and _is_call(scope) and leaves_evidence(error):
                await self._note_undecided(Request(scope), str(error))
            await response(scope, receive, send)

    async def _note_undecided(self, request: Request, why: str) -> None:
        client, body = client_of(request), request.scope.get("execproof.json")
        named = body.get("trace_id") if isinstance(body, dict) else None
        trace_id = named if isinstance(named, str) else request.headers.get(TRACE_HEADER)
        asked = {"method": request.method, "path": request.scope["path"], "body": body}
        await self._desk.note_undecided(client, lambda: self._desk.trace(client, trace_id), why, asked)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        client = scope["execproof.client"] = self._admit(scope["path"], request.headers)
        allowance = self._allowances[client.agent]
        allowance.spend()
        allowance.running += 1
        chunks: list[bytes] = []
        unread = True

        async def replay() -> Message:
            nonlocal unread
            if not unread:
                return await receive()
            unread = False
            return {"type": "http.request", "body": body_of(request)}

        try:
            await _read(request, allowance, chunks)
            chunks[:] = [b"".join(chunks)]
            scope["execproof.body"] = chunks[0]
            await self._app(scope, replay, send)
        finally:
            allowance.running -= 1
            allowance.bytes -= sum(map(len, chunks))

    def _admit(self, path: str, headers: Headers) -> Client:
        secret = headers.get(TOKEN_HEADER)
        # In Envoy's check, Host and Authorization are those of the request that is being judged.
        if not path.startswith(ENVOY):
            name = host_name(headers.get("host", ""))
            if name not in self._hosts:
                raise Refusal(421, f"the gateway does not answer to {name[:80]!r}; see --allow-host")
            secret = secret or bearer_secret(headers.get("authorization", ""))
        if "origin" in headers:
            raise Refusal(403, "the gateway does not answer web pages")
        client = self._desk.identify(secret.strip()) if secret else None
        if client is None:
            raise Refusal(401, "this needs an agent's token, or that of an open trace")
        return client


async def _read(request: Request, allowance: _Allowance, chunks: list[bytes]) -> None:
    too_large = Refusal(413, f"a request is limited to {limits.MAX_REQUEST_BYTES // MIB} MiB")
    if int(request.headers.get("content-length", 0)) > limits.MAX_REQUEST_BYTES:
        raise too_large
    size = 0
    try:
        async with asyncio.timeout(limits.BODY_SECONDS):
            async for chunk in request.stream():
                chunks.append(chunk)
                size += len(chunk)
                allowance.bytes += len(chunk)
                if size > limits.MAX_REQUEST_BYTES:
                    raise too_large
                if allowance.bytes > limits.MAX_ARRIVING_BYTES:
                    raise Refusal(429, "this agent is sending too many large requests at once")
    except TimeoutError:
        raise Refusal(408, f"the body did not arrive within {limits.BODY_SECONDS} seconds") from None
