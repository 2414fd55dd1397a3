"""A digest of all that a call's arguments hold, so that an approval covers exactly them.

A snapshot is not enough: it leaves out secrets, the attributes of ordinary objects, and classes.
Pickle's bytes would not do either, since they differ between equal values.
"""

from contextlib import suppress
from hashlib import sha256
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, Final

MAX_PARTS: Final = 4_000_000

_SCALARS: Final = (type(None), bool, float, str, bytes)


class Binding:
    """`digest` is equal for equal arguments in any process, unless `local` names a class.

    An object of that class, such as a connection, has no state that can be read. Only its identity
    is bound, and only for the call with this id, which keeps the object alive.
    """

    def __init__(self, params: Any, call_id: str) -> None:
        """Raises ValueError if the arguments are too large or deep, or change while they are read."""
        self.local = ""
        self._call_id = call_id
        self._seen: dict[int, tuple[object, bytes]] = {}  # holds the objects, so that no id is reused
        try:
            self.digest = self._digest(params).hex()
        except RuntimeError:
            raise ValueError("its arguments are too deep, or are changing") from None

    def _digest(self, value: Any) -> bytes:
        if type(value) in _SCALARS or type(value) is int:
            return sha256(ascii(hex(value).split() if type(value) is int else value).encode()).digest()
        if id(value) not in self._seen:
            if len(self._seen) > MAX_PARTS:
                raise ValueError("its arguments are too large")
            self._seen[id(value)] = value, sha256(b"cycle %d" % len(self._seen)).digest()
            self._seen[id(value)] = value, sha256(b"".join(self._parts(value))).digest()
        return self._seen[id(value)][1]

    def _parts(self, value: Any) -> list[bytes]:
        kind = type(value)
        if kind is list or kind is tuple:  # alike, for a caller that kept its arguments as JSON
            return [b"(", *map(self._digest, value)]
        if kind is dict or kind is set or kind is frozenset:
            return [b"{", *sorted(map(self._digest, value.items() if kind is dict else value))]
        if kind is ModuleType:
            return [b"module ", self._digest(value.__name__)]
        if issubclass(kind, type | FunctionType | BuiltinFunctionType) and "<" not in value.__qualname__:
            owner = getattr(value, "__self__", None) if kind is BuiltinFunctionType else None
            return [b"name ", self._digest((value.__module__, value.__qualname__, owner))]
        if issubclass(kind, type):
            return [b"class ", self._digest((value.__module__, value.__qualname__))]
        return [b"object ", self._digest(kind), self._digest(self._state(value))]

    def _state(self, value: Any) -> Any:
        with suppress(Exception):
            reduced = value.__reduce_ex__(4)
            if isinstance(reduced, str):
                return reduced
            return [*reduced[:3], *(list(items or ()) for items in reduced[3:5])]
        self.local = self.local or type(value).__qualname__
        attributes = None
        with suppress(TypeError):
            attributes = object.__getstate__(value)
        return self._call_id, id(value), attributes
