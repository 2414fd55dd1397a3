"""The fields that expressions read. Each becomes one CEL variable, so only what is read is converted."""

from collections.abc import Callable
from functools import reduce
from operator import attrgetter
from typing import Any

from execproof.policies.functions.unread import UNREAD
from execproof.policies.runtime import find_pii
from execproof.policies.scope import Scope
from execproof.policies.step import Step
from execproof.policies.values import UNKNOWN, Doubt, Unknown, holds_any, to_cel
from execproof.schemas.findings import to_datetime

Path = tuple[str, ...]

_ANY_STAGE = ("action", "result", "instruction", "answer", "usage")
_CALL = ("action", "result")
_MISSING: Any = object()
_TYPES = {"text": (str,), "number": (int, float), "boolean": (bool,)}


def _optional(name: str) -> Callable[[Step], Any]:
    return lambda step: _MISSING if (value := getattr(step, name)) is None else value


def _usage(name: str) -> Callable[[Step], Any]:
    def get(step: Step) -> Any:
        if not isinstance(step.usage, dict):
            return UNKNOWN if step.usage is UNKNOWN else _MISSING
        if name == "tokens":
            parts = [step.usage.get(part) or 0 for part in ("input_tokens", "output_tokens")]
            return sum(parts) if all(type(part) is int and part >= 0 for part in parts) else _MISSING
        return _MISSING if step.usage.get(name) is None else step.usage[name]

    return get


# Where each name comes from, and the stages that have it.
ORIGINS: dict[Path, tuple[Callable[[Step], Any], tuple[str, ...]]] = {
    ("action", "name"): (attrgetter("tool"), _CALL),
    ("action", "params"): (attrgetter("params"), _CALL),
    ("action", "cost"): (lambda step: 0 if step.cost is None else step.cost, _CALL),
    ("agent",): (attrgetter("agent"), _ANY_STAGE),
    ("context",): (lambda step: step.context or {}, _ANY_STAGE),
    ("session",): (_optional("session"), _ANY_STAGE),
    ("trace", "last_instruction"): (_optional("last_instruction"), _ANY_STAGE),
    ("now",): (lambda step: UNKNOWN if step.now is None else step.now, _ANY_STAGE),
    ("result",): (attrgetter("result"), ("result",)),
    ("text",): (_optional("text"), ("instruction", "answer")),
    **{
        ("usage", name): (_usage(name), ("usage",))
        for name in ("model", "input_tokens", "output_tokens", "tokens", "cost")
    },
}


def origin_of(path: Path) -> Path:
    return path[:2] if path[:2] in ORIGINS else path[:1]


class Field:
    """`use` is "value", "has", "pii", or the type of the literal that the value is compared with."""

    def __init__(self, variable: str, path: Path, use: str, counters: list[Path]) -> None:
        self.variable, self.path, self.use = variable, path, use
        self.text = ".".join(path)
        self._origin = ORIGINS[origin_of(path)][0]
        self._keys = path[len(origin_of(path)) :]
        self._types = _TYPES.get(use)
        self._derived = use in ("has", "pii") or self.text == "now"  # CEL is not given the value itself
        self.counter = None
        self._reserved: list[Path] = []  # counters below this field, which a caller must not supply
        for name in counters if path[0] == "context" else ():
            if self._keys[: len(name)] == name:
                self.counter, self._keys = ".".join(name), self._keys[len(name) :]
                break
            if name[: len(self._keys)] == self._keys:
                self._reserved.append(name[len(self._keys) :])

    def raw(self, scope: Scope) -> Any:
        """The value as the step holds it. Raises Doubt."""
        if self.counter is None:
            value = self._origin(scope.step)
        else:
            value = scope.totals.get(self.counter, UNKNOWN)
            if isinstance(value, Doubt):
                raise value.with_traceback(None)
        try:
            for key in self._keys:
                value = value[key]
        except (KeyError, TypeError):
            value = self._absent(scope, value)
        if value is UNKNOWN or (scope.hidden and holds_any(value, scope.hidden)):
            raise Unknown(f"{self.text} is not at hand")
        if value is _MISSING and self.use != "has":
            raise Doubt(f"{self.text} is missing")
        return value

    def _absent(self, scope: Scope, holder: Any) -> Any:
        """Why `holder` lacks the path's next key: it never had it, or masking may have taken it."""
        if type(holder) is dict:
            if UNREAD in holder:
                raise Doubt(f"{self.text} could not be read")
            holder = list(holder)
        return (
            UNKNOWN if holder is UNKNOWN or (scope.hidden and holds_any(holder, scope.hidden)) else _MISSING
        )

    def read(self, scope: Scope) -> Any:
        """The value as CEL takes it. Raises Doubt."""
        if scope.unfit and self.text in scope.unfit and self.use not in ("has", "pii"):
            raise Doubt(f"{self.text} is not a value that can be compared")
        value = self.raw(scope)
        if self._derived:
            return self._derive(scope, value)
        try:
            value = to_cel(reduce(_without, self._reserved, value) if self._reserved else value)
        except (Doubt, RecursionError) as doubt:
            scope.unfit += (self.text,)
            raise Doubt(f"{self.text} {doubt if isinstance(doubt, Doubt) else 'is too deep'}") from None
        # CEL calls values of different types unequal, so ['x'] != 'x' would slip past a deny list.
        if self._types and type(value) not in self._types and value is not None:
            raise Doubt(f"{self.text} is not of type {self.use}")
        return value

    def _derive(self, scope: Scope, value: Any) -> Any:
        if self.use == "has":
            return value is not _MISSING
        if self.text == "now":
            return to_datetime(value)
        try:
            return find_pii(scope, value, self.path[:1])
        except ValueError as error:
            raise Doubt(f"pii({self.text}): {error}") from None


def _without(value: Any, path: Path) -> Any:
    if not isinstance(value, dict) or path[0] not in value:
        return value
    rest = {key: item for key, item in value.items() if key != path[0]}
    return rest | {path[0]: _without(value[path[0]], path[1:])} if path[1:] else rest
