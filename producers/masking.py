"""Encodes a snapshot for the evidence, with credentials and card numbers replaced by placeholders."""

import math
import re
from decimal import Decimal
from typing import Any, Final

import msgspec

from execproof.policies.functions.credential_names import Slots, credential_slots
from execproof.policies.functions.detect import (
    ALWAYS,
    KINDS,
    context_of,
    find_hinted,
    hinted,
    hinter,
    kinds_in,
    text_of,
    unused_name,
    with_personal_data,
)
from execproof.schemas.events import from_json, to_json

NON_FINITE: Final = "non_finite"  # JSON has no NaN or infinity, so these get placeholders too
MAX_PLACES: Final = 1000
MAX_POINTER_CHARS: Final = 1024

_BATCH: Final = 32  # items of a long list that are ruled out together

_pack: Final = msgspec.msgpack.Encoder().encode


def mask(snapshot: Any, personal: bool = False) -> tuple[bytes, bool, list[dict[str, str]]]:
    """The content to store, whether it is JSON rather than text, and what was masked.

    Each entry has the `kind`, the JSON pointer `at` which it was in the stored value, and its
    `placeholder`, which occurs nowhere in the original. Past `MAX_PLACES` entries, `at` is the root.
    `personal` masks every kind that `pii()` knows.
    """
    kinds = KINDS if personal else ALWAYS
    is_json = type(snapshot) is not str
    content = to_json(snapshot) if is_json else snapshot.encode()
    hints = hinter(kinds)(content) or ()
    if not hints and not (is_json and _has_non_finite(snapshot, content)):
        return content, is_json, []
    masker = _Masker(content, kinds)
    if is_json:
        masked = masker.value(snapshot, "", "")
    else:
        masked = masker.scalar(snapshot, "", "", [kinds[index] for index in hints])
    if masker.entries:
        is_json = type(masked) is not str
        content = to_json(masked) if is_json else masked.encode()
    entries = [{"kind": kind, "at": at, "placeholder": text} for kind, at, text in masker.entries]
    return content, is_json, entries


def _has_non_finite(value: Any, encoded: bytes) -> bool:
    """NaN and infinities are encoded as null, and then do not decode to what they were."""
    if encoded.find(b"null") < 0:
        return False
    try:  # several times quicker than decoding: how each of them starts in MessagePack
        if not re.search(rb"\xcb[\x7f\xff]", _pack(value)):
            return False
    except OverflowError:  # an integer of over 64 bits
        pass
    return bool(from_json(encoded) != value)


class _Masker:
    def __init__(self, original: bytes, kinds: tuple[str, ...]) -> None:
        self.original = original
        self.kinds = kinds
        self.placeholders: dict[str, str] = {}
        self.entries: dict[tuple[str, str, str], None] = {}  # an ordered set

    def value(self, value: Any, at: str, key: str, secret: Slots | None = None) -> Any:
        """`secret` is what the container around it knows of its credentials."""
        if secret == {}:
            kinds = {"secret"} | kinds_in(value, KINDS, key)
            return self._record(kinds, at, self._placeholder_for(kinds))
        if type(value) in (dict, list):
            if at and not secret and self._is_clean(value, key):
                return value
            walk = self._dict if type(value) is dict else self._list
            return walk(value, at, key, credential_slots(value) | (secret or {}))
        if isinstance(value, float | Decimal) and not math.isfinite(value):
            label = "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
            return self._record({NON_FINITE}, at, self._placeholder(label))
        return self.scalar(value, at, key)

    def scalar(self, value: Any, at: str, key: str, hints: list[str] | None = None) -> Any:
        masked, used = self._text(text_of(value), key, hints)
        for kinds, placeholder in used:
            self._record(kinds, at, placeholder)
        if not used:
            return value
        return masked if type(value) is str else used[0][1]

    def _is_clean(self, container: Any, key: str) -> bool:
        encoded = to_json(container)
        return not hinted(encoded, self.kinds, key) and not _has_non_finite(container, encoded)

    def _list(self, items: Any, at: str, key: str, secret: Slots) -> Any:
        copy = items.copy()
        for first in range(0, len(items), _BATCH):
            batch = items[first : first + _BATCH]
            # The digits stand for an item that the key introduces: that may be any, not just the first.
            if len(items) <= _BATCH or secret or not self._is_clean(batch, f"{key} 000000000000"):
                for index, item in enumerate(batch, first):
                    copy[index] = self.value(item, _below(at, str(index)), key, secret.get(index))
        return copy

    def _dict(self, fields: Any, at: str, outer: str, secret: Slots) -> Any:
        copy: dict[str, Any] = {}
        counts: dict[str, int] = {}
        for key, item in fields.items():
            name, used = self._text(key, "")
            name = unused_name(name, copy, counts)
            place = _below(at, name)
            for kinds, placeholder in used:
                self._record(kinds, place, placeholder)
            copy[name] = self.value(item, place, context_of(key, outer), secret.get(key))
        return copy

    def _text(
        self, text: str, key: str, hints: list[str] | None = None
    ) -> tuple[str, list[tuple[set[str], str]]]:
        hints = hints or (hinted(text.encode(), self.kinds, key) if text else [])
        if not hints or not (found := find_hinted(text, hints, key)):
            return text, []
        if self.kinds == ALWAYS:
            found = with_personal_data(text, found, key)
        pieces, used, position = [], [], 0
        for start, end, kinds in found:
            placeholder = self._placeholder_for(kinds)
            pieces += [text[position:start], placeholder]
            used.append((kinds, placeholder))
            position = end
        return "".join([*pieces, text[position:]]), used

    def _record(self, kinds: set[str], at: str, placeholder: str) -> str:
        if len(self.entries) >= MAX_PLACES or len(at) > MAX_POINTER_CHARS:
            at = ""
        for kind in sorted(kinds):
            self.entries[kind, at, placeholder] = None
        return placeholder

    def _placeholder_for(self, kinds: set[str]) -> str:
        return self._placeholder("masked " + "+".join(sorted(kinds)))

    def _placeholder(self, label: str) -> str:
        """`[label]`, or `[label 2]` and so on if the original holds that text itself."""
        if label not in self.placeholders:
            taken = set(re.findall(rb"\[%b(?: \d+)?\]" % re.escape(label).encode(), self.original))
            placeholder, number = f"[{label}]", 1
            while placeholder.encode() in taken:
                number += 1
                placeholder = f"[{label} {number}]"
            self.placeholders[label] = placeholder
        return self.placeholders[label]


def _below(at: str, name: str) -> str:
    """The JSON pointer (RFC 6901) to a member. One that is already too long to record stops growing."""
    return at[: MAX_POINTER_CHARS + 1] + "/" + name.replace("~", "~0").replace("/", "~1")
