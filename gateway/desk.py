"""Every door's way to the Guard: who a client is, and the traces and calls that are open for it."""

import asyncio
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, Final, NamedTuple, TypeVar

from cachetools import TTLCache

from execproof.gateway import strictjson
from execproof.gateway.holdings import Holdings
from execproof.gateway.limits import FAULT, MAX_REMEMBERED, MAX_REQUEST_BYTES, SMALL_BYTES, Options, Refusal
from execproof.policies.approvals import Approval, ApprovalRefused
from execproof.producers.call import Call, ToolOptions
from execproof.producers.guard import Guard
from execproof.producers.refusals import Denied
from execproof.producers.trace import Trace, new_trace_id
from execproof.schemas.errors import Unavailable
from execproof.schemas.events import INSTRUCTION, NOTICE
from execproof.schemas.tokens import AGENT, Tokens, digest_of, new_secret

R = TypeVar("R")
_Finder = Callable[[], Trace | None]

UNDECIDED: Final = "execproof.undecided_call"
SEAL_SECONDS: Final = 60  # a standing trace is ended and joined again, since a busy one is never sealed

_WITHOUT_WAITING = ToolOptions(wait=False)


class Client(NamedTuple):
    agent: str
    trusted: bool = False
    token: str = ""  # the digest of the agent's token
    trace_id: str = ""  # the only trace that it may use, if it holds a trace's token

    def owns(self, trace_id: str) -> bool:
        return self.trace_id in ("", trace_id)

    def session(self, given: str | None) -> str | None:
        """Counters and history are shared by session, so a client's own word must not reach another's."""
        return given if self.trusted or given is None else f"{self.agent}/{given}"


@dataclass(slots=True)
class _OpenTrace:
    trace: Trace
    size: int
    ticket: str = ""  # the digest of the trace's token
    since: float = field(default_factory=time.monotonic)


@dataclass(slots=True)
class _OpenCall:
    call: Call
    lock: threading.Lock = field(default_factory=threading.Lock)


class _Ending(NamedTuple):
    trace_id: str
    report: bytes  # a hash of what was reported
    message: str = ""  # why the result is withheld, if it is
    policy_ids: tuple[str, ...] = ()


