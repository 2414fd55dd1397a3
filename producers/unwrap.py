"""Opens one level of a well-known kind of object for `capture`, without running its subclass's code.

Only classes that hold data are opened. Anything else may be a live client, whose attributes hold
credentials and whose methods may block, so only its class is named.
"""

import math
import sys
from collections import ChainMap, UserDict, UserList, UserString, deque
from collections.abc import Callable, Iterable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from types import MappingProxyType, MemberDescriptorType, SimpleNamespace
from typing import Any

import msgspec


class Unreadable(Exception):
    """The message says what the object was, and nothing of its contents."""


class Unordered(list[Any]):
    """A set's members, to be sorted once they are plain."""


class _Hidden:
    """Stands for a field declared with `repr=False`, which is how classes keep credentials out of logs."""


def unwrap(value: Any, room: int) -> Any:
    """A scalar, or a new dict or list of the object's parts. `room` is the most parts worth building."""
    kind = type(value)
    try:
        opener = _opener(kind)  # type: ignore[arg-type, unused-ignore]
        if opener and (opener not in _SIZED or _size(value) <= room):
            return opener(value)
    except Exception:  # a half-built or odd instance; its error could quote its contents
        opener = None
    if kind is _Hidden:
        raise Unreadable("a field that its class hides")
    name = type.__repr__(kind)[8:-2]
    raise Unreadable(f"too large a {name}" if opener else f"an instance of {name}")


def _size(value: Any) -> int:
    """An empty array may still have a billion rows, each of which would become a list."""
    return len(value) if isinstance(value, range) else math.prod(max(1, side) for side in value.shape)


def _attributes(value: object) -> dict[str, Any]:
    return dict(object.__getattribute__(value, "__dict__"))


def _fields(value: object, fields: Iterable[tuple[str, object]]) -> dict[str, Any]:
    """Stored fields only: a property that shadows one is not run."""
    stored = _attributes(value) if type(value).__dictoffset__ else {}
    found: dict[str, Any] = {}
    for name, is_shown in fields:
        slot = getattr(type(value), name, None)
        if not is_shown:
            found[name] = _Hidden()
        elif type(slot) is MemberDescriptorType:
            found[name] = slot.__get__(value)
        else:
            found[name] = stored.get(name, slot)
    return found


def _dataclass(value: Any) -> dict[str, Any]:
    from dataclasses import fields

    return _fields(value, ((field.name, field.repr) for field in fields(type(value))))


def _model(value: Any) -> Any:
    declared = type(value).model_fields
    found = _fields(value, ((name, field.repr) for name, field in declared.items()))
    if type(value).__pydantic_root_model__:
        return found["root"]
    return found | (object.__getattribute__(value, "__pydantic_extra__") or {})


def _tuple(value: Any) -> Any:
    items = list(tuple.__iter__(value))
    names = getattr(type(value), "_fields", None)
    return dict(zip(names, items, strict=True)) if type(names) is tuple else items


def _bytes(value: Any) -> str:
    # As text, unlike base64, the content stays open to masking and to policies.
    return str(memoryview(value).tobytes(), "utf-8", "backslashreplace")


def _array(value: Any) -> Any:
    plain = value.astype(str).tolist() if value.dtype.kind in "mM" else value.tolist()
    return float(plain) if type(plain) is type(value) else plain  # a long double stays one


def _frame(value: Any) -> Any:
    if value.ndim == 1:
        return value.to_dict() if value.index.is_unique else value.tolist()
    return value.to_dict("records" if value.columns.is_unique else "split")


def _row(value: Any) -> Any:
    named = dict(zip(value.keys(), value, strict=True))
    return named if len(named) == len(value) else list(value)


def _range(value: range) -> list[int]:
    return list(value)


_SIZED = (_array, _frame, _range)
_BUILT_IN: list[tuple[Any, Callable[[Any], Any]]] = [
    (Enum, lambda value: _attributes(value)["_value_"]),
    (str, str.__str__),
    (int, int.__index__),
    (float, float.__float__),
    (Decimal, Decimal),
    (dict, lambda value: dict(dict.items(value))),
    (list, list.copy),
    (tuple, _tuple),
    (set, lambda value: Unordered(set.__iter__(value))),
    (frozenset, lambda value: Unordered(frozenset.__iter__(value))),
    (deque, lambda value: list(deque.__iter__(value))),
    (bytes | bytearray | memoryview, _bytes),
    (datetime, datetime.isoformat),
    (date, date.isoformat),
    (time, time.isoformat),
    (timedelta, timedelta.total_seconds),
    (complex, complex.__repr__),
    (range, _range),
    (type({}.keys()) | type({}.values()) | type({}.items()), list),
    (MappingProxyType | ChainMap, dict),
    (UserDict | UserList | UserString, lambda value: _attributes(value)["data"]),
    (SimpleNamespace, _attributes),
    (msgspec.Struct, msgspec.structs.asdict),
    (BaseException, lambda value: {"type": type(value).__name__, "args": value.args}),
]
# An instance can exist only once its library is loaded, so none is imported here.
_LIBRARIES: list[tuple[str, str, Callable[[Any], Any]]] = [
    ("pydantic.main", "BaseModel", _model),
    ("pydantic.networks", "_BaseUrl", str),
    ("pydantic_core", "Url", str),
    ("httpx", "URL", str),
    ("uuid", "UUID", str),
    ("pathlib", "PurePath", str),
    ("fractions", "Fraction", float),
    ("ipaddress", "_IPAddressBase", str),
    ("array", "array", list),
    ("sqlite3", "Row", _row),
    ("sqlalchemy.engine.row", "Row", lambda value: value._asdict()),
    ("sqlalchemy.engine.row", "RowMapping", dict),
    ("numpy", "ndarray", _array),
    ("numpy", "generic", _array),
    ("pandas", "DataFrame", _frame),
    ("pandas", "Series", _frame),
]


@lru_cache(maxsize=1024)
def _opener(kind: type) -> Callable[[Any], Any] | None:
    for base, opener in _BUILT_IN:
        if issubclass(kind, base):
            return opener
    for module, name, opener in _LIBRARIES:
        if getattr(sys.modules.get(module), name, None) in kind.__mro__:
            return opener
    if hasattr(kind, "__dataclass_fields__"):
        return _dataclass
    if declared := getattr(kind, "__attrs_attrs__", None):
        return lambda value: _fields(value, ((field.name, field.repr) for field in declared))
    return None
