"""Checking a CEL expression as it was written, and putting a variable in the place of each field."""

import re
from collections.abc import Iterable

from execproof.policies import runtime
from execproof.policies.expressions import Expression
from execproof.policies.fields import ORIGINS, Field, Path, origin_of
from execproof.schemas.errors import suggest

MAX_EXPRESSION_CHARS = 100_000  # CEL's own limit

_NAME = r"[A-Za-z_]\w*"
_STRING = (
    r"""(?:[bB]?[rR](?:'''[\s\S]*?'''|\"\"\"[\s\S]*?\"\"\"|'[^'\n]*'|"[^"\n]*")"""
    r"""|[bB]?(?:'''(?:\\.|[^\\])*?'''|\"\"\"(?:\\.|[^\\])*?\"\"\"|'(?:\\.|[^'\\\n])*'|"(?:\\.|[^"\\\n])*"))"""
)
_NUMBER = r"-?\d[\d.]*(?:[eE][-+]?\d+)?"
_LITERAL = rf"(?:{_STRING}|{_NUMBER}|true\b|false\b)"
_PLAIN = r"""(?:'[^'\\\n]*'|"[^"\\\n]*")"""
_PATH = rf"(?:{'|'.join(runtime.ROOTS)})\b(?:\s*\.\s*{_NAME}\b(?!\s*\()|\[\s*{_PLAIN}\s*\])*"
_TOKEN = re.compile(
    rf"(?P<comment>//[^\n]*)"
    rf"|(?:(?P<left>{_LITERAL})\s*[=!]=\s*)?(?P<path>{_PATH})"
    rf"|(?P<use>has|pii)\s*\(\s*(?P<argument>{_PATH})\s*\)"
    rf"|{_STRING}|{_NUMBER}"
    rf"|\.\s*{_NAME}(?:\s*\(\s*(?P<bound>{_NAME})\s*,)?"
    rf"|(?P<function>{_NAME})(?=\s*\()|{_NAME}"
)
_PART = re.compile(rf"{_PLAIN}|{_NAME}")
_ENDS = r"\s*(?:$|&&|\|\||[)?:,\]]|//)"
_COMPARED = re.compile(
    rf"\s*(?:[=!]=\s*(?P<one>{_LITERAL})|in\s*\[(?P<many>(?:\s*{_LITERAL}\s*,?)++)\s*\]){_ENDS}"
)
_ENDED = re.compile(_ENDS)
_EQUALITY = re.compile(rf"{_STRING}|([=!]=|\bin\b)")
_NUMERAL = re.compile(rf"{_STRING}|{_NAME}|(\.?\d[\w.]*(?:(?<=[eE])[-+]\d+)?)")
_LITERAL_CALL = re.compile(rf"{_STRING}|\b(matches|duration|timestamp|get[A-Z]\w+)\s*\(\s*({_STRING})\s*\)")
_EXPECTED = {
    "duration": "write hours, minutes or seconds, such as '720h' for 30 days",
    "timestamp": "write a time with its offset, such as '2030-01-31T00:00:00Z'",
}
_SPELLINGS = {
    "and": "&&",
    "or": "||",
    "not": "!(...), with the whole expression in quotes,",
    "not in": "!(x in y), with the whole expression in quotes,",
    "=": "==",
    "true": "true",
    "false": "false",
    "none": "null",
}
_TOOLS = re.compile(rf"action\.name\s*(?:==\s*{_PLAIN}|in\s*\[(?:\s*{_PLAIN}\s*,)*\s*{_PLAIN}\s*,?\s*\])")
_MACROS = ("all", "exists", "exists_one", "filter", "map")
_SCOPED = ("pii", "host", "tables", "attempted", "succeeded")


