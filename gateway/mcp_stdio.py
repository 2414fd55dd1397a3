"""The MCP proxy on standard input and output, in front of a server that it starts."""

import asyncio
import logging
import os
import signal
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any, Final

from execproof.gateway import mcp_messages as rpc
from execproof.gateway import strictjson
from execproof.gateway.desk import Client, Desk
from execproof.gateway.limits import MAX_EXPANDED_BYTES, MAX_REQUEST_BYTES, MAX_RUNNING, MIB
from execproof.gateway.mcp_messages import Message
from execproof.gateway.mcp_relay import Peer, Relay
from execproof.producers.trace import Trace
from execproof.schemas.errors import InputError

EXIT_SECONDS: Final = 5  # for calls being decided when the client leaves, and then for the server to end

log = logging.getLogger("execproof")


async def proxy(desk: Desk, trace: Trace, command: Sequence[str]) -> int:
    """Relay until either side ends. Returns the server's exit code."""
    # Settings can hold the credentials of Kafka and the store, which are none of the server's business.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("EXECPROOF_")}
    pipe = asyncio.subprocess.PIPE
    server = await asyncio.create_subprocess_exec(
        *command, stdin=pipe, stdout=pipe, env=environment, limit=MAX_EXPANDED_BYTES
    )
    with trace:
        try:
            await _Pipes(desk, trace, server).run()
        finally:
            desk.close()
            with suppress(ProcessLookupError):
                server.kill()
    return await server.wait()


class _Pipes:
    def __init__(self, desk: Desk, trace: Trace, server: asyncio.subprocess.Process) -> None:
        assert server.stdin and server.stdout
        self._desk, self._server = desk, server
        self._to_server, self._from_server = server.stdin, server.stdout
        self._relay = Relay(desk)
        self._peer = Peer(Client(trace.agent), "", lambda: trace, self._ask)
        self._own_requests: dict[Any, asyncio.Future[Message]] = {}
        self._running: set[asyncio.Task[None]] = set()
        self._leaving = asyncio.Event()

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        for number in signal.SIGTERM, signal.SIGINT:
            loop.add_signal_handler(number, self._leaving.set)
        threading.Thread(target=self._read_client, args=(loop,), daemon=True).start()
        reading, leaving = asyncio.create_task(self._read_server()), asyncio.create_task(self._leaving.wait())
        while not (await asyncio.wait([reading, leaving], timeout=1, return_when=asyncio.FIRST_COMPLETED))[0]:
            await asyncio.to_thread(self._desk.sweep)
        if self._running and not reading.done():
            await asyncio.wait(self._running, timeout=EXIT_SECONDS)
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)
        self._to_server.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(EXIT_SECONDS):
                await reading
                await self._server.wait()

    def _read_client(self, loop: asyncio.AbstractEventLoop) -> None:
        """On a thread, because standard input may be a file, which the event loop cannot watch."""
        with (
            suppress(RuntimeError, CancelledError),
            os.fdopen(os.dup(0), "rb") as lines,
        ):  # the loop has ended
            while line := lines.readline(MAX_REQUEST_BYTES + 1):
                rest = line
                while len(rest) > MAX_REQUEST_BYTES and not rest.endswith(b"\n"):
                    rest = lines.readline(MAX_REQUEST_BYTES + 1)
                if line.strip():
                    asyncio.run_coroutine_threadsafe(self._take(line), loop).result()
            loop.call_soon_threadsafe(self._leaving.set)

    async def _take(self, line: bytes) -> None:
        try:
            if len(line) > MAX_REQUEST_BYTES:
                raise InputError(f"a message is limited to {MAX_REQUEST_BYTES // MIB} MiB")
            messages, batch = rpc.split(line)
        except InputError as error:
            return self._tell(await self._relay.refuse(self._peer, rpc.PARSE_ERROR, error))
        if not any(
            isinstance(message, dict) and message.get("method") == rpc.CALL for message, _ in messages
        ):
            return await self._pass_on(messages, batch)
        if len(self._running) >= MAX_RUNNING:
            await asyncio.wait(self._running, return_when=asyncio.FIRST_COMPLETED)
        # A call may wait for a person, and other messages must not wait with it.
        task = asyncio.create_task(self._pass_on(messages, batch))
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return None

    async def _pass_on(self, messages: list[tuple[Any, bytes]], batch: bool) -> None:
        routed = await self._relay.from_client(self._peer, messages, batch)
        self._tell(rpc.joined(routed.to_client, batch))
        await self._send(rpc.joined(routed.to_server, batch))

    async def _ask(self, request: Message) -> Message:
        answer = self._own_requests[request["id"]] = asyncio.Future[Message]()
        try:
            await self._send(strictjson.encode(request))
            return await answer
        finally:
            del self._own_requests[request["id"]]

    async def _read_server(self) -> None:
        while True:
            line = b""
            try:
                line = await self._from_server.readline()
                if not line:
                    return
                messages, batch = rpc.split(line, from_server=True)
            except ValueError as error:
                log.warning("a line from the MCP server is dropped: %s", error)
                why = f"the MCP server's answer is dropped: {error}"
                for reply in await self._relay.abandon(self._peer, rpc.ids_in(line), why):
                    self._tell(reply)
                continue
            for message, _ in messages:
                if (answer := self._own_requests.get(rpc.id_of(message))) and not answer.done():
                    answer.set_result(message)
            self._tell(rpc.joined(await self._relay.from_server(self._peer, messages), batch))

    async def _send(self, data: bytes) -> None:
        if data:
            with suppress(ConnectionError):  # the server has ended, which ends the proxy
                self._to_server.write(rpc.one_line(data) + b"\n")
                await self._to_server.drain()

    def _tell(self, data: bytes) -> None:
        if data:
            try:
                sys.stdout.buffer.write(rpc.one_line(data) + b"\n")
                sys.stdout.buffer.flush()
            except BrokenPipeError:
                self._leaving.set()
