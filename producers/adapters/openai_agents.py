"""Guarding an agent of the OpenAI Agents SDK.

Its tool guardrails see arguments before validation, and failures only as text. So the Guard sits inside
the SDK's own invoker instead. If a release moves those parts, calls fail and no tool runs.
"""

import copy
import functools
import inspect
import json
import weakref
from collections.abc import Awaitable, Callable, Collection
from typing import Any, NamedTuple, TypeGuard, TypeVar, Unpack

from agents import Agent, AgentHooks, FunctionTool, Handoff, ModelResponse, RunContextWrapper, Tool
from agents.tool import _FailureHandlingFunctionToolInvoker
from agents.tool_context import ToolContext

from execproof.producers.adapters.runs import Adapter, Errors, Options, Run, readable
from execproof.producers.guard import Guard
from execproof.producers.nesting import enclosing
from execproof.producers.refusals import Denied
from execproof.producers.tools import Binder, binder
from execproof.schemas.errors import InputError

A = TypeVar("A", bound=Agent[Any])
Invoke = Callable[[ToolContext[Any], str], Awaitable[Any]]


class _Reader(NamedTuple):
    """How the SDK makes a function's arguments of the model's JSON."""

    validate: Callable[[str, str], Any]
    takes_context: bool
    bind: Binder


_runs: dict[tuple[int, str], Run] = {}
_readers: weakref.WeakKeyDictionary[Any, _Reader] = weakref.WeakKeyDictionary()
_ERRORS = Errors(told=Exception)


def protect(
    agent: A, guard: Guard | None = None, *, unguarded: Collection[str] = (), **options: Unpack[Options]
) -> A:
    """Guard the agent in place, with its clones and the agents that it uses, and return it.

    A tool that the Guard cannot stand before, such as a hosted one, must be named in `unguarded`.
    """
    return _Protection(Adapter(guard, **options), unguarded).apply(agent)


class _Protection:
    def __init__(self, adapter: Adapter, unguarded: Collection[str]) -> None:
        self._adapter, self._unguarded = adapter, {unguarded} if isinstance(unguarded, str) else unguarded

    def apply(self, agent: A) -> A:
        if hasattr(agent, "_execproof"):
            return agent
        for tool in agent.tools:
            self._can_guard(tool)
        kind = type(agent)

        # On a subclass, so that it covers clones, MCP servers' tools, and whatever is added later.
        async def get_all_tools(this: A, *args: Any, **kwargs: Any) -> list[Tool]:
            self._follow_handoffs(this)
            return [self._guarded(tool) for tool in await kind.get_all_tools(this, *args, **kwargs)]

        agent.__class__ = type(kind.__name__, (kind,), {"get_all_tools": get_all_tools, "_execproof": self})
        agent.hooks = _Recording(self, agent.hooks or AgentHooks())
        self._follow_handoffs(agent)
        return agent

    def _follow_handoffs(self, agent: Agent[Any]) -> None:
        for target in agent.handoffs:
            if not isinstance(target, Handoff):
                self.apply(target)
            elif not hasattr(target.on_invoke_handoff, "_execproof"):
                target.on_invoke_handoff = self._protecting(target.on_invoke_handoff)

    def _protecting(self, choose: Callable[..., Awaitable[A]]) -> Callable[..., Awaitable[A]]:
        @functools.wraps(choose)
        async def chosen(*args: Any, **kwargs: Any) -> A:
            return self.apply(await choose(*args, **kwargs))

        chosen.__dict__["_execproof"] = self
        return chosen

    def run_of(self, context: RunContextWrapper[Any]) -> Run:
        """All the contexts of one run, and of its sub-agents, share the object that counts its usage."""
        within = enclosing.get()
        key = id(context.usage), within.call.id if within else ""
        if key not in _runs:
            _runs[key] = self._adapter.start(context, _instruction(context.turn_input))
            weakref.finalize(context.usage, _runs.pop, key, None)
        return _runs[key]

    def _can_guard(self, tool: Tool) -> TypeGuard[FunctionTool]:
        if tool.name in self._unguarded:
            return False
        if not isinstance(tool, FunctionTool):
            raise InputError(
                f"execproof cannot guard {tool.name}, a {type(tool).__name__}; "
                f"to let it run unchecked and unrecorded, pass unguarded=[{tool.name!r}]"
            )
        return True

    def _guarded(self, tool: Tool) -> Tool:
        if not self._can_guard(tool):
            return tool
        if isinstance(tool._agent_instance, Agent):
            self.apply(tool._agent_instance)
        guarded = copy.copy(tool)
        invoker = guarded.on_invoke_tool
        if isinstance(invoker, _FailureHandlingFunctionToolInvoker):  # the copy has its own
            invoker._invoke_tool_impl = self._gated(tool, invoker._invoke_tool_impl)
        else:
            guarded.on_invoke_tool = self._gated(tool, invoker)
        return guarded

    def _gated(self, tool: FunctionTool, invoke: Invoke) -> Invoke:
        adapter = self._adapter

        async def gated(context: ToolContext[Any], arguments: str) -> Any:
            params = _params(tool, invoke, context, arguments)
            try:
                return await adapter.call(
                    self.run_of(context),
                    tool.qualified_name,
                    params,
                    context.tool_call_id,
                    lambda: invoke(context, arguments),
                    lambda result: (readable(result, lambda: str(result)), False),
                    getattr(tool, "__wrapped__", None),
                    _ERRORS,
                )
            except Denied as denied:
                return str(denied)

        # The SDK's marks on the function, but not its hook for copying, which would drop the Guard.
        gated.__dict__.update(getattr(invoke, "__dict__", {}))
        gated.__dict__.pop("__agents_bind_function_tool__", None)
        return gated