class Compiler:
    """Compiles the expressions of one set, which share their fields."""

    def __init__(self, counters: Iterable[str]) -> None:
        self._counters = [tuple(name.split(".")) for name in counters]
        self._fields: dict[tuple[Path, str], Field] = {}
        self._known: dict[tuple[str, str, bool], Expression] = {}

    def compile(self, source: str, stage: str, *, boolean: bool = True) -> Expression:
        """Raises ValueError, naming what is wrong with the expression."""
        key = (source.strip(), stage, boolean)
        if key not in self._known:
            self._known[key] = self._compile(*key)
        return self._known[key]

    def _compile(self, source: str, stage: str, boolean: bool) -> Expression:
        if not source or len(source) > MAX_EXPRESSION_CHARS:
            raise ValueError(f"an expression has 1 to {MAX_EXPRESSION_CHARS:,} characters")
        only_tools = _TOOLS.fullmatch(source)
        if not only_tools:
            _check(source, boolean, self._counters)
        expression = Expression(source, "", ())
        expression.code = _TOKEN.sub(lambda token: self._rewrite(token, expression, stage), source)
        if only_tools:
            expression.tools = frozenset(name[1:-1] for name in re.findall(_PLAIN, source))
        elif not expression.tests_types:
            expression.strict = _compares_unknown_types(expression)
        return expression

    def _rewrite(self, token: re.Match[str], expression: Expression, stage: str) -> str:
        if token["comment"]:
            return ""
        if token["bound"] in runtime.ROOTS and token[0][1:].partition("(")[0].strip() in _MACROS:
            raise ValueError(f"{token['bound']!r} cannot be a loop variable; choose another name")
        if token["bound"] in runtime.ROOTS:  # a plain argument, as in x.replace(text, '')
            variable = self._field(token["bound"], "value", expression, stage)
            return f"{token[0][: token.start('bound') - token.start()]}{variable},"
        if token["use"]:
            return self._field(token["argument"], token["use"], expression, stage)
        if token["path"]:
            before = token[0][: token.start("path") - token.start()]
            return before + self._field(token["path"], _compared_type(token), expression, stage)
        expression.scoped |= token["function"] in _SCOPED
        expression.tests_types |= token["function"] == "type"
        if token["function"] in ("attempted", "succeeded"):
            expression.history.append(_history_call(token))
        return "_double" if token["function"] == "double" else token[0]

    def _field(self, written: str, use: str, expression: Expression, stage: str) -> str:
        path = tuple(part[1:-1] if part[0] in "'\"" else part for part in _PART.findall(written))
        origin = origin_of(path)
        if origin not in ORIGINS:
            known = [".".join(name) for name in ORIGINS if name[0] == path[0]]
            raise ValueError(f"unknown name {'.'.join(path[:2])!r}; {suggest('.'.join(path[:2]), known)}")
        if stage not in ORIGINS[origin][1]:
            raise ValueError(f"{'.'.join(origin)} exists only at stage {' or '.join(ORIGINS[origin][1])}")
        is_now = path == ("now",)
        use = "value" if is_now else use
        if (path, use) not in self._fields:
            variable = runtime.NOW if is_now else f"_{len(self._fields)}"
            self._fields[path, use] = Field(variable, path, use, self._counters)
        field = self._fields[path, use]
        if field not in expression.fields:
            expression.fields += (field,)
        return field.variable


def _check(source: str, boolean: bool, counters: list[Path]) -> None:
    try:
        kind = _result_type(source)
    except ValueError as error:
        if habit := _foreign_habit(source):
            raise ValueError(f"{habit}. {error}") from None
        if unknown := re.match(r"undeclared reference to '(\w+)", str(error)):
            raise ValueError(f"unknown name {unknown[1]!r}; {_likely_name(unknown[1], counters)}") from None
        raise
    if boolean and kind not in ("BOOL", "DYN"):
        raise ValueError(f"the expression must be true or false, but its type is {kind.lower()}")
    for function, literal in _LITERAL_CALL.findall(source):
        if function:
            _check_literal(function, literal)