class Desk:
    """Its methods may block on the disk or the state store, so doors call them through `run`."""

    def __init__(self, guard: Guard, options: Options) -> None:
        self.guard, self.options = guard, options
        self.traces: Holdings[_OpenTrace] = Holdings("traces", options.trace_seconds)
        self.calls: Holdings[_OpenCall] = Holdings("calls", options.call_seconds)
        self._tokens = Tokens(guard.settings.home)
        self._threads = ThreadPoolExecutor(thread_name_prefix="desk")
        self._working: set[Future[Any]] = set()
        self._tickets: dict[str, Client] = {}
        self._endings: defaultdict[str, TTLCache[str, _Ending]] = defaultdict(
            lambda: TTLCache(MAX_REMEMBERED, options.call_seconds)
        )

    async def run(self, client: Client, size: int, work: Callable[..., R], *arguments: Any) -> R:
        """Call `work(client, *arguments)` for a message of `size` bytes, holding up no other client.

        Going to a thread and back costs more than a decision. So work stays on the event loop if it reads
        nothing large, waits on no network, and no thread is at work that could hold a lock against it.
        """
        large = size > SMALL_BYTES or self.calls.large[client.agent] or self.traces.large[client.agent]
        engine = self.guard.engine()
        if not (large or self._working or self.guard.state.remote or (engine and engine.remote)):
            return Context().run(work, client, *arguments)  # where no active span can name the trace
        self._working.add(future := self._threads.submit(work, client, *arguments))
        future.add_done_callback(self._working.discard)
        return await asyncio.wrap_future(future)

    def identify(self, secret: str) -> Client | None:
        """A trace's token is good while the trace is open and the token that opened it is."""
        digest = digest_of(secret)
        holder = self._tickets.get(digest)
        token = self._tokens.by_digest(holder.token if holder else digest)
        if token is None or AGENT not in token.roles:
            return None
        return holder or Client(token.name, token.name in self.options.trusted, digest)

    def open_trace(
        self,
        client: Client,
        size: int,
        user: Mapping[str, Any] | str | None = None,
        session: str | None = None,
        context: Mapping[str, Any] | None = None,
        trace_id: str | None = None,
    ) -> tuple[str, str]:
        """Returns the trace's id and token."""
        if client.trace_id:
            raise Refusal(403, "a trace's token cannot open another trace")
        if not client.trusted and (user is not None or context or trace_id is not None):
            raise Refusal(
                403,
                f"{client.agent} may not state a trace's user, context or id, since policies rely on them. "
                "The gateway's --trust option names the agents that may",
            )
        trace = self.guard.trace(
            user, client.session(session), context, trace_id=new_trace_id(trace_id), agent=client.agent
        )
        secret = new_secret()
        with self.traces.lock:
            if self.traces.get(client.agent, trace.id):
                raise Refusal(409, f"trace {trace.id} is already open")
            self.traces.insist_on_room(client.agent, size)
            opened = _OpenTrace(trace.open(), size, digest_of(secret))
            self.traces.put(client.agent, trace.id, opened, size)
            self._tickets[opened.ticket] = Client(client.agent, False, client.token, trace.id)
        return trace.id, secret

    def trace(self, client: Client, trace_id: str | None) -> Trace | None:
        """The open trace that a request names, else that of its token, if any."""
        trace_id = trace_id or client.trace_id
        return self._open_trace(client, trace_id).trace if trace_id else None

    def standing_id(self, client: Client, door: str, session: str = "") -> str:
        """Of the trace for calls that name none: their MCP session's, else the agent's for this day."""
        return self.guard.state.key(
            "standing trace", client.agent, door, session or time.strftime("%F", time.gmtime())
        )

    def trace_at(self, client: Client, trace_id: str | None, door: str, session: str = "") -> Trace:
        """For a door that binds its agent, which must not escape a trace's limits by naming no trace."""
        if named := self.trace(client, trace_id):
            return named
        trace_id = self.standing_id(client, door, session)
        with self.traces.lock:
            opened = self.traces.get(client.agent, trace_id)
            if opened and opened.since < time.monotonic() - SEAL_SECONDS:
                self.end_trace(client, trace_id)
                opened = None
            if opened is None:
                self.traces.insist_on_room(client.agent, 0)
                opened = _OpenTrace(self.guard.trace(trace_id=trace_id, agent=client.agent).open(), 0)
                self.traces.put(client.agent, trace_id, opened, 0)
        return opened.trace

    def end_trace(self, client: Client, trace_id: str) -> None:
        if client.trace_id:
            raise Refusal(403, "a trace is ended with the token that opened it")
        if opened := self.traces.pop(client.agent, trace_id):
            self._close(opened)

    def note(self, client: Client, trace_id: str, kind: str, value: Any, size: int) -> None:
        """Raises `Denied` if a policy withholds the text."""
        opened = self._open_trace(client, trace_id)
        if kind == INSTRUCTION:  # policies read the last one, so the trace holds on to it
            if client.trace_id:
                raise Refusal(403, "the user's words are reported with the token that opened the trace")
            self.traces.insist_on_room(client.agent, size)
        opened.trace.note(kind, value)
        with self.traces.lock:
            if kind == INSTRUCTION and self.traces.get(client.agent, trace_id):
                self.traces.put(client.agent, trace_id, opened, opened.size + size)

    def approval(self, client: Client, approval_id: str) -> Approval:
        with suppress(ApprovalRefused):
            approval = self.guard.approvals.get(approval_id)
            if approval.agent == client.agent and client.owns(approval.trace_id):
                return approval
        raise Refusal(404, f"this client has no approval {approval_id[:40]!r}")

    def decide(
        self,
        client: Client,
        trace: Trace | None,
        tool: str,
        params: Mapping[str, Any],
        call_id: str | None = None,
        approval_id: str | None = None,
    ) -> Call:
        """Raises `Denied`, or `ApprovalPending` rather than wait. The caller ends the call."""
        asked_in = self.approval(client, approval_id).trace_id if approval_id else None
        trace = trace or self.guard.trace(agent=client.agent, trace_id=asked_in)
        return self.guard.begin(
            tool, params, trace=trace, options=_WITHOUT_WAITING, call_id=call_id, approval_id=approval_id
        )

    async def note_undecided(self, client: Client, trace: _Finder, why: str, asked: Any) -> None:
        """Record a call that was refused before any policy saw it. `asked` is as much as could be read."""
        await self.run(client, MAX_REQUEST_BYTES, self._note_undecided, trace, why, asked)

    def _note_undecided(self, client: Client, trace: _Finder, why: str, asked: Any) -> None:
        found = None
        with suppress(Refusal, Unavailable):
            found = self.trace(client, None) or trace()
        finding = {
            "policy_id": UNDECIDED,
            "reason": "A gateway refused a call before policies could judge it.",
        }
        with suppress(Unavailable):  # the call is refused all the same
            found = found or self.guard.trace(agent=client.agent)
            found.note(NOTICE, {"refused": why, "request": asked}, {"finding": finding})

    def begin(self, client: Client, size: int, *call: Any) -> Call:
        """`decide`, keeping the call open for `end_call`."""
        self.calls.insist_on_room(client.agent, size)
        begun = self.decide(client, *call)
        self.calls.put(client.agent, begun.id, _OpenCall(begun), size)
        return begun

    def end_call(self, client: Client, call_id: str, outcome: Any, failed: bool) -> None:
        """Judge a result, or an error, which the model reads too. A repeat gets the first one's answer."""
        report = sha256(strictjson.encode([outcome, failed])).digest()
        opened = self.calls.get(client.agent, call_id)
        if opened and client.owns(opened.call.trace.id):
            with opened.lock:
                if self.calls.get(client.agent, call_id):
                    self._end(client, opened.call, report, outcome, failed)
        with self.calls.lock:
            ending = self._endings[client.agent].get(call_id)
        if ending is None or not client.owns(ending.trace_id):
            raise Refusal(404, f"this client has no open call {call_id[:40]!r}; it may have timed out")
        if ending.report != report:
            raise Refusal(409, f"call {call_id} already has another result")
        if ending.message:
            raise Denied(ending.message, ending.policy_ids, ending.trace_id, ran=True)

    def abandon(self, client: Client, call_id: str, why: str) -> None:
        if opened := self.calls.pop(client.agent, call_id):
            self._abandon(opened, why)

    def sweep(self) -> None:
        self._give_up(time.monotonic(), f"none came within {self.options.call_seconds:g} seconds")

    def close(self) -> None:
        self._threads.shutdown()
        self._give_up(math.inf, "the gateway stopped first")

    def _end(self, client: Client, call: Call, report: bytes, outcome: Any, failed: bool) -> None:
        ending = _Ending(call.trace.id, report, FAULT)
        try:
            call.finish(outcome, failed=failed)
            ending = ending._replace(message="")
        except Denied as denied:
            ending = ending._replace(message=str(denied), policy_ids=tuple(denied.policy_ids))
        finally:
            with self.calls.lock:
                self._endings[client.agent][call.id] = ending
                self.calls.pop(client.agent, call.id)
            call.release()

    def _open_trace(self, client: Client, trace_id: str) -> _OpenTrace:
        opened = self.traces.get(client.agent, trace_id) if client.owns(trace_id) else None
        if opened is None:
            raise Refusal(404, f"this client has no open trace {trace_id[:40]!r}; it may have timed out")
        return opened

    def _give_up(self, now: float, why: str) -> None:
        for call in self.calls.pop_expired(now):
            self._abandon(call, why)
        for trace in self.traces.pop_expired(now):
            self._close(trace)

    def _close(self, opened: _OpenTrace) -> None:
        self._tickets.pop(opened.ticket, None)
        opened.trace.close()

    def _abandon(self, opened: _OpenCall, why: str) -> None:
        """Not a failure: the tool may have run, so what it added to counters stays."""
        call = opened.call
        with opened.lock:
            with suppress(Unavailable):
                call.trace.note(NOTICE, f"The call to {call.tool} has no result: {why}.", {"id": call.id})
            call.release()
