"""Gives a call's arguments the types that the tool declares, before policies see them.

Servers convert: "13" reaches the tool as 13, and "yes" as true, past a policy that says `!= 13`. So text
that is JSON of the declared type is converted here, and any other mismatch is refused. Only types are
checked; ranges, patterns and required names are the server's to check, since they change no value.
"""

from contextlib import suppress
from decimal import Decimal
from typing import Any, Final

from execproof.gateway import strictjson
from execproof.gateway.mcp_messages import refuse_lookalikes
from execproof.schemas.errors import InputError

_TYPES: Final = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    Decimal: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_COMBINING: Final = frozenset({"$ref", "allOf", "anyOf", "oneOf"})
_MAX_STEPS: Final = 2_000_000  # unions inside unions multiply the work


def conformed(arguments: dict[str, Any], schema: Any, *, defaults: bool = False) -> dict[str, Any]:
    """Raises InputError, naming the argument."""
    try:
        made: dict[str, Any] = _Walk(schema, defaults).value(arguments, schema, "arguments")
    except RecursionError:
        raise InputError("the arguments are too involved to check against the tool's schema") from None
    return made


class _Walk:
    def __init__(self, root: Any, defaults: bool) -> None:
        self._root, self._defaults, self._steps = root, defaults, 0

    def value(self, value: Any, schema: Any, at: str) -> Any:
        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise RecursionError
        if not isinstance(schema, dict):
            return value
        if not _COMBINING.isdisjoint(schema):
            value = self._combined(value, schema, at)
        allowed = [schema["const"]] if "const" in schema else _listed(schema.get("enum"))
        if types := _listed(schema.get("type")) or [_TYPES[type(item)] for item in allowed]:
            value = _typed(value, types, at)
        if "const" in schema and value != schema["const"]:  # tells the members of a union apart
            raise InputError(f"{at} is not the value that the tool declares")
        if isinstance(value, dict):
            return self._object(value, schema, at)
        if isinstance(value, list):
            first = _listed(schema.get("prefixItems"))
            return [
                self.value(item, first[n] if n < len(first) else schema.get("items"), f"{at}[{n}]")
                for n, item in enumerate(value)
            ]
        return value

    def _combined(self, value: Any, schema: dict[str, Any], at: str) -> Any:
        for part in self._referred(schema.get("$ref")), *_listed(schema.get("allOf")):
            value = self.value(value, part, at)
        for choices in filter(None, (_listed(schema.get("anyOf")), _listed(schema.get("oneOf")))):
            value = self._chosen(value, choices, at)
        return value

    def _object(self, value: dict[str, Any], schema: dict[str, Any], at: str) -> dict[str, Any]:
        declared = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
        refuse_lookalikes(value, declared)
        others = schema.get("additionalProperties")
        made = {
            name: self.value(item, declared.get(name, others), f"{at}.{name[:80]}")
            for name, item in value.items()
        }
        for name, member in declared.items() if self._defaults else ():
            if isinstance(member, dict) and "default" in member:
                made.setdefault(name, member["default"])
        return made

    def _chosen(self, value: Any, choices: list[Any], at: str) -> Any:
        """A choice that takes the value as it is wins over one that converts it."""
        fitting = []
        for choice in choices:
            with suppress(InputError):
                fitting.append(self.value(value, choice, at))
        if not fitting:
            raise InputError(f"{at} has none of the types that the tool declares")
        if value in fitting:
            return value
        if any(other != fitting[0] for other in fitting) and not self._defaults:
            raise InputError(f"{at} could be converted in several ways")
        return fitting[0] if fitting.count(fitting[0]) == len(fitting) else value

    def _referred(self, reference: Any) -> Any:
        if not isinstance(reference, str) or not reference.startswith("#"):
            return None
        schema = self._root
        for name in reference.split("/")[1:]:
            name = name.replace("~1", "/").replace("~0", "~")
            schema = schema.get(name) if isinstance(schema, dict) else None
        return schema


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _typed(value: Any, types: list[Any], at: str) -> Any:
    if isinstance(value, str) and "string" not in types:
        with suppress(InputError):
            value = strictjson.parse(value.encode())
    kind = _TYPES[type(value)]
    if kind in types or (kind == "integer" and "number" in types):
        return value
    if isinstance(value, float) and "integer" in types and value.is_integer():
        return int(value)
    raise InputError(f"{at} must be of type {' or '.join(map(str, types))}")
