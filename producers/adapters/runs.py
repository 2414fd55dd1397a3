"""What the adapters share: one trace for each run of an agent, and a call's way through the Guard."""

import atexit
import os
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypedDict, TypeVar, Unpack

from execproof.producers.call import Call, ToolOptions
from execproof.producers.capture import capture
from execproof.producers.guard import Guard
from execproof.producers.nesting import Enclosing, enclosing, options_of
from execproof.producers.refusals import Denied
from execproof.producers.trace import Trace
from execproof.schemas.errors import InputError
from execproof.schemas.events import to_json

R = TypeVar("R")
Told = Callable[[Exception], bool]

IDLE_SECONDS = 120.0  # some frameworks do not say when a run fails or is abandoned

_DEFAULT = ToolOptions()
_open: dict["Run", float] = {}  # least recently used first
_lock = threading.Lock()


def _never(_: Exception) -> bool:
    return False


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

    def instruction(self, text: str) -> None:
        if text:
            (self.trace.thought if self.delegated else self.trace.instruction)(text)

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

    def start(self, source: Any, user: Any = None, session: Any = None) -> Run:
        """Joins the active trace if there is one. `user` and `session` are the framework's own."""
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
        trace: Trace | None,
        tool: str,
        params: Mapping[str, Any],
        call_id: str | None,
        invoke: Callable[[], Awaitable[R]],
        outcome: Callable[[R], tuple[Any, bool]] = lambda result: (result, False),
        function: Any = None,
        told: Told = _never,
    ) -> R:
        """Raises `Denied`. `outcome` gives the value to judge and record, and whether it is a failure."""
        options = self.options(tool, function)
        call = await self.guard.abegin(tool, params, trace=trace, options=options, call_id=call_id)
        with running(call, function, told):
            result = await invoke()
            value, failed = outcome(result)
        call.finish(value, failed=failed)
        return result


@contextmanager
def running(call: Call, function: Any = None, told: Told = _never) -> Iterator[None]:
    """Around the tool itself, so that sub-agents and guarded functions within it join its trace.

    An error that the model may be `told` is judged like a result, so it can turn into `Denied`.
    """
    token = enclosing.set(Enclosing(call, decorated=options_of(function) is not None))
    try:
        with call.trace.activate():
            yield
    except BaseException as error:
        try:
            if isinstance(error, Exception) and call.result_may_be_withheld and told(error):
                call.finish(f"{type(error).__name__}: {error}", failed=True)
        except Denied as denied:
            raise denied from None  # a traceback would show what was withheld
        finally:
            call.fail(error)  # unless it has just been finished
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
