"""The policy function `pii(value)`."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from execproof.policies.functions.detect import KINDS, kinds_in
from execproof.policies.functions.unread import UNREAD
from execproof.schemas.events import to_json

_UNREAD_KEY = f'"{UNREAD}":'.encode()  # inside a JSON string, the closing quote would be escaped


def pii(value: Any, masked: Iterable[Mapping[str, str]] = ()) -> list[str]:
    """The kinds of sensitive data anywhere in a snapshot, sorted.

    `masked` is the list that masking made for the event. A placeholder counts only if it is listed there.
    Raises ValueError if part of the value could not be read, since that part might hold anything.
    """
    if isinstance(value, bytes | bytearray):
        value = value.decode(errors="backslashreplace")
    try:
        encoded = value.encode() if isinstance(value, str) else to_json(value)
    except (TypeError, ValueError, RecursionError, msgspec.EncodeError):
        raise ValueError("pii() needs text, numbers, lists or maps") from None
    if not isinstance(value, str) and _UNREAD_KEY in encoded:
        raise ValueError("pii() cannot judge a value of which a part could not be read")
    found = kinds_in(value)
    for kind, placeholder in {(entry["kind"], entry["placeholder"]) for entry in masked}:
        if kind in KINDS and placeholder.encode() in encoded:
            found.add(kind)
    return sorted(found)
