"""Turns any Python value into a plain snapshot, which policies judge and the evidence records.

A snapshot holds only dicts with str keys, lists, str, int, float, bool, None and Decimal, and shares
nothing mutable with the value. No `repr`, property or iterator of an unknown class is ever run. What
cannot be read becomes the marker `{"$unread": why}`.
"""

from decimal import Decimal
from typing import Any, Final

from execproof.policies.functions.detect import unused_name
from execproof.policies.functions.unread import UNREAD
from execproof.schemas.events import to_json

MAX_DEPTH: Final = 64
MAX_VALUES: Final = 4_000_000
MAX_REPEATED_VALUES: Final = 500_000  # shared references can double a value's size at every level
MAX_CHARS: Final = 48_000_000
MAX_NUMBER_DIGITS: Final = 300  # inside a double's range, so that every JSON reader takes it

_INT_LIMIT: Final = 10**MAX_NUMBER_DIGITS
_FLAT_FIELDS: Final = 64


def capture(value: object, unread: list[str] | None = None) -> Any:
    """The value's snapshot. It never raises; the reason for each marker is appended to `unread`."""
    if type(value) is dict:
        if len(value) <= _FLAT_FIELDS and _is_flat(copy := value.copy()):
            return copy
    elif value is None or (type(value) is str and value.isascii() and len(value) <= MAX_CHARS):
        return value
    return _Capture(unread).value(value, 0)


def _is_flat(fields: dict[Any, Any]) -> bool:
    """Whether the dict is a snapshot as it stands, as most calls' arguments are."""
    chars = 0
    for name, item in fields.items():
        kind = type(item)
        if type(name) is not str or not name.isascii():
            return False
        chars += len(name)
        if kind is str and item.isascii():
            chars += len(item)
        elif not (kind is float or kind is bool or item is None or (kind is int and abs(item) < _INT_LIMIT)):
            return False
    return chars <= MAX_CHARS


class _Capture:
    __slots__ = ("chars", "finished", "open", "repeated", "unread", "values")

    def __init__(self, unread: list[str] | None) -> None:
        self.unread = unread
        self.chars = self.values = self.repeated = 0
        self.open: set[int] = set()
        self.finished: dict[int, object] = {}  # holds the objects, so that their ids are not reused

    def value(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind is dict or kind is list:
            return self._container(value, value, depth)
        if kind is str:
            return self._text(value)
        if value is None or kind is bool or kind is float:
            return value
        if kind is int:
            return value if -_INT_LIMIT < value < _INT_LIMIT else self._marker("a number that is too long")
        if kind is Decimal:
            return self._decimal(value)
        return self._object(value, depth)

    def _marker(self, why: str) -> dict[str, str]:
        if self.unread is not None:
            self.unread.append(why)
        return {UNREAD: why}

    def _text(self, text: str) -> Any:
        if self.chars + len(text) > MAX_CHARS:
            return self._marker(f"over {MAX_CHARS:,} characters")
        self.chars += len(text)
        return text if text.isascii() else text.encode(errors="backslashreplace").decode()

    def _decimal(self, number: Decimal) -> Any:
        if not number.is_finite():
            return float("nan") if number.is_nan() else float(number)
        if abs(number.adjusted()) >= MAX_NUMBER_DIGITS or len(str(number)) > 2 * MAX_NUMBER_DIGITS:
            return self._marker("a number that is too long")
        return number

    def _object(self, value: object, depth: int) -> Any:
        from execproof.producers.unwrap import Unordered, Unreadable, unwrap

        try:
            plain = unwrap(value, MAX_VALUES - self.values)
        except Unreadable as error:
            return self._marker(str(error))
        if type(plain) not in (dict, list, Unordered):
            return self.value(plain, depth + 1) if depth < MAX_DEPTH else self._marker("a cycle")
        snapshot = self._container(value, plain, depth)
        if type(plain) is Unordered and type(snapshot) is list:
            snapshot.sort(key=to_json)
        return snapshot

    def _container(self, owner: object, items: Any, depth: int) -> Any:
        identity = id(owner)
        if identity in self.open:
            return self._marker("a cycle")
        if depth >= MAX_DEPTH:
            return self._marker(f"over {MAX_DEPTH} levels deep")
        if identity in self.finished:
            self.repeated += len(items)
            if self.repeated > MAX_REPEATED_VALUES:
                return self._marker(f"over {MAX_REPEATED_VALUES:,} repeated values")
        if self.values + len(items) > MAX_VALUES:
            return self._marker(f"over {MAX_VALUES:,} values")
        self.values += len(items)
        self.open.add(identity)
        chars_before = self.chars
        try:
            copy = self._copy(items, depth + 1)
        except RecursionError:  # the caller's own stack was nearly full
            copy = self._marker("too deep for the stack")
        self.open.remove(identity)
        self.finished[identity] = owner
        if self.chars > MAX_CHARS:
            self.chars = chars_before  # its siblings may still fit
            self.values += MAX_VALUES // 8  # but the work was done, and is not repeated for ever
            return self._marker(f"over {MAX_CHARS:,} characters")
        return copy

    def _copy(self, items: Any, depth: int) -> Any:
        """The hot loop. Copying first is atomic, so another thread may go on changing the original."""
        copy = items.copy()
        chars = 0
        if type(copy) is dict:
            try:
                keys = "".join(copy)
                is_plain = keys.isascii() and {*map(type, copy)} <= {str}
            except TypeError:
                is_plain = False
            if is_plain:
                chars = len(keys)
            else:
                copy = self._with_text_keys(copy, depth)
            slots = copy.items()
        else:
            slots = enumerate(copy)
        for slot, item in slots:
            kind = type(item)
            if kind is str and item.isascii() and (size := len(item)) <= MAX_CHARS:
                chars += size
            elif kind is dict or kind is list:
                copy[slot] = self._container(item, item, depth)
            elif kind is not float and kind is not bool and item is not None:
                copy[slot] = self.value(item, depth)
        self.chars += chars
        return copy

    def _with_text_keys(self, items: dict[Any, Any], depth: int) -> dict[str, Any]:
        """Keys as text. A key that was text keeps its name; any that collides with it is numbered."""
        names = [self.value(key, depth) for key in items]
        kept = [type(key) is str and key == name for key, name in zip(items, names, strict=True)]
        taken = {name for name, keeps in zip(names, kept, strict=True) if keeps}
        counts: dict[str, int] = {}
        copy = {}
        for name, keeps, item in zip(names, kept, items.values(), strict=True):
            if not keeps:
                name = unused_name(name if type(name) is str else to_json(name).decode(), taken, counts)
                taken.add(name)
            copy[name] = item
        return copy
