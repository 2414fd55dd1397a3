"""Opens one level of a well-known kind of object for `capture`, without running its subclass's code.

Only classes that just hold data are opened. Anything else may be a live client, whose attributes hold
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


class _Absent:
    """Stands for a field that is not read."""

    def __init__(self, why: str) -> None:
        self.why = why


_HIDDEN = _Absent("a field that its class hides")  # `repr=False` keeps credentials out of logs


def unwrap(value: Any, room: int) -> Any:
    """A scalar, or a new dict or list of the object's parts. `room` is the most parts worth building."""
    kind = type(value)
    if kind is _Absent:
        raise Unreadable(value.why)
    try:
        opener = _opener(kind)  # type: ignore[arg-type, unused-ignore]
        if opener and (opener not in _SIZED or _size(value) <= room):
            return opener(value)
    except Exception:  # a half-built or odd instance; its error could quote its contents
        opener = None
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
            found[name] = _HIDDEN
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
    if names := value.dtype.names:
        return dict(zip(names, value.item(), strict=True)) if value.ndim == 0 else list(value)
    plain = value.astype(str).tolist() if value.dtype.kind in "mM" else value.tolist()
    return float(plain) if type(plain) is type(value) else plain  # a long double stays one


def _frame(value: Any) -> Any:
    """Rows by column name. An index that is more than row numbers, as after `groupby`, is a column too."""
    index = value.index
    if value.ndim == 1:
        if index.is_unique and (index.dtype.kind != "i" or index.name is not None or value.name is None):
            return value.to_dict()
        value = value.to_frame()
    if index.dtype.kind != "i" or any(index.names):
        value = value.reset_index(allow_duplicates=True)
    names = list(value.columns)
    return [_named(names, row) for row in value.itertuples(index=False, name=None)]


def _named(names: Iterable[Any], items: Iterable[Any]) -> dict[Any, Any]:
    """A row. A join may give two columns one name; the later gets a prefix, so its name still tells."""
    row: dict[Any, Any] = {}
    for number, (name, item) in enumerate(zip(names, items, strict=True), 1):
        row[f"#{number} {name}" if name in row else name] = item
    return row


def _entity(value: Any) -> dict[str, Any]:
    """An ORM object's columns, and the related objects that are loaded. Nothing is fetched."""
    stored = _attributes(value)
    state = stored["_sa_instance_state"]
    missing = _Absent("a column that is not loaded") if state.has_identity else None
    columns = {column.key: stored.get(column.key, missing) for column in state.mapper.column_attrs}
    return columns | {link.key: stored[link.key] for link in state.mapper.relationships if link.key in stored}


def _record(value: Any) -> dict[str, Any]:
    stored = _attributes(value)
    if not stored or any(name.startswith("_") for name in stored):
        raise ValueError("not a plain record")
    return stored


def _is_record(kind: type) -> bool:
    """Whether the class has nothing but attributes: one with methods of its own may be a client."""
    return all(
        "__dict__" in vars(base) or base.__base__ is not object for base in kind.__mro__[:-1]
    ) and not any(
        callable(member) and (name == "__call__" or not name.startswith(("__", "to_", "as_")))
        for base in kind.__mro__
        for name, member in vars(base).items()
    )


def _listed(value: Any) -> list[Any]:
    return list(value)


_SIZED = (_array, _frame, _listed)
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
    (datetime, lambda value: None if type(value).__name__ == "NaTType" else datetime.isoformat(value)),
    (date, date.isoformat),
    (time, time.isoformat),
    (timedelta, timedelta.total_seconds),
    (complex, complex.__repr__),
    (range, _listed),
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
    ("sqlite3", "Row", lambda value: _named(value.keys(), value)),
    ("sqlalchemy.engine.row", "Row", lambda value: _named(value._fields, value)),
    ("sqlalchemy.engine.row", "RowMapping", dict),
    ("numpy", "ndarray", _array),
    ("numpy", "generic", _array),
    ("pandas", "DataFrame", _frame),
    ("pandas", "Series", _frame),
    ("pandas", "Index", _listed),
    ("pandas.api.extensions", "ExtensionArray", _listed),
    ("pandas.api.typing", "NAType", lambda value: None),
    ("pandas", "Period", str),
    ("pandas", "Interval", str),
    ("httpx", "Headers", dict),
    ("requests.structures", "CaseInsensitiveDict", dict),
]


@lru_cache(maxsize=1024)
def _opener(kind: type) -> Callable[[Any], Any] | None:
    for base, opener in _BUILT_IN:
        if issubclass(kind, base):
            return opener
    if hasattr(kind, "_sa_class_manager"):
        return _entity
    for module, name, opener in _LIBRARIES:
        if getattr(sys.modules.get(module), name, None) in kind.__mro__:
            return opener
    if hasattr(kind, "__dataclass_fields__"):
        return _dataclass
    if declared := getattr(kind, "__attrs_attrs__", None):
        return lambda value: _fields(value, ((field.name, field.repr) for field in declared))
    return _record if _is_record(kind) else None
