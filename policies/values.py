"""Values on their way into CEL: exact numbers, and the two ways of not having a value."""

import math
from decimal import Context, Decimal
from typing import Any, Final

from execproof.policies.functions.unread import UNREAD

EXACT: Final = Context(prec=800)  # holds any sum of numbers in the range of a double
ZERO: Final = Decimal(0)
_INT64: Final = 1 << 63


class Doubt(Exception):
    """A value is missing or unfit. The message names fields and never quotes a value."""


class Unknown(Doubt):
    """The value existed but is not at hand: it was masked or erased, or the source had no clock."""


UNKNOWN: Final[Any] = object()  # stands in a Step for a value that is not at hand


def to_decimal(number: int | float | Decimal) -> Decimal:
    """A float counts as the decimal that it prints as, so 0.1 is one tenth."""
    return Decimal(repr(number)) if isinstance(number, float) else Decimal(number)


def to_double(exact: Decimal) -> float:
    """The double that compares with any number of up to 15 digits as `exact` does."""
    text = str(exact)
    if len(text) <= 15 and "E" not in text and exact.is_finite():
        return float(text)
    if not exact.is_finite() or not -330 < exact.adjusted() < 309:
        raise Doubt("is not a finite number")
    nearest: float = to_cel(float(exact))
    printed = Decimal(repr(nearest))
    if printed != exact and float(f"{nearest:.15g}") == nearest:
        return math.nextafter(nearest, math.inf if exact > printed else -math.inf)
    return nearest


def to_cel(value: Any) -> Any:
    """Raises Doubt for what CEL would misread: NaN, infinity, huge integers and text with NUL."""
    kind = type(value)
    if kind is float:
        if not math.isfinite(value):
            raise Doubt("is not a finite number")
        return value
    if kind is str:
        if "\0" in value:  # the CEL binding would cut the text there
            raise Doubt("holds a NUL character")
        return value
    if kind is Decimal:
        # Typed as its JSON form reads back, so that a replay sees what the Guard saw.
        return to_cel(int(value)) if value.same_quantum(ZERO) else to_double(value)
    if kind is int:
        if not -_INT64 <= value < _INT64:
            raise Doubt("is out of range")
        return value
    if kind is bool or value is None:
        return value
    if kind is dict:
        if UNREAD in value:
            raise Doubt("could not be read")
        return {to_cel(key): to_cel(item) for key, item in value.items()}
    if kind is list or kind is tuple:
        return [to_cel(item) for item in value]
    raise Doubt("is not JSON data")


def holds_any(value: Any, placeholders: tuple[str, ...]) -> bool:
    if isinstance(value, str):
        return any(placeholder in value for placeholder in placeholders)
    if isinstance(value, dict):
        return holds_any([*value, *value.values()], placeholders)
    return isinstance(value, list) and any(holds_any(item, placeholders) for item in value)


def is_sensitive(value: Any) -> bool:
    """Whether masking would hide it. Such a value cannot go into a verdict's record, which is not masked."""
    from execproof.policies.functions.detect import kinds_in

    return bool(kinds_in(value, ("card", "secret")))
