"""Serving HTTP, for the gateway and the dashboard, with limits on requests that are still arriving."""

import asyncio
import math
import socket
import sys
from pathlib import Path
from typing import Any, Final

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from execproof.schemas.errors import InputError
from execproof.schemas.headers import LOOPBACK

HEADER_SECONDS: Final = 10
BODY_SECONDS: Final = 40  # after the gateway's own limit, which answers with the reason
IDLE_SECONDS: Final = 75  # longer than Envoy's sidecar and most clients keep a connection idle
MAX_HEADER_BYTES: Final = 64 << 10
MAX_REFUSED_BYTES: Final = 32 << 20  # a refused body may still arrive, before its sender reads why
MAX_WAITING: Final = 768  # under the usual limit of 1,024 open files


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise InputError(f"cannot listen on {host}:{port}: {error.strerror}; see --port and --host") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # else small replies wait 40 ms
    return listener


def url_of(host: str, listener: socket.socket, tls_cert: Path | None) -> str:
    name = f"[{host}]" if ":" in host else host
    return f"{'https' if tls_cert else 'http'}://{name}:{listener.getsockname()[1]}"


def warn_if_unencrypted(host: str, url: str) -> None:
    if host not in LOOPBACK and not url.startswith("https:"):
        print("execproof: tokens cross the network unencrypted; see --tls-cert", file=sys.stderr)


def make_server(
    app: ASGIApp, stop_seconds: int, tls_cert: Path | None = None, tls_key: Path | None = None
) -> uvicorn.Server:
    """Once it is told to stop, running requests have `stop_seconds` to end."""
    if tls_key and not tls_cert:
        raise InputError("--tls-key needs --tls-cert")
    config = uvicorn.Config(
        app,
        lifespan="on",
        http=_limited_protocol(),
        ws="none",
        log_config=None,
        access_log=False,  # the dashboard's link has its secret in the URL
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=IDLE_SECONDS,
        timeout_graceful_shutdown=stop_seconds,
        ssl_certfile=tls_cert,
        ssl_keyfile=tls_key,
    )
    try:
        config.load()
    except OSError as error:
        raise InputError(f"{tls_cert}: cannot serve HTTPS with this certificate and key: {error}") from None
    return uvicorn.Server(config)


def _limited_protocol() -> type[HttpToolsProtocol]:
    """For one server, since its connections share the queue. uvicorn's own timer ends at the first byte."""
    waiting: dict[Any, asyncio.TimerHandle] = {}  # longest wait first

    class Limited(HttpToolsProtocol):
        _room: float  # how many more bytes may come in this wait

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._wait(HEADER_SECONDS, MAX_HEADER_BYTES)

        def data_received(self, data: bytes) -> None:
            timer = waiting.get(self)
            super().data_received(data)
            if timer and waiting.get(self) is timer:
                self._room -= len(data)
                if self._room < 0:
                    self._drop()

        def on_headers_complete(self) -> None:
            self._wait(BODY_SECONDS, math.inf)  # its size is the application's to limit
            super().on_headers_complete()

        def on_message_complete(self) -> None:
            if not self.cycle.response_complete:
                self._stop_waiting()
            super().on_message_complete()

        def on_response_complete(self) -> None:
            if not self.pipeline and not self.transport.is_closing():
                unread = MAX_REFUSED_BYTES if self.cycle.more_body else 0
                self._wait(IDLE_SECONDS + HEADER_SECONDS, MAX_HEADER_BYTES + unread)
            super().on_response_complete()

        def connection_lost(self, exc: Exception | None) -> None:
            self._stop_waiting()
            super().connection_lost(exc)

        def _wait(self, seconds: float, room: float) -> None:
            self._stop_waiting()
            if len(waiting) >= MAX_WAITING:
                next(iter(waiting))._drop()
            self._room = room
            waiting[self] = self.loop.call_later(seconds, self._drop)

        def _stop_waiting(self) -> None:
            if timer := waiting.pop(self, None):
                timer.cancel()

        def _drop(self) -> None:
            self._stop_waiting()
            self.transport.close()

    return Limited
