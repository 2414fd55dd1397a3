"""The MCP proxy, apart from its transports: tool calls are decided, their results judged, the rest relayed.

A request whose answer must be judged travels under an id of the proxy's. No client can guess it, so none
can have the answer pass as that of another request. An answer under such an id is judged or dropped.
"""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, Final, NamedTuple

import msgspec
from cachetools import TTLCache

from execproof.gateway import mcp_messages as rpc
from execproof.gateway import strictjson
from execproof.gateway.desk import Client, Desk
from execproof.gateway.limits import ENTRY_BYTES, MAX_HELD_BYTES, explain, leaves_evidence
from execproof.gateway.mcp_arguments import conformed
from execproof.gateway.mcp_messages import Message
from execproof.gateway.mcp_tools import Ask, ListingRefused, ToolSchemas
from execproof.producers.call import Call
from execproof.producers.refusals import ApprovalPending
from execproof.producers.trace import Trace
from execproof.schemas.errors import InputError

_MAX_OPEN: Final = MAX_HELD_BYTES // ENTRY_BYTES  # as many as an agent can have calls open

log = logging.getLogger("execproof")


class Peer(NamedTuple):
    client: Client
    session: str  # MCP's, where there is one
    trace: Callable[[], Trace]
    ask: Ask  # sends the server a request of the proxy's own

    @property
    def name(self) -> tuple[str, str]:
        return self.client.trace_id, self.session


class _Asked(NamedTuple):
    peer: tuple[str, str]
    request_id: Any  # the client's
    call_id: str
    method: str
    call: bytes  # a hash of the tool and its arguments


@dataclass(slots=True)
class Routed:
    """Where the messages of one request or line go."""

    batch: bool = False
    to_server: list[bytes] = field(default_factory=list)
    to_client: list[bytes] = field(default_factory=list)
    awaited: list[str] = field(default_factory=list)  # the proxy's ids among `to_server`


