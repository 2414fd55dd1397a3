"""Middleware for LangChain's `create_agent`, whose tool hooks also fit LangGraph's `ToolNode`."""

import os
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, NotRequired, Unpack
from weakref import WeakValueDictionary

from langchain.agents.middleware import AgentMiddleware, AgentState, ModelRequest, ModelResponse
from langchain.agents.middleware.types import PrivateStateAttr
from langchain_core.messages import AIMessage
from langchain_core.tools import BaseTool
from langgraph.config import get_config
from langgraph.errors import GraphBubbleUp
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.runtime import Runtime

from execproof.producers.adapters.langchain_callbacks import handled_run, instruction_in, record_reply
from execproof.producers.adapters.langchain_tools import (
    ERRORS,
    Gate,
    VerifiedTool,
    WaitingGate,
    chosen_gate,
    function_of,
    outcome_of,
    refusal,
)
from execproof.producers.adapters.langgraph_approvals import InterruptingGate
from execproof.producers.adapters.runs import Adapter, Options, Run, running
from execproof.producers.guard import Guard
from execproof.producers.refusals import Denied
from execproof.schemas.errors import InputError

STATE_VERSION = 1


class GuardedState(AgentState[Any]):
    execproof: NotRequired[Annotated[dict[str, Any], PrivateStateAttr]]  # how a resumed run finds its trace


class GuardMiddleware(AgentMiddleware[GuardedState, Any, Any]):
    """Guards every tool of the agent, and records each run as one trace. List it last."""

    state_schema = GuardedState

    def __init__(self, guard: Guard | None = None, **options: Unpack[Options]) -> None:
        self._adapter = Adapter(guard, **options)
        self._runs: WeakValueDictionary[str, Run] = WeakValueDictionary()
        self._verified: dict[str, VerifiedTool] = {}

    def before_agent(self, state: GuardedState, runtime: Runtime[Any]) -> dict[str, Any]:
        run = handled_run() or self._start(runtime, instruction_in(state["messages"]))
        name = os.urandom(8).hex()
        self._runs[name] = run
        saved = {"run": name, "handoff": run.trace.handoff(), "delegated": run.delegated}
        return {"execproof": {"version": STATE_VERSION} | saved}

    async def abefore_agent(self, state: GuardedState, runtime: Runtime[Any]) -> dict[str, Any]:
        return self.before_agent(state, runtime)

    def after_agent(self, state: GuardedState, runtime: Runtime[Any]) -> None:
        if not handled_run() and (run := self._run_of(state)):
            run.close()

    async def aafter_agent(self, state: GuardedState, runtime: Runtime[Any]) -> None:
        self.after_agent(state, runtime)

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        with self._step(request.state) as run:
            return _record(run, handler(request))

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> ModelResponse[Any]:
        with self._step(request.state) as run:
            return _record(run, await handler(request))

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]) -> Any:
        with self._gate(request) as gate:
            if request.tool:
                return handler(request.override(tool=self._verify(request.tool)))
            # The model made the name up, or other middleware will supply the tool.
            asked = request.tool_call
            try:
                call = gate.begin(asked["name"], asked["args"], asked["id"])
                with running(call, None, ERRORS):
                    value, failed = outcome_of(output := handler(request))
                call.finish(value, failed=failed)
            except Denied as denied:
                return refusal(denied, asked["name"], asked["id"])
            return output

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Any]]
    ) -> Any:
        with self._gate(request) as gate:
            if request.tool:
                return await handler(request.override(tool=self._verify(request.tool)))
            asked = request.tool_call
            try:
                call = await gate.abegin(asked["name"], asked["args"], asked["id"])
                with running(call, None, ERRORS):
                    value, failed = outcome_of(output := await handler(request))
                call.finish(value, failed=failed)
            except Denied as denied:
                return refusal(denied, asked["name"], asked["id"])
            return output

    def _start(self, runtime: Any, instruction: str = "") -> Run:
        known = get_config().get("configurable", {})
        return self._adapter.start(runtime, instruction, known.get("user_id"), known.get("thread_id"))

    def _run_of(self, state: Any) -> Run | None:
        saved = state.get("execproof") if isinstance(state, Mapping) else None
        if not saved:
            return None
        if saved["version"] != STATE_VERSION:
            raise InputError(
                f"the checkpoint has execproof's format {saved['version']}, which is unknown here"
            )
        run = self._runs.get(saved["run"])
        if run is None:
            guard, handoff = self._adapter.guard, saved["handoff"]
            trace = guard.current_trace()
            if trace and trace.id == handoff["trace_id"]:
                return Run(trace, owned=False, delegated=saved["delegated"])
            run = Run(guard.trace(**handoff), owned=True, delegated=saved["delegated"])
            run.paused = True
            run = self._runs.setdefault(saved["run"], run)
        return run

    @contextmanager
    def _step(self, state: Any, runtime: Any = None) -> Iterator[Run | None]:
        """With `runtime`, there is always a run: in a bare `ToolNode`, the call may be all of it."""
        run = self._run_of(state) or handled_run()
        alone = run is None and runtime is not None
        run = self._start(runtime) if alone else run
        if run and runtime is None:  # the model is asked, so every call of the last turn has ended
            run.paused = False
        try:
            yield run
        except BaseException as error:
            if run:
                run.paused = True
                run.close(failed=not isinstance(error, GraphBubbleUp))
            raise
        if run and (alone or run.paused):
            run.close()

    @contextmanager
    def _gate(self, request: ToolCallRequest) -> Iterator[Gate]:
        name, guard, tool = request.tool_call["name"], self._adapter.guard, request.tool
        if isinstance(tool, VerifiedTool):  # it keeps its own policies
            guard, options = tool._guard, tool._options
        else:
            options = self._adapter.options(name, function_of(tool))
        with self._step(request.state, request.runtime) as run:
            task = _resumable_task(request)
            gate = InterruptingGate(guard, options, run, task) if task else WaitingGate(guard, options, run)
            token = chosen_gate.set(gate if tool else None)
            try:
                yield gate
            finally:
                chosen_gate.reset(token)

    def _verify(self, tool: BaseTool) -> VerifiedTool:
        if isinstance(tool, VerifiedTool):
            return tool
        verified = self._verified.get(tool.name)
        if verified is None or verified.base_tool is not tool:
            verified = self._verified[tool.name] = VerifiedTool(tool, guard=self._adapter.guard)
        return verified


def _resumable_task(request: ToolCallRequest) -> str | None:
    """The task's name, if it can be interrupted and a resume would repeat no other call with it."""
    known, state = request.runtime.config.get("configurable", {}), request.state
    if not known.get("__pregel_checkpointer"):
        return None
    # `create_agent` gives each call a task of its own. A bare `ToolNode` has one for all of a turn's calls.
    if not (isinstance(state, Mapping) and "execproof" in state):
        messages = state.get("messages") if isinstance(state, Mapping) else getattr(state, "messages", state)
        last = messages[-1] if isinstance(messages, list) and messages else None
        if len(getattr(last, "tool_calls", ())) != 1:
            return None
    return f"{known.get('thread_id')} {known['checkpoint_ns']}"


def _record(run: Run | None, response: ModelResponse[Any]) -> ModelResponse[Any]:
    if run and not handled_run():
        for reply in response.result:
            if isinstance(reply, AIMessage):
                record_reply(run, reply)
                if not reply.tool_calls and response.structured_response is None:
                    run.answer(reply.text)
        run.answer(response.structured_response)
    return response
