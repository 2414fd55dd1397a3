"""Finds credentials, by the shape that their issuer gives them or by the name that they stand under."""

import re
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any

# These are written in the syntax common to `re` and RE2, because the hint is built from them.
_SHAPES = "|".join(
    [
        r"sk-[A-Za-z0-9_-]{20,}",  # OpenAI, Anthropic
        r"[sr]k_(?:live|test)_[A-Za-z0-9]{10,}|whsec_[A-Za-z0-9+/=]{20,}",  # Stripe, webhooks
        r"(?:AKIA|ASIA)[A-Z0-9]{16}",  # AWS
        r"gh[pousr]_[A-Za-z0-9]{20,}|github_pat_[A-Za-z0-9_]{20,}|glpat-[A-Za-z0-9_-]{20,}",
        r"(?:xox[abeprs]|xapp)-[A-Za-z0-9-]{10,}|hooks\.slack\.com/services/[A-Za-z0-9/]{20,}",
        r"AIza[A-Za-z0-9_-]{30,}|ya29\.[A-Za-z0-9_.-]{20,}|GOCSPX-[A-Za-z0-9_-]{20,}",  # Google
        r"(?:hf|npm|gsk|shpat)_[A-Za-z0-9]{30,}|pypi-AgE[A-Za-z0-9_-]{20,}",
        r"SG\.[A-Za-z0-9_-]{22}\.[A-Za-z0-9_-]{20,}",  # SendGrid
    ]
)
_SURE_NAMES = (
    r"pass(?:word|wd|phrase|code)(?:[_-]?(?:hash|confirm|confirmation|[12]))?|[_-]pass|pwd|secrets?"
    r"|credentials?|authorization|cookies?|cv[vc]2?|密码|\\+u5bc6\\+u7801|(?:card[_-]?)?security[_-]?code"
    r"|(?:api|access|secret|private|signing|encryption|account|subscription|master|auth)[_ -]?keys?"
    r"|(?:access|refresh|auth|api|id|session|bearer|bot|security|private)[_ -]?token"
)
_LIKELY_NAMES = r"token|auth|sig|x-(?:amz|goog)-signature"  # these also name harmless things
_NAMES = f"{_SURE_NAMES}|{_LIKELY_NAMES}"
_PEM = r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY"

_SHAPE_HINT = "|".join(
    [
        _SHAPES,
        _PEM,
        r"eyJ[\w-]{8,}\.[\w-]{2,}\.",
        r"(?i:bearer) +[\w.~+/=-]{8}|Basic +[\w+/]{8}",
        r":\\*/\\*/[^\s/:]*:[^\s/]+@",
        r"--(?:password|token|api-key|secret|user) |curl ",
    ]
)
_CLOSING = r"""(?:[\\"'\] \t]|\\t|(?:%|\\u00)2[27])*"""
_SIGN = r"""(?:[:=>\x{ff1a}]|(?:%|\\u00)3[ADad]|["'],)"""
_NAMED = f"((?i:{_NAMES})){_CLOSING}{_SIGN}"
HINT = f"{_SHAPE_HINT}|{_NAMED}"

_PLACEHOLDER = re.compile(r"\[masked [a-z_+]+(?: \d+)?\]")
_PAGING = ("page", "next", "cursor", "continuation", "sync", "idempotency", "pagination")
_NO_VALUE = frozenset(["", "null", "none", "true", "false", "undefined"])


def credential_slots(container: dict[Any, Any] | list[Any] | tuple[Any, ...]) -> list[Any]:
    """The keys or indexes whose whole value is a credential, by the name that it is given."""
    if not isinstance(container, dict):  # a header as a pair; ["password", "email"] is a list of columns
        name = container[0].lower() if len(container) == 2 and isinstance(container[0], str) else ""
        is_header = ("-" in name or name in ("authorization", "cookie")) and " " not in name
        return [1] if is_header and _is_credential(name, container[1]) else []
    slots = [key for key, value in container.items() if _is_credential(str(key), value)]
    for name, slot in ("name", "value"), ("key", "value"), ("Name", "Value"), ("Key", "Value"):
        given = container.get(name)
        if isinstance(given, str) and " " not in given and _is_credential(given, container.get(slot)):
            slots.append(slot)
    return slots


def _is_credential(name: str, value: object) -> bool:
    """Whether a field of this name, holding this value, is a credential as a whole."""
    certainty = _certainty(name[-48:])
    if not certainty or value is None or isinstance(value, bool) or value in ("", [], {}):
        return False
    if not isinstance(value, str):
        return certainty == "sure" or (isinstance(value, list) and name.lower() == "auth")
    if _PLACEHOLDER.fullmatch(value):
        return False
    return certainty == "sure" or (len(value) >= 6 and not (value.isalpha() and len(value) < 16))


