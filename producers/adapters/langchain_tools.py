"""A LangChain tool behind a Guard.

The tool's own parser runs once. Policies judge what it produced, and the tool receives those same objects.
"""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

from langchain_core.messages import BaseMessage, ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, Tool
from langgraph.errors import GraphBubbleUp
from langgraph.types import Command
from pydantic import PrivateAttr

from execproof.producers.adapters.langchain_callbacks import handled_run
from execproof.producers.adapters.runs import Errors, Run, readable, running
from execproof.producers.call import Call, ToolOptions
from execproof.producers.guard import Guard
from execproof.producers.nesting import options_of
from execproof.producers.refusals import Denied
from execproof.producers.tools import guarded
from execproof.schemas.errors import InputError

# `ToolNode` and middleware can turn any error but an interrupt into a message.
ERRORS = Errors(told=Exception, pauses=GraphBubbleUp)

_SHARED_FIELDS = (
    "name",
    "description",
    "args_schema",
    "return_direct",
    "response_format",
    "extras",
    "metadata",
)
_ONE_TEXT = {"type": "object", "properties": {"tool_input": {"type": "string"}}, "required": ["tool_input"]}
_NOTHING: Any = object()


class Gate(Protocol):
    def begin(self, tool: str, params: Mapping[str, Any], call_id: str | None) -> Call: ...

    async def abegin(self, tool: str, params: Mapping[str, Any], call_id: str | None) -> Call: ...


@dataclass
class WaitingGate:
    """Waits in place for an approval."""

    guard: Guard
    options: ToolOptions
    run: Run | None

    def _where(self) -> dict[str, Any]:
        return {"trace": self.run and self.run.trace_for(self.guard), "options": self.options}

    def begin(self, tool: str, params: Mapping[str, Any], call_id: str | None) -> Call:
        return self.guard.begin(tool, params, call_id=call_id, **self._where())

    async def abegin(self, tool: str, params: Mapping[str, Any], call_id: str | None) -> Call:
        return await self.guard.abegin(tool, params, call_id=call_id, **self._where())


@dataclass
class _Attempt:
    arguments: Any = None
    invalid: Exception | None = None
    returned: Any = _NOTHING


_attempt: ContextVar[_Attempt] = ContextVar("execproof.langchain.attempt")
chosen_gate: ContextVar[Gate | None] = ContextVar("execproof.langchain.gate", default=None)


