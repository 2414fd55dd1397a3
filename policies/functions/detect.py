"""Locates sensitive data in a snapshot, for `pii()` and for masking alike.

One pass of RE2 over the encoded bytes names the kinds that might be present. Nearly always it names
none; only otherwise do the exact finders run.
"""

import re
from collections.abc import Callable, Collection, Iterable
from decimal import Decimal
from functools import cache
from typing import Any, Final

from execproof.policies.functions import credentials, personal
from execproof.policies.functions.credential_names import credential_slots
from execproof.schemas.events import to_json

Finder = Callable[[str, str], Iterable[tuple[int, int]]]
Found = tuple[int, int, set[str]]  # start, end, kinds

_DETECTORS: Final[dict[str, tuple[str, Finder]]] = {
    "card": (personal.CARD_HINT, personal.find_cards),
    "email": (personal.EMAIL_HINT, personal.find_emails),
    "iban": (personal.IBAN_HINT, personal.find_ibans),
    "national_id": (personal.NATIONAL_ID_HINT, personal.find_national_ids),
    "phone": (personal.PHONE_HINT, personal.find_phones),
    "secret": (credentials.HINT, credentials.find_credentials),
}
KINDS: Final = tuple(_DETECTORS)

# Look-alikes map one to one, so that spans in the plain view are spans in the text.
_PLAIN: Final = {
    **{code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)},
    **dict.fromkeys([0xA0, 0x2009, 0x200A, 0x200B, 0x202F, 0x3000], ord(" ")),
    **dict.fromkeys(range(0x2010, 0x2016), ord("-")),
}
_ESCAPE: Final = re.compile(
    r"\\{1,8}(?:[nrt]|x[0-9a-f]{2}|u[0-9a-fA-F]{4})|%(?:2[026Cc]|3[ADad]|0[Aa]|[57][BDbd])"
)


@cache
def hinter(kinds: tuple[str, ...]) -> Callable[[bytes], list[int] | None]:
    """A function from UTF-8 text or JSON to the indexes of those `kinds` that it might hold."""
    import re2

    hints = re2.Set.SearchSet()
    for kind in kinds:
        hints.Add(_DETECTORS[kind][0])
    hints.Compile()
    return hints.Match  # type: ignore[no-any-return]


def hinted(content: bytes, kinds: tuple[str, ...] = KINDS, key: str = "") -> tuple[str, ...]:
    """Those of the kinds that UTF-8 text or JSON, standing under `key`, might hold."""
    found = hinter(KINDS)(b"%b %b" % (key.encode(), content) if key else content)
    return tuple(KINDS[index] for index in found if KINDS[index] in kinds) if found else ()


def find(text: str, kinds: tuple[str, ...], key: str = "") -> list[Found]:
    """The sensitive spans of a text that stands under `key`, in order, with overlaps merged."""
    kinds = hinted(text.encode(), kinds, key)
    if not kinds:
        return []
    plain = text if text.isascii() else text.translate(_PLAIN)
    unescaped = _ESCAPE.sub(_blank, plain) if "\\" in plain or "%" in plain else plain
    spans = []
    for kind in kinds:
        finder = _DETECTORS[kind][1]
        # A backslash may be an escape in JSON text, or just a character of a password: look both ways.
        for view in {plain, unescaped} if kind == "secret" else [unescaped]:
            spans += [(start, end, kind) for start, end in finder(view, key)]
    merged: list[Found] = []
    for start, end, kind in sorted(spans):
        if merged and start < merged[-1][1]:
            first, last, seen = merged[-1]
            merged[-1] = (first, max(last, end), seen | {kind})
        else:
            merged.append((start, end, {kind}))
    return merged


def _blank(escape: re.Match[str]) -> str:
    """An escape's last character must not seem to be part of the next word or number."""
    code = escape[0].lstrip("\\")
    if len(code) == 1:
        return (" " if code == "t" else "\n").ljust(len(escape[0]))
    meant = chr(int(code[1:], 16)).translate(_PLAIN)
    return (meant if meant in "\"'&,:=[]{}\n" else " ").ljust(len(escape[0]))


def text_of(value: object) -> str:
    """The text in which to look: a string, or a number that is long enough to be an identifier."""
    if isinstance(value, str):
        return value
    is_number = isinstance(value, int | float | Decimal) and value == value
    return str(value) if is_number and abs(value) >= 1_000_000 else ""  # type: ignore[arg-type]


def context_of(key: str, outer: str) -> str:
    """The name that introduces a field's value: `number` says little without the `card` around it."""
    return f"{outer[-24:]} {key}" if key in ("number", "no", "value") else key[-48:]


def kinds_in(value: Any, kinds: tuple[str, ...] = KINDS, key: str = "") -> set[str]:
    """Which of the kinds occur anywhere in a value, its keys included."""
    found: set[str] = set()
    if isinstance(value, dict | list | tuple):
        kinds = hinted(to_json(value), kinds, key)
        if not kinds:
            return found
        if "secret" in kinds and credential_slots(value):
            found.add("secret")
    if isinstance(value, dict):
        for name, item in value.items():
            name = str(name)
            found |= kinds_in(name, kinds) | kinds_in(item, kinds, context_of(name, key))
    elif isinstance(value, list | tuple):
        for item in value:
            found |= kinds_in(item, kinds, key)
    elif text := text_of(value):
        found = found.union(*(span[2] for span in find(text, kinds, key)))
    return found


def unused_name(name: str, taken: Collection[str], counts: dict[str, int]) -> str:
    """`name`, numbered if need be, so that keys which became equal as text all survive."""
    candidate = name
    while candidate in taken:
        counts[name] = counts.get(name, 1) + 1
        candidate = f"{name} #{counts[name]}"
    return candidate
