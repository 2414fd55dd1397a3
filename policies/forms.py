"""Checking written data against a form.

A form is a msgspec Struct, which also gives the JSON Schema for editors. msgspec has no hook around a
field, so `tidied` and `checked` put one in the field's annotation, and `read` calls them.
"""

from collections.abc import Callable
from functools import cache
from types import UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, cast, get_args, get_origin

import msgspec

from execproof.schemas.errors import suggest

Location = tuple[str | int, ...]
QUOTE_IT = "put the whole expression in quotes or under `>-`"


class Form(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A check that spans fields goes in `__post_init__`, and raises ValueError."""


AnyForm = TypeVar("AnyForm", bound=Form)


class Misfit(Exception):
    def __init__(self, location: Location, message: str) -> None:
        super().__init__(message)
        self.location = location


def about(description: str) -> msgspec.Meta:
    return msgspec.Meta(description=description)


def tidied(tidy: Callable[[Any], Any], **schema: Any) -> msgspec.Meta:
    """`tidy` turns what was written into the field's type. `schema` tells editors what may be written."""
    return msgspec.Meta(extra={"tidy": tidy}, extra_json_schema={"as_written": schema})


def checked(holds: Callable[[Any], object], otherwise: str, **schema: Any) -> msgspec.Meta:
    """`holds` is asked once the value has the field's type. `otherwise` may quote the value as `{!r}`."""
    return msgspec.Meta(extra={"check": (holds, otherwise)}, extra_json_schema=schema)


NOT_EMPTY = checked(len, "expected at least 1 item", minItems=1)


def read(form: type[AnyForm], data: Any) -> AnyForm:
    """Raises Misfit."""
    return cast(AnyForm, _Reader(form).read(data, ()))


def json_schema(form: type[Form]) -> dict[str, Any]:
    definitions = _as_written(msgspec.json.schema(form)["$defs"])
    root = definitions.pop(form.__name__)
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **root, "$defs": definitions}


def _as_written(node: Any) -> Any:
    """msgspec gives a field's own type, whatever its Meta says; an editor needs the written one."""
    if isinstance(node, dict):
        written = node.pop("as_written", {})
        return {key: _as_written(value) for key, value in node.items()} | written
    return [_as_written(item) for item in node] if isinstance(node, list) else node


class _Reader:
    """An annotation, taken apart once for all the values that it reads."""

    def __init__(self, annotation: Any) -> None:
        kind, *notes = get_args(annotation) if get_origin(annotation) is Annotated else [annotation]
        hooks = [note.extra for note in notes if note.extra]
        self._tidiers = [hook["tidy"] for hook in hooks if "tidy" in hook]
        self._checks = [hook["check"] for hook in hooks if "check" in hook]
        self._kind, self._origin = kind, get_origin(kind)
        self._parts = [] if self._origin is Literal else [_Reader(part) for part in get_args(kind)]

    def read(self, value: Any, location: Location) -> Any:
        try:
            for tidy in self._tidiers:
                value = tidy(value)
            value = self._convert(value, location)
            for holds, otherwise in self._checks:
                if not holds(value):
                    raise ValueError(otherwise.format(value))
        except (ValueError, msgspec.ValidationError) as error:
            key = next((part for part in reversed(location) if isinstance(part, str)), "")
            raise Misfit(location, f"{key}: {error}") from None
        return value

    def _convert(self, value: Any, location: Location) -> Any:
        if self._origin in (Union, UnionType):  # a type, or None
            return None if value is None else self._parts[0].read(value, location)
        if self._origin is list:
            items = enumerate(_expect(list, value))
            return [self._parts[0].read(item, (*location, index)) for index, item in items]
        if self._origin is dict:
            entries = _expect(dict, value).items()
            return {key: self._parts[1].read(item, (*location, key)) for key, item in entries}
        if self._origin is Literal:
            choices = get_args(self._kind)
            if value not in choices:
                raise ValueError(f"expected {' or '.join(map(repr, choices))}")
            return choices[choices.index(value)]
        if issubclass(self._kind, Form):
            return _fill(self._kind, _expect(dict, value), location)
        return value if self._kind is Any else _expect(self._kind, value)


_NAMES = {str: "text", int: "a whole number", bool: "true or false", list: "a list", dict: "a mapping"}


def _expect(kind: type, value: Any) -> Any:
    try:
        return value if type(value) is kind else msgspec.convert(value, kind)
    except msgspec.ValidationError:
        problem = f"expected {_NAMES.get(kind, 'a number')}"
    if value is None:
        raise ValueError(f"{problem}, but it is blank")
    if kind is str and isinstance(value, dict):
        raise ValueError(f"YAML read ': ' as a mapping; {QUOTE_IT}")
    raise ValueError(f"{problem}; put it in quotes" if kind is str and type(value) is not list else problem)


@cache
def _fields(form: type[Form]) -> tuple[dict[str, _Reader], list[str]]:
    """Each key's reader, and the keys that are required."""
    fields = msgspec.structs.fields(form)
    return {each.name: _Reader(each.type) for each in fields}, [each.name for each in fields if each.required]


def _fill(form: type[Form], written: dict[str, Any], location: Location) -> Form:
    readers, required = _fields(form)
    for key in written:  # first, since a misspelt key is why the right one is missing
        if key not in readers:
            raise Misfit((*location, key), f"unknown key {key!r}; {suggest(key, readers)}")
    values = {key: readers[key].read(value, (*location, key)) for key, value in written.items()}
    for key in required:
        if key not in values:
            raise Misfit(location, f"{key!r} is required")
    try:
        return form(**values)
    except ValueError as error:
        raise Misfit(location, str(error)) from None
