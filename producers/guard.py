"""The Guard: an agent's one way to its tools."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, overload

from execproof.policies.forking import unforked
from execproof.producers.call import Call, Level, ToolOptions, checked_name
from execproof.producers.nesting import enclosing
from execproof.producers.recorder import recorder_for
from execproof.producers.tools import guarded
from execproof.producers.trace import Trace, active, new_trace_id
from execproof.schemas.errors import InputError, Unavailable
from execproof.schemas.events import NOTICE
from execproof.schemas.settings import Settings, load_settings

if TYPE_CHECKING:
    from execproof.policies.approvals import Approvals
    from execproof.policies.engine import Decision, Engine
    from execproof.policies.sets import PolicySet
    from execproof.policies.state.base import State
    from execproof.producers.waiting import Wait

F = TypeVar("F", bound=Callable[..., Any])

_DEFAULT = ToolOptions()
_resumed: ContextVar[str | None] = ContextVar("execproof.approval", default=None)


class Guard:
    """Decides each call by policy, and records it before it runs. Threads, tasks and forks may share one.

    `policies` is a policy file, a folder of them (with `policy_set` naming one), or None to record only.
    """

    engine: Callable[[], "Engine | None"]

    def __init__(
        self,
        policies: "str | os.PathLike[str] | PolicySet | None",
        agent: str = "agent",
        *,
        policy_set: str | None = None,
        home: str | os.PathLike[str] | None = None,
        approval_seconds: float | None = None,
        settings: Settings | None = None,
    ) -> None:
        self.agent = checked_name(agent, "an agent")
        self.settings = settings or load_settings(home=home and Path(home))
        self.approval_seconds = (
            self.settings.approval_seconds if approval_seconds is None else approval_seconds
        )
        with unforked.lock:
            self.engine = self._engines(policies, policy_set)
            self.recorder = recorder_for(self.settings)

    @classmethod
    def from_settings(cls, agent: str = "agent", policy_set: str | None = None) -> "Guard":
        """A Guard on the policies that `EXECPROOF_POLICIES` or `execproof.toml` names."""
        settings = load_settings()
        if settings.policies is None:
            raise InputError("no policies are set: set EXECPROOF_POLICIES, or `policies` in execproof.toml")
        return cls(settings.policies, agent, policy_set=policy_set, settings=settings)

    @overload
    def tool(self, function: F, /, *, name: str | None = None, **options: Any) -> F: ...

    @overload
    def tool(
        self,
        /,
        *,
        name: str | None = None,
        record: Level = "full",
        failed: Callable[[Any], object] | None = None,
        cost: Any = None,
        wait: bool = True,
    ) -> Callable[[F], F]: ...

    def tool(self, function: Any = None, /, *, name: str | None = None, **options: Any) -> Any:
        """Guard a function, coroutine, generator or method. A refused call raises `Denied`."""
        chosen = ToolOptions(**options)
        if function is None:
            return lambda function: guarded(self, function, name, chosen)
        return guarded(self, function, name, chosen)

    def trace(
        self,
        user: Mapping[str, Any] | str | None = None,
        session: str | None = None,
        context: Mapping[str, Any] | None = None,
        *,
        trace_id: str | None = None,
        agent: str | None = None,
        instruction: str | None = None,
    ) -> Trace:
        """Use it in a `with` block. `trace_id` and `instruction` come from another trace's `handoff()`."""
        name = self.agent if agent is None else checked_name(agent, "an agent")
        return Trace(self, new_trace_id(trace_id), name, user, session, context, instruction)

    def current_trace(self) -> Trace | None:
        trace = active.get()
        return trace if trace is None or trace.guard is self else trace.for_guard(self)

    def begin(
        self,
        tool: str,
        params: Mapping[str, Any],
        *,
        trace: Trace | None = None,
        options: ToolOptions = _DEFAULT,
        call_id: str | None = None,
        approval_id: str | None = None,
    ) -> Call:
        """Decide and record a call that you run yourself. Raises `Denied` if it must not run."""
        return self.admit(checked_name(tool, "a tool"), params, options, trace, call_id, approval_id)

    def admit(
        self,
        tool: str,
        params: Mapping[str, Any],
        options: ToolOptions,
        trace: Trace | None = None,
        call_id: str | None = None,
        approval_id: str | None = None,
    ) -> Call:
        """`begin`, for a tool whose name was checked before."""
        call, wait = self._decide(tool, params, options, trace, call_id, approval_id)
        if wait:
            with wait:
                wait.settle(self.approvals.wait(wait.approval))
        return call

    async def abegin(
        self,
        tool: str,
        params: Mapping[str, Any],
        *,
        trace: Trace | None = None,
        options: ToolOptions = _DEFAULT,
        call_id: str | None = None,
        approval_id: str | None = None,
    ) -> Call:
        """`begin`, waiting for an approval without blocking the event loop."""
        call, wait = self._decide(checked_name(tool, "a tool"), params, options, trace, call_id, approval_id)
        if wait:
            with wait:
                wait.settle(await self.approvals.wait_async(wait.approval))
        return call

    @contextmanager
    def resume(self, approval_id: str) -> Iterator[None]:
        """In this block, a call that needs approval takes up that request instead of making a new one."""
        token = _resumed.set(approval_id)
        try:
            yield
        finally:
            _resumed.reset(token)

    def flush(self, timeout: float = 30) -> bool:
        """Make all events visible to readers now. False if some are not yet signed, or not yet in Kafka."""
        return self.recorder.flush(timeout)

    @cached_property
    def state(self) -> "State":
        from execproof.policies.state import open_state

        return open_state(self.settings)

    @cached_property
    def approvals(self) -> "Approvals":
        from execproof.policies.approvals import Approvals

        return Approvals(self.state)

    def announce(self, engine: "Engine") -> None:
        if engine.policies.digest not in self.recorder.announced:
            self.recorder.announce(engine.policies.digest, engine.policies.text)

    def _decide(
        self,
        tool: str,
        params: Mapping[str, Any],
        options: ToolOptions,
        trace: Trace | None,
        call_id: str | None,
        approval_id: str | None,
    ) -> tuple[Call, "Wait | None"]:
        with unforked.lock:
            if (outer := enclosing.get()) and (repeat := outer.repeat(self, tool, params)):
                return repeat, None
            call = Call(trace or self.current_trace() or self.trace(), tool, params, options, call_id)
            try:
                if decision := call.decide(call.snapshot()):
                    return call, self._queue(call, decision, approval_id or _resumed.get())
                call.admit()
            except BaseException:
                call.release()
                raise
        return call, None

    def _queue(self, call: Call, decision: "Decision", approval_id: str | None) -> "Wait":
        from execproof.producers.waiting import Wait

        wait = Wait(call, decision, self.approvals, approval_id)
        if not call.options.wait:
            wait.refuse_to_wait()
        return wait

    def _make_engine(self, policies: "PolicySet") -> "Engine":
        from execproof.policies.engine import Engine

        return Engine.live(policies, self.state, self.settings)

    def _engines(
        self, policies: "str | os.PathLike[str] | PolicySet | None", name: str | None
    ) -> Callable[[], "Engine | None"]:
        if policies is None:
            return lambda: None
        if not isinstance(policies, str | os.PathLike):
            engine = self._make_engine(policies)
            return lambda: engine
        from execproof.policies.reloading import RELOAD_FAILED, Reloader
        from execproof.policies.sets import load_policies

        def alert(reason: str) -> None:
            finding = {"policy_id": RELOAD_FAILED, "reason": reason}
            with suppress(Unavailable):  # it is in the log too
                Trace(self, os.urandom(16).hex(), self.agent).note(NOTICE, reason, {"finding": finding})

        return Reloader(policies, lambda path: self._make_engine(load_policies(path, name)), alert).current