class Relay:
    """One agent's traffic with one server. Use it on one event loop."""

    def __init__(self, desk: Desk) -> None:
        self._desk, self._schemas = desk, ToolSchemas()
        seconds = desk.options.call_seconds
        self._asked: TTLCache[str, _Asked] = TTLCache(_MAX_OPEN, seconds)
        self._wire_ids: TTLCache[tuple[Any, ...], str] = TTLCache(_MAX_OPEN, seconds)
        self._unfinished: TTLCache[tuple[Any, ...], str] = TTLCache(_MAX_OPEN, seconds)  # tasks, and rounds
        self._deciding: dict[tuple[Any, ...], asyncio.Task[None]] = {}

    async def from_client(self, peer: Peer, messages: list[tuple[Any, bytes]], batch: bool) -> Routed:
        routed = Routed(batch)
        for message, raw in messages:
            try:
                await self._route(peer, rpc.checked(message), raw, routed)
            except InputError as error:
                routed.to_client.append(await self.refuse(peer, rpc.INVALID_REQUEST, error, message))
        return routed

    async def refuse(self, peer: Peer, code: int, error: InputError, message: Any = None) -> bytes:
        """The reply to what cannot be read. It may have been a call, so it is recorded."""
        await self._desk.note_undecided(peer.client, peer.trace, str(error), message)
        return rpc.error_reply(rpc.id_of(message), code, str(error))

    async def from_server(self, peer: Peer, messages: list[tuple[Any, bytes]]) -> list[bytes]:
        passed = []
        for message, raw in messages:
            wire_id = rpc.id_of(message)
            if not isinstance(message, dict):
                log.warning("the MCP server sent something other than a message, which is dropped")
            elif "method" in message:
                if message["method"] == "notifications/tools/list_changed":
                    self._schemas.forget()
                if not _announces_a_result(message):
                    passed.append(raw)
            elif not (isinstance(wire_id, str) and wire_id.startswith(rpc.OURS)):
                passed.append(raw)
            elif (asked := self._asked.get(wire_id)) and asked.peer == peer.name:
                self._forget(wire_id)
                judged = await self._judged(peer, asked, message, len(raw))
                passed.append(strictjson.encode(judged | {"id": asked.request_id}))
        return passed

    async def abandon(self, peer: Peer, wire_ids: list[str], why: str) -> list[bytes]:
        """End the calls that will get no answer. Returns the errors that their client is owed."""
        replies = []
        for asked in filter(None, map(self._forget, wire_ids)):
            replies.append(rpc.error_reply(asked.request_id, rpc.INTERNAL_ERROR, why))
            if asked.method == rpc.CALL:
                await self._desk.run(peer.client, 0, self._desk.abandon, asked.call_id, why)
        return replies

    async def _route(self, peer: Peer, message: Message, raw: bytes, routed: Routed) -> None:
        method, params = message.get("method"), message.get("params")
        if method == rpc.CALL:
            key = peer.name, message["id"]
            task = self._deciding[key] = asyncio.create_task(self._gate(peer, message, len(raw), routed))
            try:
                await asyncio.wait([task])  # which the client may cancel
            finally:
                task.cancel()
                self._deciding.pop(key, None)
        elif method in rpc.TASK_READS:
            key = peer.name, rpc.id_of(params, "taskId")
            if (call_id := self._unfinished.get(key)) is None:
                raise InputError("this client has started no such task, or it has timed out")
            self._unfinished[key] = call_id
            self._desk.calls.get(peer.client.agent, call_id)  # a task that is watched is not abandoned
            self._forward(peer, message, call_id, b"", routed)
        elif method == rpc.CANCELLED and isinstance(params, dict):
            key = peer.name, rpc.id_of(params, "requestId")
            if key in self._deciding:
                self._deciding[key].cancel()
            if wire_id := self._wire_ids.get(key):
                raw = strictjson.encode(message | {"params": params | {"requestId": wire_id}})
            routed.to_server.append(raw)
        else:
            routed.to_server.append(raw)

    async def _gate(self, peer: Peer, message: Message, size: int, routed: Routed) -> None:
        params, reply = message["params"], {"jsonrpc": "2.0", "id": message["id"]}
        tool, given = params.get("name"), params.get("arguments")
        try:
            if not isinstance(tool, str) or not isinstance(given, dict | None):
                raise InputError("a call needs a name, and its arguments as an object")
            schema = await self._schemas.of(peer.name, tool, params, peer.ask)
            arguments = conformed(given or {}, schema)
            call = sha256(msgspec.json.encode([tool, arguments], order="sorted")).digest()
            call_id = self._unfinished.pop(_round(peer, call, params), None)
            if call_id is None or not self._desk.calls.get(peer.client.agent, call_id):
                judged = conformed(arguments, schema, defaults=True)
                call_id = (await self._admit(peer, size, tool, judged, str(message["id"]))).id
            if given:
                message = message | {"params": params | {"arguments": arguments}}
            self._forward(peer, message, call_id, call, routed)
        except ListingRefused as refusal:
            await self._desk.note_undecided(
                peer.client, peer.trace, "the MCP server would not list its tools", message
            )
            routed.to_client.append(strictjson.encode(reply | {"error": refusal.error}))
        except Exception as error:
            if leaves_evidence(error):
                await self._desk.note_undecided(peer.client, peer.trace, str(error), message)
            routed.to_client.append(strictjson.encode(reply | {"result": rpc.tool_error(explain(error)[1])}))

    async def _admit(self, peer: Peer, size: int, *call: Any) -> Call:
        def begin(client: Client, approval_id: str | None = None) -> Call:
            return self._desk.begin(client, size, peer.trace(), *call, approval_id)

        try:
            return await self._desk.run(peer.client, size, begin)
        except ApprovalPending as pending:
            approval_id = pending.approval_id
        approvals = self._desk.guard.approvals
        try:
            await approvals.wait_async(await asyncio.to_thread(approvals.get, approval_id))
        except asyncio.CancelledError:
            await asyncio.to_thread(approvals.withdraw, approval_id)
            raise
        return await self._desk.run(peer.client, size, begin, approval_id)

    def _forward(self, peer: Peer, message: Message, call_id: str, call: bytes, routed: Routed) -> None:
        wire_id = self._wire_ids[peer.name, message["id"]] = rpc.new_id()
        self._asked[wire_id] = _Asked(peer.name, message["id"], call_id, message["method"], call)
        routed.to_server.append(strictjson.encode(message | {"id": wire_id}))
        routed.awaited.append(wire_id)

    def _forget(self, wire_id: str) -> _Asked | None:
        if asked := self._asked.pop(wire_id, None):
            self._wire_ids.pop((asked.peer, asked.request_id), None)
        return asked

    async def _judged(self, peer: Peer, asked: _Asked, message: Message, size: int) -> Message:
        """The answer as the client may see it."""
        outcome, result = message, message.get("result")
        if asked.method == "tasks/get":  # a task's state, which in the end holds its outcome
            if not isinstance(result, dict) or not result.keys() & {"result", "error"}:
                return message
            outcome = result
        elif asked.method == rpc.CALL and (key := _continuation(peer, asked, result)):
            self._unfinished[key] = asked.call_id
            return message
        try:
            await self._desk.run(peer.client, size, self._finish, asked.call_id, outcome)
        except Exception as error:
            told = {name: item for name, item in outcome.items() if name != "error"}
            told["result"] = rpc.tool_error(explain(error)[1])
            return told if outcome is message else message | {"result": told | {"status": "completed"}}
        return message

    def _finish(self, client: Client, call_id: str, outcome: Message) -> None:
        result, error = outcome.get("result"), outcome.get("error")
        failed = error is not None or (isinstance(result, dict) and bool(result.get("isError")))
        value = rpc.value_of(result) if error is None else error if result is None else [result, error]
        self._desk.end_call(client, call_id, value, failed)


def _round(peer: Peer, call: bytes, holder: Message) -> tuple[Any, ...]:
    return peer.name, call, sha256(ascii(holder.get("requestState")).encode()).digest()


def _continuation(peer: Peer, asked: _Asked, result: Any) -> tuple[Any, ...] | None:
    """How the client will come back for a result that is not there yet."""
    if not isinstance(result, dict) or result.get("content") or result.get("structuredContent") is not None:
        return None
    if result.get("resultType") == "input_required":
        return _round(peer, asked.call, result)
    task_id = rpc.id_of(result.get("task", result), "taskId")
    return None if task_id is None or "result" in result else (peer.name, task_id)


def _announces_a_result(notification: Message) -> bool:
    """Such a notification is dropped; the client gets the result by asking, and then it is judged."""
    params = notification.get("params")
    is_about_tasks = str(notification["method"]).startswith("notifications/tasks")
    return is_about_tasks and isinstance(params, dict) and bool(params.keys() & {"result", "error"})
