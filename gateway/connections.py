"""Limits on a connection that has not yet sent a request's headers, and so has shown no token."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from execproof.gateway import limits


def limited_protocol() -> type[HttpToolsProtocol]:
    """For one server, since its connections share the queue."""
    waiting: dict[Any, asyncio.TimerHandle] = {}  # longest wait first

    class Limited(HttpToolsProtocol):
        _received = 0

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._await_headers(limits.HEADER_SECONDS)

        def data_received(self, data: bytes) -> None:
            timer = waiting.get(self)
            super().data_received(data)
            if timer and waiting.get(self) is timer:
                self._received += len(data)
                if self._received > limits.MAX_HEADER_BYTES:
                    self._drop()

        def on_headers_complete(self) -> None:
            self._stop_waiting()
            super().on_headers_complete()

        def on_response_complete(self) -> None:
            if not self.pipeline and not self.transport.is_closing():
                # uvicorn's own timer for an idle connection ends at the first byte.
                self._await_headers(self.timeout_keep_alive + limits.HEADER_SECONDS)
                if self.cycle.more_body:  # a refused body may still arrive, before its sender reads why
                    self._received = -limits.MAX_EXPANDED_BYTES
            super().on_response_complete()

        def connection_lost(self, exc: Exception | None) -> None:
            self._stop_waiting()
            super().connection_lost(exc)

        def _await_headers(self, seconds: float) -> None:
            self._stop_waiting()
            if len(waiting) >= limits.MAX_WAITING:
                next(iter(waiting))._drop()
            self._received = 0
            waiting[self] = self.loop.call_later(seconds, self._drop)

        def _stop_waiting(self) -> None:
            if timer := waiting.pop(self, None):
                timer.cancel()

        def _drop(self) -> None:
            self._stop_waiting()
            self.transport.close()

    return Limited