def _likely_name(name: str, counters: list[Path]) -> str:
    """A name that lacks its root, as `user` does, comes before one that is spelt alike."""
    for path in [("context", "user"), *(("context", *counter) for counter in counters), *ORIGINS]:
        if path[1:2] == (name,):
            return f"did you mean '{path[0]}.{name}'?"
    return suggest(name, [*runtime.ROOTS, *_SCOPED])


def _foreign_habit(source: str) -> str | None:
    """What to write in the place of the first thing that CEL spells another way."""
    words = r"(?<![\w.])(?:not\s+in|and|or|not|NOT\s+IN|AND|OR|NOT|True|False|None)\b"
    for found in re.findall(rf"{_STRING}|//.*|[=!<>]=|({words}|=(?![<>])|[\xa0\u2018-\u201d])", source):
        if found:
            spelling = _SPELLINGS.get(" ".join(found.lower().split()), "a plain space or straight quotes")
            return f"write {spelling} in the place of {found!r}"
    return None


def _result_type(source: str) -> str:
    try:
        return runtime.result_type(source)
    except ValueError as error:
        if not re.search("int, double|double, int", str(error)):
            raise
    # The checker cannot be taught to mix numbers in `==` and `? :`, so it is not told their types.
    return runtime.result_type(
        _NUMERAL.sub(lambda token: f"dyn({token[1]})" if token[1] else token[0], source)
    )


def _check_literal(function: str, literal: str) -> None:
    """A bad pattern, duration, time or timezone would otherwise put every call in doubt."""
    receiver = "" if function in _EXPECTED else "''." if function == "matches" else "timestamp(0)."
    complaint = runtime.compile_program(f"{receiver}{function}({literal})").eval().value()
    if isinstance(complaint, str):
        hint = _EXPECTED.get(function, "name a timezone, such as 'Europe/Paris' or '+08:00'")
        problem = complaint.removeprefix("INVALID_ARGUMENT: ") if function == "matches" else hint
        raise ValueError(f"{function}({literal[:80]}): {problem}")


def _compares_unknown_types(expression: Expression) -> bool:
    """Checking types inside CEL is slow, so it is spared where fields check them or functions fix them."""
    uses = {field.variable: field.use for field in expression.fields}
    code = re.sub(r"\b(?:host|tables|size)\(_\d+\)", "", expression.code)
    read = [uses.get(token[0]) for token in _NUMERAL.finditer(code)]
    tests = sum(bool(operator) for operator in _EQUALITY.findall(code))
    return "value" in read and tests > sum(use in ("text", "number", "boolean") for use in read)


def _compared_type(token: re.Match[str]) -> str:
    """The type of the literals that a field is directly compared with for equality, else "value"."""
    literals = []
    if token["left"]:
        literals = [token["left"]] if _ENDED.match(token.string, token.end()) else []
    elif after := _COMPARED.match(token.string, token.end()):
        literals = re.findall(_LITERAL, after["one"] or after["many"])
    if token.string[max(0, token.start() - 200) : token.start()].rstrip()[-1:] not in "([,?:&|":
        return "value"  # as in `a > b == false`, the operand is more than this
    types = {"text" if text[-1] in "'\"" else "boolean" if text[0] in "tf" else "number" for text in literals}
    return types.pop() if len(types) == 1 else "value"


def _history_call(token: re.Match[str]) -> tuple[str, str | None, str | None]:
    rest = token.string[token.end() :]
    if call := re.match(rf"\s*\(\s*({_PLAIN})\s*(?:,\s*({_PLAIN})\s*)?\)", rest):
        span = call[2][1:-1] if call[2] else "trace"
        if span not in ("trace", "session"):
            raise ValueError(f"the second argument of {token[0]}() is 'trace' or 'session'")
        return token[0], span, call[1][1:-1]
    return token[0], "trace" if re.match(r"\s*\([^(),]*\)", rest) else None, None
