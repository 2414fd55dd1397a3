"""The MCP proxy over Streamable HTTP, at /mcp/NAME for each server that the operator named."""

import asyncio
import base64
import hmac
import logging
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from functools import cache, cached_property
from typing import Any, Final

import aiohttp
import httpx
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from yarl import URL

from execproof.gateway import mcp_messages as rpc
from execproof.gateway import sse, strictjson
from execproof.gateway.desk import Desk
from execproof.gateway.gate import TRACE_HEADER, body_of, client_of, media_type
from execproof.gateway.limits import Refusal, Upstream
from execproof.gateway.mcp_messages import Message
from execproof.gateway.mcp_relay import Peer, Relay, Routed
from execproof.producers.trace import Trace
from execproof.schemas.errors import InputError

SESSION: Final = "mcp-session-id"
_VERSION: Final = "mcp-protocol-version"
_JSON, _EVENTS = "application/json", "text/event-stream"
_IDLE_SECONDS: Final = 4  # uvicorn and Node close a connection at 5, which could meet a call on its way
_MAX_HEADER_BYTES: Final = 64 << 10
_BROKEN: Final = (aiohttp.ClientError, TimeoutError)
# With those that start with "mcp-", the only headers that cross. No credential or cookie does.
_TO_SERVER: Final = ("accept", "last-event-id", "traceparent", "tracestate", "user-agent")
_TO_CLIENT: Final = ("allow", "cache-control", "retry-after", "x-accel-buffering")

log = logging.getLogger("execproof")


class McpProxy:
    def __init__(self, desk: Desk) -> None:
        self.desk = desk
        self.relays: defaultdict[tuple[str, str], Relay] = defaultdict(lambda: Relay(desk))

    @cached_property
    def http(self) -> aiohttp.ClientSession:
        """It keeps no cookies, adds no headers of its own, and trusts certifi's roots or SSL_CERT_FILE."""
        roots = httpx.create_ssl_context()
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS, ssl=roots),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("accept", "accept-encoding", "content-type", "user-agent"),
            timeout=aiohttp.ClientTimeout(connect=30),
            max_field_size=_MAX_HEADER_BYTES,
        )

    async def serve(self, request: Request) -> Response:
        name = request.path_params["name"]
        if name not in self.desk.options.mcp:
            raise Refusal(404, f"no MCP server is named {name[:80]!r}; see the gateway's --mcp option")
        await request.body()  # so that the next thing received is the client leaving
        exchange = asyncio.create_task(_Exchange(self, name, request).run())
        leaving = asyncio.ensure_future(request.receive())
        try:
            await asyncio.wait([exchange, leaving], return_when=asyncio.FIRST_COMPLETED)
            if not exchange.done():
                raise ClientDisconnect
            return exchange.result()
        finally:
            exchange.cancel()
            leaving.cancel()


