"""The rule form: turning tool, field, operator and value into CEL and YAML, and back."""

import io
import re
from typing import Any, Literal

from pydantic import Field
from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap
from ruamel.yaml.error import YAMLError

from execproof.audit.dashboard.context import Asked
from execproof.policies.models import PolicyForm
from execproof.policies.sets import PolicySet
from execproof.policies.yamlfile import Document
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
_BEYOND_THE_FORM = "the form cannot make this change without touching the rest of the file; edit its YAML"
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
    return Rule.model_construct(
        policy_id=form.policy_id,
        description=form.description,
        effect=form.effect,
        tools=target.values if named else [] if form.target == "true" else None,
        conditions=list(map(from_cel, form.conditions)),
    )


def with_rule(text: str, rule: Rule | None, replacing: str | None) -> str:
    """The file with a rule added, changed or removed. Comments and whatever the form left alone stay."""
    forms = PolicySet.parse(text, "the file").form.policies
    index = next((n for n, form in enumerate(forms) if form.policy_id == replacing), None)
    if replacing is not None and index is None:
        raise InputError(f"the file has no rule {replacing!r}")
    yaml = _writer_like(text)
    try:
        document = yaml.load(text)
    except YAMLError:
        raise InputError(_BEYOND_THE_FORM) from None
    policies = document["policies"]
    if rule is None:
        changed = text if index is None else _without(text, policies, index, yaml, document)
    elif index is None:
        policies.append(entry := CommentedMap())
        _fill(entry, rule, None)
        if not policies.fa.flow_style() and "\n\n" in text and not text.endswith("\n\n"):
            policies.yaml_set_comment_before_after_key(len(policies) - 1, before="\n")
        changed = _dump(yaml, document)
    else:
        _fill(policies[index], rule, rule_of(forms[index]))
        changed = _dump(yaml, document)
    _check_the_rest(text, changed, index, rule is not None)
    return changed


def _check_the_rest(text: str, changed: str, index: int | None, written: bool) -> None:
    """YAML's aliases can carry a change into another rule, or lose their anchor with this one."""
    before = Document(text, "the file").data
    at = len(before["policies"]) if index is None else index
    try:
        after = Document(changed, "the file").data
    except InputError:
        raise InputError(_BEYOND_THE_FORM) from None
    old, new = before["policies"], after["policies"] or []
    others = {"policies": old[:at] + old[at + 1 :]}, {"policies": new[:at] + new[at + written :]}
    if before | others[0] != after | others[1]:
        raise InputError(_BEYOND_THE_FORM)


def _fill(entry: CommentedMap, rule: Rule, old: Rule | None) -> None:
    def put(key: str, value: Any) -> None:
        if key in entry or key in ("policy_id", "effect"):
            entry[key] = value
        elif value and value != "true":
            entry.insert(list(entry).index("effect") if "effect" in entry else len(entry), key, value)

    for key in ("policy_id", "description"):
        if old is None or getattr(rule, key) != getattr(old, key):
            put(key, getattr(rule, key))
    if rule.tools is not None and (old is None or rule.tools != old.tools):
        names = Condition(field="action.name", operator="in" if rule.tools[1:] else "==", values=rule.tools)
        put("target", to_cel(names) if rule.tools else "true")
    before, after = list(map(to_cel, old.conditions if old else [])), list(map(to_cel, rule.conditions))
    written = entry.get("conditions")
    if before != after and isinstance(written, list) and not written.anchor.value:  # type: ignore[attr-defined]
        for at, source in enumerate(after):  # in place, which keeps the comments beside them
            if at >= len(before):
                written.append(source)
            elif source != before[at]:
                written[at] = source
        del written[len(after) :]
    elif before != after:
        put("conditions", after)
    if old is None or rule.effect != old.effect:
        put("effect", rule.effect)


def _without(text: str, policies: Any, index: int, yaml: YAML, document: Any) -> str:
    """ruamel keeps a comment with the entry above it, so deleting that entry would take the next one's."""
    if policies.fa.flow_style():
        del policies[index]
        return _dump(yaml, document)
    lines = text.split("\n")
    first, column = policies.lc.item(index)
    while not lines[first].lstrip().startswith("-"):
        first -= 1
    last = first
    for number in range(first + 1, len(lines)):
        body = lines[number].lstrip()
        if body and not body.startswith("#"):
            if len(lines[number]) - len(body) < column:
                break
            last = number
    gap = first > 0 and not lines[first - 1].strip()
    return "\n".join(lines[: first - gap] + lines[last + 1 :])


def _writer_like(text: str) -> YAML:
    yaml = YAML()
    yaml.preserve_quotes, yaml.width = True, 1 << 20
    yaml.explicit_start = bool(re.search(r"^---", text, re.MULTILINE))
    dash = re.search(r"^( *)(- +)\w+:", text, re.MULTILINE)
    offset, gap = (len(dash[1]), len(dash[2])) if dash else (2, 2)
    yaml.indent(mapping=2, sequence=offset + gap, offset=offset)
    return yaml


def _dump(yaml: YAML, document: Any) -> str:
    text = io.StringIO()
    yaml.dump(document, text)
    return text.getvalue()
