"""What the adapters share: one trace for each run of an agent, and a call's way through the Guard."""

import atexit
import os
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypedDict, TypeVar, Unpack

from execproof.producers.call import Call, ToolOptions
from execproof.producers.capture import capture
from execproof.producers.guard import Guard
from execproof.producers.nesting import Enclosing, enclosing, options_of
from execproof.producers.trace import Trace
from execproof.schemas.errors import InputError
from execproof.schemas.events import to_json

R = TypeVar("R")
_Kinds = type[Exception] | tuple[type[Exception], ...]

IDLE_SECONDS = 120.0  # some frameworks do not say when a run fails or is abandoned

_DEFAULT = ToolOptions()
_open: dict["Run", float] = {}  # least recently used first
_lock = threading.Lock()


class Errors(NamedTuple):
    """What a framework does with the exceptions of a tool."""

    told: _Kinds = ()  # it may show these to the model, so they are judged like results
    pauses: _Kinds = ()  # these only suspend the run


class Options(TypedDict, total=False):
    """`user`, `session` and `context` are values, or functions of the framework's own run context."""

    user: Any
    session: Any
    context: Any
    tools: Mapping[str, ToolOptions]


class Run:
    """One run of an agent. Closing it early loses nothing: a later step joins the trace again."""

    def __init__(self, trace: Trace, *, owned: bool, delegated: bool) -> None:
        self._trace, self._owned = trace, owned
        # A sub-agent's prompt is written by a model. As an instruction it could fake the user's consent.
        self.delegated = delegated
        self.paused = False  # it may never go on, so a step that is late must close it again

    @property
    def trace(self) -> Trace:
        if self._owned:
            now = time.monotonic()
            with _lock:
                if _open.pop(self, None) is None:
                    self._trace.open()
                _open[self] = now
                while _open[oldest := next(iter(_open))] < now - IDLE_SECONDS:
                    del _open[oldest]
                    oldest._trace.close()
        return self._trace

    def trace_for(self, guard: Guard) -> Trace:
        trace = self.trace
        return trace if trace.guard is guard else trace.for_guard(guard)

    def thought(self, text: str) -> None:
        if text:
            self.trace.thought(text)

    def answer(self, output: Any) -> None:
        if not isinstance(output, str):
            output = "" if output is None else to_json(capture(output)).decode()
        if output:
            (self.trace.thought if self.delegated else self.trace.answer)(output)

    def usage(self, input_tokens: int, output_tokens: int, model: str | None) -> None:
        if input_tokens or output_tokens:
            self.trace.usage(input_tokens, output_tokens, model=model or "")

    def close(self, failed: bool = False) -> None:
        with _lock:
            if _open.pop(self, None) is not None:
                self._trace.close(failed)

    def end(self, *answers: Any) -> None:
        with self.closing_on_error():
            for answer in answers:
                self.answer(answer)
        self.close()

    @contextmanager
    def closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close(failed=True)
            raise


class Adapter:
    """A Guard, by default from the settings, with what its user said about runs and tools."""

    def __init__(self, guard: Guard | None, **options: Unpack[Options]) -> None:
        if unknown := options.keys() - Options.__annotations__.keys():
            raise TypeError(f"unknown option {min(unknown)!r}; known: {', '.join(Options.__annotations__)}")
        if not isinstance(guard, Guard | None):
            raise InputError(f"expected an execproof.Guard, not {type(guard).__name__}")
        self.guard = guard or Guard.from_settings()
        self._options: Mapping[str, Any] = options

    def start(self, source: Any, instruction: str, user: Any = None, session: Any = None) -> Run:
        """Joins the active trace if there is one. `user` and `session` are the framework's own."""
        run = self._run(source, user, session)
        if instruction:
            with run.closing_on_error():
                (run.trace.thought if run.delegated else run.trace.instruction)(instruction)
        return run

    def _run(self, source: Any, user: Any, session: Any) -> Run:
        if trace := self.guard.current_trace():
            return Run(trace, owned=False, delegated=enclosing.get() is not None)
        identity = {"user": user, "session": session, "context": None}
        for name in identity.keys() & self._options.keys():
            given = self._options[name]
            identity[name] = given(source) if callable(given) else given
        return Run(self.guard.trace(**identity), owned=True, delegated=False)

    def options(self, tool: str, function: Any = None) -> ToolOptions:
        options: ToolOptions | None = self._options.get("tools", {}).get(tool)
        return options or options_of(function) or _DEFAULT

    async def call(
        self,
        run: Run | None,
        tool: str,
        params: Mapping[str, Any],
        call_id: str | None,
        invoke: Callable[[], Awaitable[R]],
        outcome: Callable[[R], tuple[Any, bool]],
        function: Any,
        errors: Errors,
    ) -> R:
        """Raises `Denied`. `outcome` gives the value to judge and record, and whether it is a failure."""
        trace, options = run.trace_for(self.guard) if run else None, self.options(tool, function)
        call = await self.guard.abegin(tool, params, trace=trace, options=options, call_id=call_id)
        with running(call, function, errors):
            result = await invoke()
            value, failed = outcome(result)
        call.finish(value, failed=failed)
        return result


@contextmanager
def running(call: Call, function: Any, errors: Errors) -> Iterator[None]:
    """Around the tool itself, so that sub-agents and guarded functions within it join its trace.

    An error that a result policy withholds turns into `Denied`.
    """
    token = enclosing.set(Enclosing(call, decorated=options_of(function) is not None))
    try:
        with call.trace.activate():
            yield
    except errors.pauses as pause:
        call.fail(pause)
        raise
    except BaseException as error:
        call.raised(error, told=isinstance(error, errors.told))
        raise
    finally:
        enclosing.reset(token)


def readable(value: Any, text: Callable[[], Any]) -> Any:
    """A result as data if it is data, else as the text that the framework makes of it for the model."""
    unread: list[str] = []
    snapshot = capture(value, unread)
    return text() if unread else snapshot


def _close_all() -> None:
    for run in list(_open):
        run.close()


def _forget_parents_runs() -> None:
    global _lock
    _lock = threading.Lock()
    _open.clear()


atexit.register(_close_all)  # after the recorder's, so it runs before it
os.register_at_fork(after_in_child=_forget_parents_runs)
