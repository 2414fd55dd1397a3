"""Locates sensitive data in a snapshot, for `pii()` and for masking alike.

One pass of RE2 over the encoded bytes names the kinds that might be present. Nearly always it names
none; only otherwise do the exact finders run, and only in windows around the hints.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from decimal import Decimal
from functools import cache, lru_cache
from typing import Any, Final

from execproof.policies.functions import credentials, personal
from execproof.policies.functions.credential_names import credential_slots
from execproof.policies.functions.patterns import Span, Spans, compiled, places
from execproof.schemas.events import to_json

Found = tuple[int, int, set[str]]  # start, end, kinds

_HINTS: Final = {
    "card": personal.CARD_HINT,
    "email": personal.EMAIL_HINT,
    "iban": personal.IBAN_HINT,
    "national_id": personal.NATIONAL_ID_HINT,
    "phone": personal.PHONE_HINT,
    "secret": credentials.HINT,
}
_FINDERS: Final[dict[str, Callable[[str, str], Spans]]] = {
    "card": personal.find_cards,
    "email": personal.find_emails,
    "iban": personal.find_ibans,
    "national_id": personal.find_national_ids,
    "phone": personal.find_phones,
}
KINDS: Final = tuple(_HINTS)
ALWAYS: Final = ("card", "secret")  # masked wherever they are
PERSONAL: Final = tuple(kind for kind in KINDS if kind not in ALWAYS)

_REACH: Final = 256  # of a window, on each side of a hint
_EDGE: Final = 64  # so close to a cut, a finder may take a part for the whole

# Look-alikes map one to one, so that spans in the plain view are spans in the text.
_PLAIN: Final = {
    **{chr(code): chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)},
    **dict.fromkeys("\xa0\u2009\u200a\u200b\u202f\u3000", " "),
    **dict.fromkeys(map(chr, range(0x2010, 0x2016)), "-"),
}
_LOOK_ALIKE: Final = f"([{''.join(_PLAIN)}])"
# Apart, each starts with a fixed character, which `re` finds several times faster.
_ESCAPES: Final = (
    r"(\\\\{0,7}(?:[nrt]|x[0-9a-f]{2}|u[0-9a-fA-F]{4}))",
    r"(%(?:2[026Cc]|3[ADad]|0[Aa]|[57][BDbd]))",
)


@cache
def hinter(kinds: tuple[str, ...]) -> Callable[[bytes], list[int] | None]:
    """A function from UTF-8 text or JSON to the indexes of those `kinds` that it might hold."""
    import re2

    hints = re2.Set.SearchSet()
    for kind in kinds:
        hints.Add(_HINTS[kind])
    hints.Compile()
    return hints.Match  # type: ignore[no-any-return]


def hinted(content: bytes, kinds: tuple[str, ...], key: str = "") -> list[str]:
    """Those of the kinds that UTF-8 text or JSON, standing under `key`, might hold."""
    found = hinter(kinds)(b'%b"%b' % (key.encode(), content) if key else content)
    return [kinds[index] for index in found or ()]


def find(text: str, kinds: tuple[str, ...], key: str = "") -> list[Found]:
    """The sensitive spans of a text that stands under `key`, in order, with overlaps merged."""
    return find_hinted(text, hinted(text.encode(), kinds, key), key)


def find_hinted(text: str, kinds: Collection[str], key: str) -> list[Found]:
    """As `find`, for a caller that already knows which kinds have a hint."""
    found: list[Found] = []
    plain = _plain(text) if kinds else text
    for kind in kinds:
        if kind != "secret":
            found += [each for window in _near(kind, plain) for each in _in_window(plain, window, kind, key)]
            continue
        # A backslash may be an escape in JSON text, or just a character of a password: look both ways.
        unescaped = _unescaped(plain)
        for view in [plain] if unescaped == plain else [plain, unescaped]:
            spans = credentials.find_credentials(view, _near(kind, view), as_written=view is plain)
            found += [(*span, {kind}) for span in spans]
    return _merged(found)


def _near(kind: str, view: str) -> list[Span]:
    """Windows by the hints in the very view that a finder reads: the text may spell them otherwise."""
    if len(view) <= 4 * _REACH:
        return [(0, len(view))]
    return _windows([(0, 0), *places(_HINTS[kind], view)], len(view))  # the key may introduce the start


def with_personal_data(text: str, found: list[Found], key: str) -> list[Found]:
    """The spans, grown by the personal data that they overlap: a policy must learn all that they hide."""
    personal_data = [
        each
        for start, end in _windows((each[:2] for each in found), len(text))
        for kind in hinted(text[start:end].encode(), PERSONAL, key)
        for each in _in_window(text, (start, end), kind, key)
    ]
    return [each for each in _merged(found + personal_data) if not each[2].isdisjoint(ALWAYS)]


def _windows(spans: Iterable[Span], size: int) -> list[Span]:
    """The surroundings of spans that are in order. No two overlap."""
    windows: list[Span] = []
    for start, end in spans:
        joins = windows and start - _REACH <= windows[-1][1]
        windows.append((windows.pop()[0] if joins else max(0, start - _REACH), min(size, end + _REACH)))
    return windows


def _in_window(text: str, window: Span, kind: str, key: str) -> Iterator[Found]:
    first, last = window
    for start, end in _FINDERS[kind](_unescaped(_plain(text[first:last])), key):
        if (first == 0 or start >= _EDGE) and (last == len(text) or first + end <= last - _EDGE):
            yield first + start, first + end, {kind}


def _merged(found: list[Found]) -> list[Found]:
    merged: list[Found] = []
    for start, end, kinds in sorted(found, key=lambda each: each[:2]):
        if merged and start < merged[-1][1]:
            first, last, seen = merged[-1]
            merged[-1] = (first, max(last, end), seen | kinds)
        else:
            merged.append((start, end, kinds))
    return merged


def _plain(text: str) -> str:
    return text if text.isascii() else _replaced(text, _LOOK_ALIKE, _PLAIN.__getitem__)


def _unescaped(text: str) -> str:
    for pattern in _ESCAPES:
        text = _replaced(text, pattern, _blank)
    return text


def _replaced(text: str, pattern: str, replacement: Callable[[str], str]) -> str:
    """As `re.sub`, with no Python call for each match."""
    parts = compiled(pattern).split(text)
    parts[1::2] = map(replacement, parts[1::2])
    return "".join(parts)


@lru_cache(maxsize=8192)
def _blank(escape: str) -> str:
    """An escape's last character must not seem to be part of the next word or number."""
    code = escape.lstrip("\\")
    if len(code) == 1:
        return (" " if code == "t" else "\n").ljust(len(escape))
    meant = _plain(chr(int(code[1:], 16)))
    return (meant if meant in "\"'&,:=[]{}\n" else " ").ljust(len(escape))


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
        if not (hints := hinted(to_json(value), kinds, key)):
            return found
        if "secret" in hints and credential_slots(value):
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