class VerifiedTool(BaseTool):
    """`base_tool`, guarded. Without `guard`, the policies are those of the settings.

    A model's refused call returns an error message for it; a direct call raises `Denied`.
    """

    base_tool: BaseTool
    _guard: Guard = PrivateAttr()
    _options: ToolOptions = PrivateAttr()
    _stand_in: BaseTool = PrivateAttr()

    def __init__(
        self,
        base_tool: BaseTool,
        policy_set_id: str | None = None,
        guard: Guard | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(base_tool, BaseTool):
            raise InputError(
                f"base_tool is a LangChain tool, not {type(base_tool).__name__}; use @tool on it"
            )
        if name := options.pop("name", None):
            base_tool = base_tool.model_copy(update={"name": name})
        fields = {name: getattr(base_tool, name) for name in _SHARED_FIELDS}
        if fields["args_schema"] is None:
            fields["args_schema"] = _ONE_TEXT if isinstance(base_tool, Tool) else base_tool.get_input_schema()
        super().__init__(base_tool=base_tool, **fields)
        engine = guard and guard.engine()
        if guard and policy_set_id and not (engine and engine.policies.name == policy_set_id):
            raise InputError(
                f"the Guard given for {self.name} does not hold the policy set {policy_set_id!r}"
            )
        self._guard = guard or Guard.from_settings(policy_set=policy_set_id)
        self._options = replace(options_of(function_of(base_tool)) or ToolOptions(), **options)
        self._stand_in = _stand_in_for(base_tool)

    @functools.cached_property
    def func(self) -> Any:
        """LangGraph reads its annotations, to know what to inject. Other frameworks' converters call it."""
        function = function_of(self.base_tool)
        return function and guarded(self._guard, function, self.name, self._options)

    def __deepcopy__(self, memo: Any = None) -> Self:
        return copy.copy(self)  # a Guard holds open files, and copies must share its counters

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return self._call("invoke", *_unpack(input, config), (input, config), kwargs)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return await self._acall("ainvoke", *_unpack(input, config), (input, config), kwargs)

    def run(self, tool_input: Any, *args: Any, **kwargs: Any) -> Any:
        about = tool_input, kwargs.get("tool_call_id"), kwargs.get("callbacks")
        return self._call("run", *about, (tool_input, *args), kwargs)

    async def arun(self, tool_input: Any, *args: Any, **kwargs: Any) -> Any:
        about = tool_input, kwargs.get("tool_call_id"), kwargs.get("callbacks")
        return await self._acall("arun", *about, (tool_input, *args), kwargs)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("call a VerifiedTool through invoke or run")

    def _call(self, method: str, given: Any, call_id: Any, callbacks: Any, args: Any, kwargs: Any) -> Any:
        with self._parsed(given, call_id, callbacks) as (attempt, gate):
            if attempt.invalid:  # the base class reports it in the tool's own way, and runs nothing
                return getattr(BaseTool, method)(self._stand_in, *args, **kwargs)
            try:
                call = gate.begin(self.name, self._params(attempt), call_id)
                with running(call, function_of(self.base_tool), ERRORS):
                    output = getattr(self._stand_in, method)(*args, **kwargs)
                return self._finish(call, attempt, output)
            except Denied as denied:
                return refusal(denied, self.name, call_id, hand_over=method == "run")

    async def _acall(
        self, method: str, given: Any, call_id: Any, callbacks: Any, args: Any, kwargs: Any
    ) -> Any:
        with self._parsed(given, call_id, callbacks) as (attempt, gate):
            if attempt.invalid:
                return await getattr(BaseTool, method)(self._stand_in, *args, **kwargs)
            try:
                call = await gate.abegin(self.name, self._params(attempt), call_id)
                with running(call, function_of(self.base_tool), ERRORS):
                    output = await getattr(self._stand_in, method)(*args, **kwargs)
                return self._finish(call, attempt, output)
            except Denied as denied:
                return refusal(denied, self.name, call_id, hand_over=method == "arun")

    @contextmanager
    def _parsed(self, given: Any, call_id: str | None, callbacks: Any) -> Iterator[tuple[_Attempt, Gate]]:
        attempt = _Attempt()
        try:
            attempt.arguments = self.base_tool._to_args_and_kwargs(copy.copy(given), call_id)
        except Exception as error:
            attempt.invalid = error
        gate = chosen_gate.get() or WaitingGate(self._guard, self._options, handled_run(callbacks))
        tokens = _attempt.set(attempt), chosen_gate.set(None)  # a tool within this one has its own gate
        try:
            yield attempt, gate
        finally:
            _attempt.reset(tokens[0])
            chosen_gate.reset(tokens[1])

    @functools.cached_property
    def _hidden(self) -> Callable[[str], bool]:
        """Arguments that LangChain injects, such as the graph's state. A model cannot set them."""
        base = self.base_tool
        return functools.lru_cache(256)(lambda name: not base._filter_injected_args({name: None}))

    def _params(self, attempt: _Attempt) -> dict[str, Any]:
        args, kwargs = attempt.arguments
        params = dict(zip(self.args, args, strict=False)) if args else {}
        return params | {name: value for name, value in kwargs.items() if not self._hidden(name)}

    def _finish(self, call: Call, attempt: _Attempt, output: Any) -> Any:
        shown, failed = outcome_of(output)
        if attempt.returned is _NOTHING or failed or isinstance(attempt.returned, ToolMessage | Command):
            call.finish(shown, failed=failed or (attempt.returned is _NOTHING and self._catches_errors))
        else:
            returned = attempt.returned[0] if self.response_format != "content" else attempt.returned
            call.finish(readable(returned, lambda: shown))
        return output

    @property
    def _catches_errors(self) -> bool:
        return bool(self.base_tool.handle_tool_error or self.base_tool.handle_validation_error)


def function_of(tool: BaseTool | None) -> Any:
    return getattr(tool, "func", None) or getattr(tool, "coroutine", None)


def outcome_of(output: Any) -> tuple[Any, bool]:
    return _plain(output), isinstance(output, ToolMessage) and output.status == "error"


def _plain(output: Any) -> Any:
    """Messages as their content, and commands as what they change."""
    if isinstance(output, Command):
        update = output.update
        if isinstance(update, dict):
            update = {name: _plain(value) for name, value in update.items()}
        return {"update": _plain(update), "goto": output.goto}
    if isinstance(output, list):
        return [_plain(item) for item in output]
    return output.content if isinstance(output, BaseMessage) else output


def refusal(denied: Denied, tool: str, call_id: str | None, hand_over: bool = False) -> Any:
    """With `hand_over` the caller is an agent executor, which takes text."""
    if call_id is not None:
        return ToolMessage(str(denied), name=tool, tool_call_id=call_id, status="error")
    if hand_over:
        return str(denied)
    raise denied


def _unpack(given: Any, config: RunnableConfig | None) -> tuple[Any, str | None, Any]:
    callbacks = (config or {}).get("callbacks")
    if isinstance(given, dict) and given.get("type") == "tool_call":
        return given["args"], given["id"], callbacks
    return given, None, callbacks


def _stand_in_for(tool: BaseTool) -> BaseTool:
    """A copy that keeps the tool's callbacks and error handling, but parses nothing and runs the original."""

    def arguments(*_: Any) -> Any:
        attempt = _attempt.get()
        if attempt.invalid:
            raise attempt.invalid
        return attempt.arguments[0], dict(attempt.arguments[1])

    @functools.wraps(tool._run)
    def run(*args: Any, **kwargs: Any) -> Any:
        attempt = _attempt.get()
        attempt.returned = tool._run(*args, **kwargs)
        return attempt.returned

    @functools.wraps(tool._arun)
    async def arun(*args: Any, **kwargs: Any) -> Any:
        attempt = _attempt.get()
        attempt.returned = await tool._arun(*args, **kwargs)
        return attempt.returned

    stand_in = copy.copy(tool)
    stand_in.__dict__.update(_to_args_and_kwargs=arguments, _run=run, _arun=arun)
    return stand_in
