"""Guarding a LlamaIndex agent or `AgentWorkflow`."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, TypeVar, Unpack
from weakref import WeakKeyDictionary

from llama_index.core.agent.workflow import AgentOutput, AgentWorkflow, BaseWorkflowAgent
from llama_index.core.agent.workflow.multi_agent_workflow import handoff
from llama_index.core.base.llms.types import ChatMessage, ThinkingBlock
from llama_index.core.callbacks.token_counting import get_tokens_from_response
from llama_index.core.llms import ChatResponse
from llama_index.core.tools import FunctionTool, ToolOutput

from execproof.producers.adapters.runs import Adapter, Errors, Options, Run, readable
from execproof.producers.guard import Guard
from execproof.producers.refusals import Denied
from execproof.producers.tools import Binder, binder
from execproof.schemas.errors import InputError

A = TypeVar("A", bound=BaseWorkflowAgent | AgentWorkflow)

_run: ContextVar[Run | None] = ContextVar("execproof.llamaindex.run", default=None)
_binders: WeakKeyDictionary[FunctionTool, Binder] = WeakKeyDictionary()
_ERRORS = Errors(pauses=Exception)  # LlamaIndex has made every other one into the tool's output


def protect(agent: A, guard: Guard | None = None, **options: Unpack[Options]) -> A:
    """Guard the agent in place, with the tools that it retrieves, and return it.

    An `AgentWorkflow` runs its agents' tools itself, so protect the workflow too.
    """
    if not isinstance(agent, BaseWorkflowAgent | AgentWorkflow):
        raise InputError(f"expected a LlamaIndex agent or AgentWorkflow, not {type(agent).__name__}")
    adapter = Adapter(guard, **options)
    _wrap(agent, "run", lambda run: _traced(adapter, run))
    _wrap(agent, "_call_tool", lambda call_tool: _gated(adapter, call_tool))
    for member in agent.agents.values() if isinstance(agent, AgentWorkflow) else [agent]:
        _wrap(member, "take_step", _recorded)
    return agent


def _wrap(owner: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
    method = getattr(owner, name)
    if getattr(method, "__module__", None) != __name__:
        object.__setattr__(owner, name, wrapper(method))  # past pydantic, which allows only fields


def _traced(adapter: Adapter, start: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        this = adapter.start(kwargs, _instruction(args, kwargs))
        token = _run.set(this)  # the workflow's tasks inherit it
        try:
            with this.closing_on_error():
                handler = start(*args, **kwargs)
        finally:
            _run.reset(token)
        ending = asyncio.ensure_future(_end(this, handler.stop_event_result()))
        ending.add_done_callback(lambda task: task.cancelled() or task.exception())
        handler.stop_event_result = lambda: ending  # awaiting the handler awaits this
        return handler

    return run


async def _end(run: Run, stopped: Awaitable[Any]) -> Any:
    with run.closing_on_error():
        event = await stopped
    output = event.result
    run.end(
        *((output.response.content, output.structured_response) if isinstance(output, AgentOutput) else ())
    )
    return event


def _recorded(take_step: Callable[..., Awaitable[AgentOutput]]) -> Callable[..., Awaitable[AgentOutput]]:
    async def recorded(*args: Any, **kwargs: Any) -> AgentOutput:
        run = _run.get()
        if run is None:
            raise InputError("this agent is protected, but the workflow that runs its tools is not")
        output = await take_step(*args, **kwargs)
        for block in output.response.blocks:
            if isinstance(block, ThinkingBlock):
                run.thought(block.content or "")
        if output.tool_calls:
            run.thought(output.response.content or "")
        run.usage(*get_tokens_from_response(ChatResponse(message=output.response, raw=output.raw)), None)
        return output

    return recorded


def _gated(adapter: Adapter, call_tool: Callable[..., Awaitable[ToolOutput]]) -> Callable[..., Any]:
    async def gated(ctx: Any, tool: Any, tool_input: dict[str, Any]) -> ToolOutput:
        if isinstance(tool, FunctionTool) and tool.real_fn is handoff:
            return await call_tool(ctx, tool, tool_input)
        name = tool.metadata.get_name()
        try:
            return await adapter.call(
                _run.get(),
                name,
                _params(tool, tool_input),
                None,
                lambda: call_tool(ctx, tool, tool_input),
                _outcome,
                tool.real_fn if isinstance(tool, FunctionTool) else None,
                _ERRORS,
            )
        except Denied as denied:
            return ToolOutput(name, str(denied), raw_input=tool_input, raw_output=str(denied), is_error=True)

    return gated


def _outcome(output: ToolOutput) -> tuple[Any, bool]:
    """The model reads the text, which a tool's callback or a query engine may have made from anything."""
    same = str(output.raw_output) == output.content or not output.content
    return readable(output.raw_output, lambda: output.content) if same else output.content, output.is_error


def _params(tool: Any, given: dict[str, Any]) -> Mapping[str, Any]:
    """LlamaIndex converts nothing, but it fills in what the model left out."""
    if not isinstance(tool, FunctionTool):
        return given
    params = tool._field_defaults | tool.partial_params | given
    with suppress(TypeError):  # an unknown argument, which the function will refuse
        bind = _binders.get(tool) or _binders.setdefault(tool, binder(tool.real_fn))
        params = bind((), params)
    return {name: value for name, value in params.items() if name != tool.ctx_param_name}


def _instruction(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    start = kwargs.get("start_event") or kwargs
    history = start.get("chat_history") or (args[1] if args[1:] and isinstance(args[1], list) else [])
    said = start.get("user_msg") or (args[0] if args else None)
    if not isinstance(said, str | ChatMessage):
        said = history[-1] if history and history[-1].role == "user" else ""
    return said if isinstance(said, str) else said.content or ""
