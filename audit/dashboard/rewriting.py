"""Writing the form's rule into a policy file. Comments and whatever the form left alone stay."""

import io
import re
from difflib import SequenceMatcher
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.error import YAMLError

from execproof.audit.dashboard.rules import Rule, rule_of
from execproof.policies.sets import PolicySet
from execproof.policies.yamlfile import Document
from execproof.schemas.errors import InputError

_BEYOND_THE_FORM = "the form cannot make this change without touching the rest of the file; edit its YAML"


def with_rule(text: str, rule: Rule | None, replacing: str | None) -> str:
    """The file with a rule added, changed or removed."""
    forms = PolicySet.parse(text, "the file").form.policies
    index = next((n for n, form in enumerate(forms) if form.policy_id == replacing), None)
    if replacing is not None and index is None:
        raise InputError(f"the file has no rule {replacing!r}")
    draft = _Draft(text)
    if index is None:
        if rule:
            _fill(entry := CommentedMap(), rule, None)
            if rule.conditions:
                _put(entry, "conditions", rule.sources())
            draft.append(draft.policies, entry, spaced="\n\n" in text)
    elif rule is None:
        draft.remove(draft.policies, index)
    else:
        old = rule_of(forms[index])
        _fill(draft.policies[index], rule, old)
        _change_conditions(draft, index, old.sources(), rule.sources())
        draft.write()
    _check(text, draft.text, index, rule)
    return draft.text


class _Draft:
    """ruamel keeps a comment with the item above it, so a list's items come and go as lines of text."""

    def __init__(self, text: str) -> None:
        self._yaml = yaml = YAML()
        yaml.preserve_quotes, yaml.width = True, 1 << 20
        yaml.explicit_start = bool(re.search(r"^---", text, re.MULTILINE))
        dash = re.search(r"^( *)(- +)\w+:", text, re.MULTILINE)
        offset, gap = (len(dash[1]), len(dash[2])) if dash else (2, 2)
        yaml.indent(mapping=2, sequence=offset + gap, offset=offset)
        self._load(text.split("\n"))

    @property
    def policies(self) -> Any:
        return self._document["policies"]

    @property
    def text(self) -> str:
        return "\n".join(self._lines)

    def write(self) -> None:
        """Brings changes made through `policies` into the text."""
        self._load(self._dump(self._document).split("\n"))

    def remove(self, items: Any, index: int) -> None:
        if items.fa.flow_style():
            del items[index]
            self.write()
            return
        first, end = self._span(items, index)
        gap = not self._lines[first - 1].strip()
        self._load(self._lines[: first - gap] + self._lines[end:])

    def append(self, items: Any, item: Any, spaced: bool = False) -> None:
        if items.fa.flow_style():
            items.append(item)
            self.write()
            return
        first, end = self._span(items, len(items) - 1)
        written = self._dump([item]).removeprefix("---\n").removesuffix("\n").split("\n")
        margin, surplus = " " * self._lines[first].index("-"), written[0].index("-")
        added = [""] * spaced + [margin + line[surplus:] for line in written]
        self._load(self._lines[:end] + added + self._lines[end:])

    def _span(self, items: Any, index: int) -> tuple[int, int]:
        """The item's lines as [first, end), without the comments that follow it."""
        first = items.lc.item(index)[0]
        while not self._lines[first].lstrip().startswith("-"):
            first -= 1
        column, end = self._lines[first].index("-"), first + 1
        for number, line in enumerate(self._lines[end:], end):
            body = line.lstrip()
            if body and not body.startswith("#"):
                if len(line) - len(body) <= column:
                    break
                end = number + 1
        return first, end

    def _load(self, lines: list[str]) -> None:
        try:
            self._lines, self._document = lines, self._yaml.load("\n".join(lines))
        except YAMLError:
            raise InputError(_BEYOND_THE_FORM) from None

    def _dump(self, value: Any) -> str:
        text = io.StringIO()
        self._yaml.dump(value, text)
        return text.getvalue()


def _put(entry: CommentedMap, key: str, value: Any) -> None:
    if key in entry or "effect" not in entry:
        entry[key] = value
    else:
        entry.insert(list(entry).index("effect"), key, value)


def _fill(entry: CommentedMap, rule: Rule, old: Rule | None) -> None:
    """Writes what differs from the old rule, except its conditions."""
    if old is None or rule.policy_id != old.policy_id:
        _put(entry, "policy_id", rule.policy_id)
    if rule.description != (old.description if old else ""):
        _put(entry, "description", rule.description)
    if rule.tools is not None and rule.tools != (old.tools if old else []):
        _put(entry, "target", rule.target())
    if old is None or rule.effect != old.effect:
        _put(entry, "effect", rule.effect)


def _change_conditions(draft: _Draft, index: int, before: list[str], after: list[str]) -> None:
    """One at a time, so that each comment stays with its condition."""

    def written() -> Any:
        return draft.policies[index].get("conditions")

    if before == after:
        return
    if not before or not isinstance(written(), CommentedSeq) or written().anchor.value:
        _put(draft.policies[index], "conditions", after)
        return
    draft.write()
    kept = list(before)
    for _, first, end, start, stop in reversed(SequenceMatcher(None, before, after).get_opcodes()):
        for at in reversed(range(first + stop - start, end)):
            draft.remove(written(), at)
            del kept[at]
    for source in after[len(kept) :]:
        draft.append(written(), source)
    for at, (was, source) in enumerate(zip(kept, after, strict=False)):
        if was != source:
            written()[at] = source
    if written() is None:
        _put(draft.policies[index], "conditions", [])


def _check(text: str, changed: str, index: int | None, rule: Rule | None) -> None:
    """YAML's aliases can carry a change into another rule, or lose their anchor with this one."""
    before = Document(text, "the file").data
    at = len(before["policies"]) if index is None else index
    try:
        after = Document(changed, "the file").data
    except InputError:
        raise InputError(_BEYOND_THE_FORM) from None
    old, new = before["policies"], after["policies"] or []
    others = {"policies": old[:at] + old[at + 1 :]}, {"policies": new[:at] + new[at + bool(rule) :]}
    if before | others[0] != after | others[1]:
        raise InputError(_BEYOND_THE_FORM)
    written = new[at].get("conditions") if rule else None
    if rule and isinstance(written, list) and len(written) != len(rule.conditions):
        raise InputError(_BEYOND_THE_FORM)