def _params(tool: FunctionTool, invoke: Invoke, context: ToolContext[Any], arguments: str) -> dict[str, Any]:
    prepare: Any = getattr(invoke, "__agents_prepare_arguments__", None)
    if prepare is None and not hasattr(tool, "__wrapped__"):  # an MCP, agent or hand-made tool takes the JSON
        try:
            given = json.loads(arguments or "{}")
        except ValueError:
            given = arguments
        return given if isinstance(given, dict) else {"input": given}
    validate, takes_context, bind = _readers.get(prepare) or _new_reader(tool, prepare)
    # Validated once: the SDK hands these very objects to the function.
    prepared = context._function_tool_arguments or validate(arguments, tool.name)
    context._function_tool_arguments = prepared
    args = (context, *prepared.args) if takes_context else tuple(prepared.args)
    params = bind(args, prepared.kwargs)
    return {name: value for name, value in params.items() if value is not context}


def _new_reader(tool: FunctionTool, prepare: Any) -> _Reader:
    validate = inspect.getclosurevars(prepare).nonlocals["_prepare_arguments"]
    takes_context = inspect.getclosurevars(validate).nonlocals["schema"].takes_context
    return _readers.setdefault(prepare, _Reader(validate, takes_context, binder(tool.__wrapped__)))


def _instruction(items: list[Any]) -> str:
    """What the user has said since the agent last spoke."""
    said: list[str] = []
    for item in reversed(items):
        if item.get("role") not in ("user", "system", "developer"):
            break
        if item["role"] == "user":
            content = item["content"]
            said[:0] = [content] if isinstance(content, str) else [p["text"] for p in content if "text" in p]
    return "\n".join(said)


class _Recording(AgentHooks[Any]):
    """Records what is said, and passes every hook on to the agent's own."""

    def __init__(self, protection: _Protection, own: Any) -> None:
        self._run_of, self._own = protection.run_of, own
        for name in ("on_handoff", "on_tool_start", "on_tool_end", "on_llm_start"):
            setattr(self, name, getattr(own, name))

    async def on_start(self, context: Any, agent: Any) -> None:
        self._run_of(context)
        await self._own.on_start(context, agent)

    async def on_llm_end(self, context: Any, agent: Any, response: ModelResponse) -> None:
        run = self._run_of(context)
        calls = any(item.type == "function_call" for item in response.output)
        with run.closing_on_error():
            for item in response.output:
                if item.type == "reasoning":
                    run.thought("\n".join(part.text for part in item.summary))
                elif item.type == "message" and calls:
                    run.thought("".join(getattr(part, "text", "") for part in item.content))
            model = agent.model if isinstance(agent.model, str) else getattr(agent.model, "model", None)
            run.usage(response.usage.input_tokens, response.usage.output_tokens, model)
        await self._own.on_llm_end(context, agent, response)

    async def on_end(self, context: Any, agent: Any, output: Any) -> None:
        self._run_of(context).end(output)
        await self._own.on_end(context, agent, output)
