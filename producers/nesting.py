"""A call that passes two layers of one Guard, such as an adapter and `@guard.tool`, is one call.

The outer layer decides and records it. The inner one lets that same call through, once.
"""

from collections.abc import Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Final

import msgspec

from execproof.producers.call import Call, ToolOptions
from execproof.producers.capture import capture
from execproof.schemas.events import to_json

if TYPE_CHECKING:
    from execproof.producers.guard import Guard

OPTIONS: Final = "_execproof_options"  # the attribute in which a guarded function keeps its options


def options_of(function: Any) -> ToolOptions | None:
    """What `@guard.tool` was told, if the function has it."""
    options = getattr(function, OPTIONS, None)
    return options if isinstance(options, ToolOptions) else None


class _Repeat(Call):
    """It has already ended, so `finish`, `fail` and `release` leave the result to the outer layer."""

    def __init__(self, outer: Call) -> None:
        self.trace, self.tool, self.id, self.options = outer.trace, outer.tool, outer.id, outer.options
        self.params, self._decision, self._engine, self._ended = outer.params, outer._decision, None, True


class Enclosing(msgspec.Struct):
    """An adapter's call, while its tool runs."""

    call: Call
    # The tool is itself a guarded function, so any further arguments are ones that the framework injects.
    decorated: bool = False
    passed: bool = False

    def repeat(self, guard: "Guard", tool: str, params: Mapping[str, Any]) -> Call | None:
        call = self.call
        if self.passed or tool != call.tool or not _judge_alike(guard, call.trace.guard):
            return None
        if call._ended and not isinstance(call, _Repeat):  # a task that outlived its tool
            return None
        if self.decorated:
            params = {name: params[name] for name in call.params if name in params}
        given = capture(dict(params))
        if given.keys() != call.params.keys():
            return None
        if any(to_json(value) != to_json(call.params[name]) for name, value in given.items()):
            return None
        self.passed = True
        return _Repeat(call)


enclosing: ContextVar[Enclosing | None] = ContextVar("execproof.call", default=None)


def _judge_alike(one: "Guard", other: "Guard") -> bool:
    def judged_by(guard: "Guard") -> tuple[Any, ...]:
        engine = guard.engine()
        return guard.agent, guard.settings.home, guard.settings.state, engine and engine.policies.digest

    return one is other or judged_by(one) == judged_by(other)