@lru_cache(maxsize=4096)
def _certainty(name: str) -> str:
    name = name.lower().rstrip()
    if re.search(f"(?:{_SURE_NAMES})$", name):
        return "sure"
    if name.endswith("token"):
        return "" if any(word in name for word in _PAGING) else "likely"
    return "likely" if re.fullmatch(_LIKELY_NAMES, name) else ""


@cache
def _in_re2(pattern: str) -> Any:
    import re2

    return re2.compile(pattern)


@cache
def _patterns() -> tuple[re.Pattern[str], re.Pattern[str]]:
    # A repeat is either bounded or consumed by its match, so hostile text costs linear time.
    shaped = "|".join(
        [
            rf"(?<![A-Za-z0-9])({_SHAPES})",
            r"(?<![\w-])(eyJ[\w-]{8,}+\.[\w-]{2,}+\.[\w.-]*)",
            rf"({_PEM}(?s:.*?)(?:-----END [A-Z ]{{0,40}}-----|\Z))",
            r"\b(?i:bearer) {1,8}((?![A-Za-z][a-z-]{0,18}(?![\w~+/=-]))[\w.~+/=-]{8,})",
            r"\bBasic {1,8}(?=[\w+/]{1,64}[A-Z\d])((?:[A-Za-z\d+/]{4}){2,}+[A-Za-z\d+/=]{0,4})",
            r":\\{0,4}/\\{0,4}/[^\s/:\"?#]{0,256}+:([^\s/\"]{1,512})@",
            r"--(?:password|token|api-key|secret) {1,8}[\"']?([^\s\"'-][^\s\"']*)",
            r"(?:--user|\bcurl\b[^\n]{0,200}? -u) [\"']?[^\s:]{1,128}:([^\s\"']+)",
        ]
    )
    value = (
        r"[\\\"'\] \t]*+(?:,\s*+\\*+[\"'][Vv]alue\\*+[\"'])?"  # as in {"name": "Cookie", "value": ...}
        r"(?P<sign>=>|:=|[:=>])[ \t]{0,16}+(?!\[masked )(?:\[\s{0,64}(?=[\\\"']))?"
        r"(?:[bu]?(?P<quote>\\{0,7}[\"'])|(?P<bare>[^\s\"'\\&,;<>){}\[\]?=][^\s\"'\\&,;<>}\]]*))"
    )
    return re.compile(shaped, re.ASCII), re.compile(value)


def find_credentials(text: str, key: str) -> Iterator[tuple[int, int]]:
    shaped, values = _patterns()
    for match in shaped.finditer(text) if _in_re2(_SHAPE_HINT).search(text) else ():
        if not match[match.lastindex or 0].startswith("[masked"):
            yield match.span(match.lastindex or 0)
    position = 0
    for named in _in_re2(_NAMED).finditer(text):
        start, end = named.span(1)
        if start >= position and (value := values.match(text, end)):
            name = re.split(r"[^\w-]", text[max(0, start - 24) : start])[-1] + text[start:end]
            if span := _value_span(text, name, value):
                position = span[1]
                yield span


def _value_span(text: str, name: str, value: re.Match[str]) -> tuple[int, int] | None:
    """Where the credential after `name` lies, if it is one."""
    if quote := value["quote"]:
        start, end = value.end(), _closing_quote(text, value.end(), quote)
        return (start, end) if _is_credential(name, text[start : min(end, start + 64)]) else None
    start, end = value.span("bare")
    bare = value["bare"]
    if bare.lower() in _NO_VALUE or bare.startswith(("http://", "https://")):
        return None  # "Reset your password: https://..." is prose
    if value["sign"] == ">":
        is_element = text[max(0, value.start() - len(name) - 1)] in "<:"
        if not is_element:
            return None
    if not _is_credential(name, bare):
        return None
    if value["sign"] == ":" and name.lower().endswith(("authorization", "cookie")):
        rest = re.compile(r"(?:[^\r\n\"'\\]|(?<==)\"[^\r\n\"]{0,512}\")*+").match(text, end)
        end = rest.end() if rest else end  # a header's value runs to the end of its line
    return start, end


def _closing_quote(text: str, start: int, quote: str) -> int:
    """The end of a quoted value. In JSON within JSON, the quote has backslashes of its own."""
    depth = len(quote)
    position = start
    while (found := text.find(quote[-1], position)) >= 0:
        between = text[position:found]
        backslashes = len(between) - len(between.rstrip("\\"))
        if backslashes % (2 * depth) == depth - 1:
            return found - depth + 1
        position = found + 1
    return len(text)