class _Exchange:
    """One request of a client's, and the server's answer."""

    def __init__(self, proxy: McpProxy, name: str, request: Request) -> None:
        self._desk, self._http, self._name, self._request = proxy.desk, proxy.http, name, request
        self._upstream: Upstream = proxy.desk.options.mcp[name]
        self._client = client = client_of(request)
        self._relay = proxy.relays[client.agent, name]
        self._headers = _crossing(request.headers, _TO_SERVER)
        self._session_is_gone = False
        # aiohttp's own timer runs neither while a request is being sent nor after a malformed chunk.
        self._patience = None if request.method == "GET" else proxy.desk.options.call_seconds
        if sealed := request.headers.get(SESSION):
            self._headers[SESSION] = sealed.rpartition(".")[0]
            if not hmac.compare_digest(sealed.encode(), self._sealed(self._headers[SESSION]).encode()):
                raise Refusal(404, "this client has no such MCP session")
        self._peer = Peer(client, self._headers.get(SESSION, ""), self._trace, self._ask)

    async def run(self) -> Response:
        method, routed = self._request.method, Routed()
        if method == "POST":
            try:
                messages, batch = rpc.split(body_of(self._request))
                _check_headers(self._headers, messages)
            except InputError as error:
                return _answer([await self._relay.refuse(self._peer, rpc.PARSE_ERROR, error)], False, 400, {})
            routed = await self._relay.from_client(self._peer, messages, batch)
            if not routed.to_server:
                status = 404 if self._session_is_gone else 200 if routed.to_client else 202
                return _answer(routed.to_client, batch, status, {})
        elif method == "DELETE" and self._peer.session and not self._client.trace_id:
            trace_id = self._desk.standing_id(self._client, self._name, self._peer.session)
            await self._desk.run(self._client, 0, self._desk.end_trace, trace_id)
        try:
            return await self._relayed(method, routed)
        except (Refusal, InputError, *_BROKEN) as error:
            why = self._trouble(error)
            if errors := await self._relay.abandon(self._peer, routed.awaited, why):
                return _answer(routed.to_client + errors, routed.batch, 200, {})
            return Response(rpc.error_reply(None, rpc.INTERNAL_ERROR, why), 502, media_type=_JSON)

    async def _relayed(self, method: str, routed: Routed) -> Response:
        response = await self._send(method, self._headers, rpc.joined(routed.to_server, routed.batch))
        received = {name.decode("latin-1"): value.decode("latin-1") for name, value in response.raw_headers}
        status, headers = response.status, _crossing(received, _TO_CLIENT)
        if SESSION in headers:
            headers[SESSION] = self._sealed(headers[SESSION])
        if media_type(response.headers) == _EVENTS:
            return StreamingResponse(self._streamed(response, routed), status, headers, _EVENTS)
        body = await self._whole(response)
        messages: list[tuple[Any, bytes]] = []
        batch, why = False, f"the MCP server answered {status} without the call's result"
        if media_type(response.headers) == _JSON:
            messages, batch = rpc.split(body, from_server=True)
        elif body and status != 202:  # it cannot be judged, so it stays here
            why = f"the MCP server answered {status} without JSON"
            messages, status = [({}, rpc.error_reply(None, rpc.INTERNAL_ERROR, why))], max(status, 400)
        passed = await self._relay.from_server(self._peer, _addressed(messages, routed))
        passed += await self._relay.abandon(self._peer, routed.awaited, why)
        replies = routed.to_client + passed
        is_batch = batch or (routed.batch and bool(routed.to_client or routed.awaited))
        return _answer(replies, is_batch, 200 if status == 202 and replies else status, headers)

    async def _streamed(self, response: aiohttp.ClientResponse, routed: Routed) -> AsyncIterator[bytes]:
        """If the stream breaks, its calls stay open: the client may resume it with a GET."""
        async with response:
            try:
                for reply in routed.to_client:
                    yield sse.event([], reply)
                async for fields, data in sse.read_events(self._chunks(response)):
                    messages, batch = rpc.split(data, from_server=True)
                    passed = await self._relay.from_server(self._peer, _addressed(messages, routed))
                    yield sse.event(fields, rpc.one_line(rpc.joined(passed, batch)))
            except _BROKEN as error:
                self._trouble(error)
            except (Refusal, InputError) as error:
                for reply in await self._relay.abandon(self._peer, routed.awaited, self._trouble(error)):
                    yield sse.event([], reply)

    async def _ask(self, request: Message) -> Any:
        headers = {name: value for name, value in self._headers.items() if name in (SESSION, _VERSION)}
        headers |= {"accept": f"{_JSON}, {_EVENTS}", "mcp-method": request["method"]}
        try:
            async with await self._send("POST", headers, strictjson.encode(request)) as response:
                self._session_is_gone = response.status == 404 and bool(self._peer.session)
                if media_type(response.headers) != _EVENTS:
                    return strictjson.parse(await self._whole(response), any_text=True)
                async for _, data in sse.read_events(self._chunks(response)):
                    for message, _ in rpc.split(data, from_server=True)[0]:
                        if rpc.id_of(message) == request["id"]:
                            return message
        except (InputError, *_BROKEN) as error:
            raise Refusal(502, self._trouble(error)) from None
        raise Refusal(502, "the MCP server did not list its tools")

    async def _send(self, method: str, headers: dict[str, str], body: bytes) -> aiohttp.ClientResponse:
        # Starlette read them as Latin-1, and aiohttp writes them as UTF-8.
        headers = {name: value.encode("latin-1").decode(errors="replace") for name, value in headers.items()}
        if body:
            headers["content-type"] = _JSON
        if self._upstream.token:
            headers["authorization"] = f"Bearer {self._upstream.token}"
        async with asyncio.timeout(self._patience):
            response = await self._http.request(
                method,
                _as_given(self._upstream.url),
                headers=headers,
                data=body or None,
                allow_redirects=False,
            )
        if response.status == 401 or 300 <= response.status < 400:  # neither is the client's to act on
            response.close()
            raise Refusal(502, f"the MCP server answered {response.status}; check its address and token")
        return response

    async def _chunks(self, response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
        while not response.content.at_eof():
            async with asyncio.timeout(self._patience):
                chunk = await response.content.readany()
            yield chunk

    async def _whole(self, response: aiohttp.ClientResponse) -> bytes:
        body = bytearray()
        async with response:
            async for chunk in self._chunks(response):
                body += chunk
                sse.insist_on_size(len(body))
        return bytes(body)

    def _trouble(self, error: Exception) -> str:
        # aiohttp's other errors quote the address, which may hold a key, or the server's unjudged bytes.
        cause = (
            error if isinstance(error, Refusal | InputError | aiohttp.ClientOSError) else type(error).__name__
        )
        log.warning("MCP server %s: %s", self._name, cause)
        return str(error) if isinstance(error, Refusal) else "the MCP server gave no readable answer"

    def _sealed(self, session: str) -> str:
        """The server's session id, with a keyed hash that ties it to this client."""
        owner = self._client.agent, self._client.trace_id
        return f"{session}.{self._desk.guard.state.key('mcp session', *owner, self._name, session)}"

    def _trace(self) -> Trace:
        named = self._request.headers.get(TRACE_HEADER)
        return self._desk.trace_at(self._client, named, self._name, self._peer.session)


def _crossing(headers: Mapping[str, str], names: tuple[str, ...]) -> dict[str, str]:
    lowered = ((name.lower(), value) for name, value in headers.items())
    return {name: value for name, value in lowered if name in names or name.startswith("mcp-")}


def _addressed(messages: list[tuple[Any, bytes]], routed: Routed) -> list[tuple[Any, bytes]]:
    """A client takes an error under no id, or a wrong one, for its call's. That would pass it unjudged."""

    def is_stray(message: Any) -> bool:
        answered = rpc.id_of(message)
        if answered in routed.awaited or (isinstance(message, dict) and "method" in message):
            return False
        return answered is None or not routed.batch

    return [pair for pair in messages if not is_stray(pair[0])] if routed.awaited else messages


def _check_headers(headers: dict[str, str], messages: list[tuple[Any, bytes]]) -> None:
    """The body is what is judged, so a header that a router may trust must say the same."""
    for message, _ in messages:
        method = message.get("method") if isinstance(message, dict) else None
        if headers.get("mcp-method", method) != method:
            raise InputError("the header Mcp-Method differs from the body")
        if method == rpc.CALL and "mcp-name" in headers:
            name = str(rpc.id_of(message.get("params"), "name"))
            if headers["mcp-name"] not in (name, f"=?base64?{base64.b64encode(name.encode()).decode()}?="):
                raise InputError("the header Mcp-Name differs from the body")


@cache
def _as_given(url: str) -> URL:
    """aiohttp would respell its escapes, which breaks an address that is signed."""
    return URL(str(httpx.URL(url)), encoded=True)


def _answer(messages: list[bytes], batch: bool, status: int, headers: dict[str, str]) -> Response:
    return Response(rpc.joined(messages, batch), status, headers, _JSON if messages else None)
