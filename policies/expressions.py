"""Evaluating a checked CEL expression. Its program is built when first used."""

from collections.abc import Iterable
from typing import Any

from cel_expr_python import cel

from execproof.policies import runtime
from execproof.policies.fields import Field
from execproof.policies.scope import Scope
from execproof.policies.values import Doubt, Unknown

_ERROR = cel.Type.ERROR

# CEL's own messages may quote a value, so only their kind is passed on.
_COMPLAINTS = {
    "No matching overloads": "a value has the wrong type",
    "Key not found": "a key is missing",
    "Iteration budget": "it takes more than 10,000 iterations",
}


class Expression:
    __slots__ = (
        "_program",
        "code",
        "fields",
        "history",
        "scoped",
        "source",
        "strict",
        "tests_types",
        "tools",
    )

    def __init__(self, source: str, code: str, fields: Iterable[Field], scoped: bool = False) -> None:
        self.source = " ".join(source.split())
        self.code = code  # with a variable in the place of each field
        self.fields = tuple(dict.fromkeys(fields))
        self.scoped = scoped  # whether it calls a function that needs the Scope
        self.strict = False  # whether it tests the equality of values whose types are unknown
        self.tests_types = False  # it calls type(), whose values a strict comparison cannot take
        self.tools: frozenset[str] | None = None  # set if it only tests the tool's name against a list
        self.history: list[tuple[str, str | None, str | None]] = []  # fact, span, tool; None if computed
        self._program: Any = None

    @classmethod
    def joined(cls, template: str, *parts: "Expression") -> "Expression":
        fields = [field for part in parts for field in part.fields]
        code = template.format(*[f"({part.code})" for part in parts])
        whole = cls("", code, fields, any(part.scoped for part in parts))
        whole.strict = any(part.strict for part in parts)
        return whole

    def evaluate(self, scope: Scope) -> Any:
        """The value, or a Doubt. A field in doubt is left unbound, so that `true || x` is still true."""
        values = scope.values
        for field in self.fields:
            if field.variable not in values and field.variable not in scope.doubts:
                try:
                    values[field.variable] = field.read(scope)
                except Doubt as doubt:
                    scope.doubts[field.variable] = doubt.with_traceback(None)
        if self.scoped or self.strict:
            runtime.running.scope = scope
        scope.trouble = None
        try:
            if self._program is None:
                self._program = runtime.compile_program(self.code, self.strict)
            outcome = self._program.eval(None, values)
            value = outcome.value()
            if type(value) is not str or outcome.type() != _ERROR:
                return value
        except (RuntimeError, ValueError) as error:
            value = str(error)
        return self._explain(scope, value)

    def for_tool(self, tool: str) -> bool | None:
        """The value where the tool's name alone settles it."""
        if self.tools is not None:
            return tool in self.tools
        if self.code == "true":
            return True
        blind = Scope(None)  # type: ignore[arg-type]
        for field in self.fields:
            if field.text == "action.name" and field.use in ("value", "text") and "\0" not in tool:
                blind.values[field.variable] = tool
            else:
                blind.doubts[field.variable] = Unknown()
        value = self.evaluate(blind)
        return value if isinstance(value, bool) else None

    def _explain(self, scope: Scope, complaint: str) -> Doubt:
        doubts = [scope.doubts[field.variable] for field in self.fields if field.variable in scope.doubts]
        doubts += [scope.trouble] if scope.trouble else []
        if doubts:
            return max(doubts, key=lambda doubt: isinstance(doubt, Unknown))
        kinds = (kind for sign, kind in _COMPLAINTS.items() if sign in complaint[:40])
        return Doubt(next(kinds, "it cannot be evaluated"))
