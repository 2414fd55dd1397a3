"""Reading a YAML file into a form, with every refusal naming its line."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from execproof.policies.forms import QUOTE_IT, AnyForm, Location, Misfit, read
from execproof.schemas.errors import InputError, pasting_hint

MAX_FILE_BYTES = 4 << 20
MAX_DEPTH = 32
MAX_EXPANDED_BYTES = 4 * MAX_FILE_BYTES  # with every alias written out


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path}: the file is over the limit of {MAX_FILE_BYTES >> 20} MiB")
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: the file is not UTF-8; save it as UTF-8") from None


class Document:
    """Built from the parser's events, since PyYAML's loaders keep no lines and accept repeated keys."""

    def __init__(self, text: str, place: str) -> None:
        self.place = place
        self._lines: dict[Location, int] = {}
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._size = 0
        self._scalars = yaml.SafeLoader("")
        if len(text) > MAX_FILE_BYTES:
            raise InputError(f"{place}: the file is over the limit of {MAX_FILE_BYTES >> 20} MiB")
        try:
            self.data = self._read(yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            written = "".join(text.split("\n")[line - 1 : line])
            odd_spaces = {"\t", "\xa0"} & set(written)
            hint = "; indent and separate with plain spaces" if odd_spaces else pasting_hint(text, line)
            raise InputError(f"{place}:{line}: not valid YAML: {error.problem}{hint}") from None
        except (yaml.YAMLError, UnicodeError):
            raise InputError(f"{place}: not valid YAML: the file holds a control character") from None

    def line(self, location: Location) -> int:
        while location and location not in self._lines:
            location = location[:-1]
        return self._lines.get(location, 1)

    def error(self, location: Location, message: str) -> InputError:
        return InputError(f"{self.place}:{self.line(location)}: {message}")

    def validate(self, form: type[AnyForm]) -> AnyForm:
        if not isinstance(self.data, dict):
            problem = "the file is empty" if self.data is None else "the file is not a mapping"
            raise self.error((), f"{problem}; expected the keys {', '.join(form.__struct_fields__)}")
        try:
            return read(form, self.data)
        except Misfit as misfit:
            raise self.error(misfit.location, str(misfit)) from None

    def _read(self, events: Iterator[Any]) -> Any:
        documents = []
        for event in events:
            if isinstance(event, yaml.DocumentStartEvent):
                documents.append(self._node(next(events), events, ()))
                if len(documents) > 1 and documents.pop() is not None:
                    raise self._refuse(event, "a file holds one YAML document")
        return documents[0] if documents else None

    def _refuse(self, event: Any, message: str) -> InputError:
        return InputError(f"{self.place}:{_line_of(event)}: {message}")

    def _node(self, event: Any, events: Iterator[Any], location: Location) -> Any:
        self._lines.setdefault(location, _line_of(event))
        before = self._size
        self._size += 8
        value: Any
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._refuse(event, f"*{event.anchor} names no earlier anchor")
            value, size = self._anchors[event.anchor]
            self._size += size
            if self._size > MAX_EXPANDED_BYTES:
                raise self._refuse(event, f"aliases expand the file past {MAX_EXPANDED_BYTES >> 20} MiB")
            return value
        if event.tag:
            raise self._refuse(event, f"YAML reads a leading '!' as a tag; {QUOTE_IT}")
        if len(location) > MAX_DEPTH:
            raise self._refuse(event, f"nesting is limited to {MAX_DEPTH} levels")
        if isinstance(event, yaml.ScalarEvent):
            self._size += len(event.value)
            value = self._scalar(event)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = []
            while not isinstance(item := next(events), yaml.SequenceEndEvent):
                value.append(self._node(item, events, (*location, len(value))))
        else:
            value = self._mapping(events, location)
        if event.anchor:
            self._anchors[event.anchor] = value, self._size - before
        return value

    def _scalar(self, event: Any) -> Any:
        tag = self._scalars.resolve(yaml.ScalarNode, event.value, event.implicit)
        kind = tag.rpartition(":")[2]
        # As in YAML 1.2, `yes`, `no`, `on` and `off` are text.
        if kind not in ("null", "int", "float", "timestamp") and (
            kind != "bool" or event.value.lower() not in ("true", "false")
        ):
            return event.value
        try:
            return self._scalars.yaml_constructors[tag](self._scalars, yaml.ScalarNode(tag, event.value))
        except ValueError:
            raise self._refuse(event, f"{event.value[:40]!r} is not a valid {kind}") from None

    def _mapping(self, events: Iterator[Any], location: Location) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        while not isinstance(key := next(events), yaml.MappingEndEvent):
            if not isinstance(key, yaml.ScalarEvent):
                raise self._refuse(key, "a key must be plain text")
            if key.value in mapping:
                first = self.line((*location, key.value))
                raise self._refuse(key, f"the key {key.value!r} is repeated; it is first on line {first}")
            self._lines[(*location, key.value)] = _line_of(key)
            self._size += len(key.value)
            mapping[key.value] = self._node(next(events), events, (*location, key.value))
        merged = mapping.pop("<<", [])
        for defaults in merged if isinstance(merged, list) else [merged]:
            if not isinstance(defaults, dict):
                raise self.error((*location, "<<"), "'<<' takes a mapping or a list of mappings")
            mapping = defaults | mapping
        return mapping


def _line_of(event: Any) -> int:
    return int(event.start_mark.line) + 1
