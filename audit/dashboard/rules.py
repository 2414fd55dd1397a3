"""The rule form: turning tool, field, operator and value into CEL, and back."""

import re
from typing import Any, Literal

from pydantic import Field

from execproof.audit.dashboard.context import Asked
from execproof.policies.models import PolicyForm
from execproof.schemas.errors import InputError

_PATH = r"[A-Za-z_][A-Za-z0-9_]*(?:\.[A-Za-z_][A-Za-z0-9_]*)*"
FIELD = rf"{_PATH}|(?:size|host)\({_PATH}\)"

OPERATORS = {
    "<=": "{field} <= {value}",
    "<": "{field} < {value}",
    ">=": "{field} >= {value}",
    ">": "{field} > {value}",
    "==": "{field} == {value}",
    "!=": "{field} != {value}",
    "in": "{field} in [{value}]",
    "not in": "!({field} in [{value}])",
    "contains": "{field}.contains({value})",
    "not contains": "!{field}.contains({value})",
    "starts with": "{field}.startsWith({value})",
    "ends with": "{field}.endsWith({value})",
    "present": "has({field})",
    "after": "succeeded({value})",
}
_NUMBER = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?"
_LITERAL = re.compile(rf"'(?:[^'\\]|\\.)*'|true|false|{_NUMBER}")


class Condition(Asked):
    """With the operator `cel`, the first value is the expression as written."""

    field: str = ""
    operator: str
    type: Literal["text", "number", "boolean"] = "text"
    values: list[str] = Field([], max_length=10_000)


class Rule(Asked):
    policy_id: str
    description: str = ""
    effect: Literal["ALLOW", "DENY", "REQUIRE_APPROVAL", "ALERT"] = "DENY"
    tools: list[str] | None = Field([])  # empty for every tool; None keeps a target the form cannot show
    conditions: list[Condition] = Field([], max_length=100)

    def target(self) -> str:
        tools = self.tools or []
        names = Condition(field="action.name", operator="in" if tools[1:] else "==", values=tools)
        return to_cel(names) if tools else "true"

    def sources(self) -> list[str]:
        return list(map(to_cel, self.conditions))


def _literal(text: str, kind: str) -> str:
    if kind == "text":
        escaped = text.replace("\\", "\\\\").replace("'", "\\'")
        return "'" + "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in escaped) + "'"
    text = text.strip().lower()
    if not re.fullmatch(_NUMBER if kind == "number" else "true|false", text):
        expected = "a number, such as 500 or 12.5" if kind == "number" else "true or false"
        raise InputError(f"{text!r} is not {expected}")
    return text


def to_cel(condition: Condition) -> str:
    if condition.operator == "cel":
        return "".join(condition.values)
    template = OPERATORS.get(condition.operator)
    if template is None:
        raise InputError(f"unknown operator {condition.operator!r}; known: {', '.join(OPERATORS)}")
    if "{field}" in template and not re.fullmatch(FIELD, condition.field):
        raise InputError(f"{condition.field!r} is not a field, such as action.params.amount")
    count = len(condition.values)
    if "{value}" in template and (not count or (count > 1 and "[" not in template)):
        raise InputError(f"give {condition.field or 'the condition'} one value")
    values = ", ".join(_literal(text, condition.type) for text in condition.values)
    return template.format(field=condition.field, value=values)


def from_cel(source: str) -> Condition:
    """The form's condition that gives this very expression, or else the expression itself."""
    code = re.sub(r"\s*\n\s*", " ", source.strip())
    for operator, template in OPERATORS.items():
        pattern = re.escape(template).replace(r"\{field\}", f"(?P<field>{FIELD})")
        if found := re.fullmatch(pattern.replace(r"\{value\}", "(?P<value>.*)"), code):
            parts = found.groupdict()
            literals = _LITERAL.findall(parts.get("value", "")) or ["''"] * ("value" in parts)
            first = literals[0][0] if literals else "'"
            kind: Any = "text" if first == "'" else "boolean" if first in "tf" else "number"
            values = [re.sub(r"\\(.)", r"\1", text[1:-1]) if kind == "text" else text for text in literals]
            condition = Condition(field=parts.get("field", ""), operator=operator, type=kind, values=values)
            try:
                if to_cel(condition) == code:
                    return condition
            except InputError:
                continue
    return Condition(operator="cel", values=[source])


def rule_of(form: PolicyForm) -> Rule:
    target = from_cel(form.target)
    named = target.field == "action.name" and target.operator in ("==", "in") and target.type == "text"
    every = form.target == "true" and form.stage in ("action", "result")  # other stages have no tool
    return Rule.model_construct(
        policy_id=form.policy_id,
        description=form.description,
        effect=form.effect,
        tools=target.values if named else [] if every else None,
        conditions=list(map(from_cel, form.conditions)),
    )
