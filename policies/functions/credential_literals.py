"""Finds credentials in data that is written as text: JSON, Python's literals and SQL's `VALUES`.

The brackets are read into lists and dicts, to which the rules for real ones apply. The text may be cut
short or stand among prose, so no parser of those languages would do.
"""

from collections.abc import Iterable, Iterator
from typing import Any, Final

from execproof.policies.functions.credential_names import Slots, credential_slots, is_credential
from execproof.policies.functions.patterns import Span, Spans, compiled

_MAX_DEPTH: Final = 64
_IN_DATA: Final = r"""(\\{0,7}["'])(?:\s|\\+[nrt])*+(?:[,)\]}]|:\s*+[\[{])"""
_IN_INSERT: Final = r"""(?i)[\w\s\\"`,\[\]]{0,1024}+\)(?:\s|\\+[nrt]){0,64}+values\b"""


class _Scalar(str):
    """A string or a number. Anything else that has no brackets of its own is code, and is read as None."""

    __slots__ = ("span",)
    span: Span


class _Brackets:
    def __init__(self, opening: str) -> None:
        self.items: list[Any] = []
        self.fields: dict[str, Any] = {}
        self.value = self.fields if opening == "{" else self.items
        self.words: list[str] = []  # the columns, if `VALUES` follows
        self.key: str | None = None

    def add(self, item: Any) -> None:
        if self.key is None:
            self.items.append(item)
        else:
            self.fields[self.key], self.key = item, None


def find_in_literals(text: str, names: Iterable[Span]) -> Spans:
    """The text is read only if a name is an item, or has brackets for its value."""
    quotes = set()
    for _, end in names:
        if compiled(_IN_INSERT).match(text, end):
            quotes.add("'")
        elif closing := compiled(_IN_DATA).match(text, end):
            quotes.add(closing[1])
    for quote in quotes:
        for brackets in _read(text, quote):
            yield from _spans(brackets.items, credential_slots(brackets.items) if brackets.items else {})
            yield from _spans(brackets.fields, credential_slots(brackets.fields) if brackets.fields else {})


def _read(text: str, quote: str) -> Iterator[_Brackets]:
    """Each pair of brackets as it closes. In JSON within JSON, `quote` has backslashes."""
    mark, size = quote[-1], len(quote)
    edge, escape = rf"\\{{{size - 1}}}{mark}", rf"\\{{{2 * size}}}|\\{{{2 * size - 1}}}{mark}"
    char = rf"[^{mark}\\\n]++|{escape}|\\{{1,{2 * size - 1}}}[^{mark}\\\n]|{edge * 2}"
    tokens = compiled(
        rf"(?<![\w\\])[bEN]?{edge}(?P<string>(?:{char})*+)(?:{edge})?|(?P<number>-?\d[\d.]*+\b)"
        r"|(?P<values>(?i:values)\b)|(?P<word>\w++)(?P<call>[(\[])?|::\w+|\\++[nrt]?|[][(){}:]"
    )
    stack, closed = [_Brackets("")], None
    for token in tokens.finditer(text):
        top, kind = stack[-1], token.lastgroup
        if kind in ("string", "number"):
            scalar = _Scalar(token[kind])
            scalar.span = token.span(kind)
            top.add(scalar)
        elif kind == "values" and closed:
            top.items += [None, closed.words]  # a header, whatever came before it
        elif kind:
            top.add(None)
            top.words.append(token[0])
            if kind == "call":
                stack.append(_Brackets("("))
        elif token[0] in "[({":
            stack.append(_Brackets(token[0]))
            top.add(stack[-1].value)
        elif token[0] == ":" and top.value is top.fields and top.items and isinstance(top.items[-1], str):
            top.key = top.items.pop()
        if token[0] in "])}" and len(stack) > 1:
            yield (closed := stack.pop())
        elif token[0][0] != "\\":
            closed = None
        if len(stack) > _MAX_DEPTH:
            yield stack.pop(0)
    yield from reversed(stack)


def _spans(container: Any, slots: Slots) -> Spans:
    for slot, within in slots.items():
        item = container[slot]
        if within:
            yield from _spans(item, within)
        elif isinstance(item, _Scalar):
            yield item.span
        elif isinstance(item, dict | list):
            yield from _opaque_parts(item)


def _opaque_parts(holder: Any) -> Spans:
    """Words stay, so that a schema which describes a password is still readable."""
    waiting = [("", holder)]
    while waiting:
        name, item = waiting.pop()
        if isinstance(item, dict | list):
            waiting += item.items() if isinstance(item, dict) else (("", each) for each in item)
            item.clear()  # a holder around it need not read it again
        elif isinstance(item, _Scalar) and not compiled(r"[#/]|https?:|.*\s").match(item):
            yield from [item.span] if is_credential("secret" if name == "value" else "token", item) else ()
