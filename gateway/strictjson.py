"""JSON that every parser reads the same way, so that what is judged is what the tool receives."""

import json
import re
from decimal import Decimal
from typing import Any, NoReturn

from execproof.producers.capture import MAX_DEPTH, capture
from execproof.producers.masking import mask
from execproof.schemas.errors import InputError
from execproof.schemas.events import to_json

_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    made = dict(pairs)
    if len(made) < len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise ValueError(
                    f"the key {mask(capture(key))[0].decode()[:80]!r} occurs twice in one object"
                )
            seen.add(key)
    return made


def _number(text: str) -> float | Decimal:
    """A float where that loses no digit: 500.00000000000000001 must not pass for 500."""
    number = float(text)
    return number if repr(number) == text or Decimal(repr(number)) == Decimal(text) else Decimal(text)


def _constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


_decode = json.JSONDecoder(object_pairs_hook=_object, parse_float=_number, parse_constant=_constant).decode


def parse(data: bytes, *, any_text: bool = False) -> Any:
    """Raises InputError. `any_text` lets half a surrogate pair through, as tools that cut text send it."""
    try:
        value = _decode(data.decode("utf-8-sig"))
        if data.count(b"[") + data.count(b"{") > MAX_DEPTH and _is_too_deep(value):
            raise RecursionError
        if not any_text and _SURROGATE.search(data):
            to_json(value)
    except RecursionError:
        raise InputError(f"the JSON is nested over {MAX_DEPTH} levels deep") from None
    except UnicodeError:
        raise InputError("the JSON is not valid UTF-8, or holds half a surrogate pair") from None
    except ArithmeticError:
        raise InputError("the JSON holds a number that is out of range") from None
    except ValueError as error:
        raise InputError(f"the JSON is refused: {error}") from None
    return value


def encode(value: Any) -> bytes:
    """Whatever `parse` gave, as JSON again."""
    try:
        return to_json(value)
    except UnicodeError:  # half a surrogate pair, which only an escape can spell
        return json.dumps(value, default=float).encode()


def _is_too_deep(value: Any) -> bool:
    level = [value] if type(value) in (dict, list) else []
    for _ in range(MAX_DEPTH):
        level = [
            item
            for holder in level
            for item in (holder.values() if type(holder) is dict else holder)
            if type(item) is dict or type(item) is list
        ]
    return bool(level)
