"""Settings, from the nearest `execproof.toml` and from `EXECPROOF_*` variables, which win."""

import os
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any

import msgspec

from execproof.schemas.errors import InputError, pasting_hint, suggest

FILE_NAME = "execproof.toml"
_PATHS = ("home", "policies", "registered_policies")

Positive = Annotated[float, msgspec.Meta(gt=0, le=1e9)]


@dataclass(frozen=True)
class Settings:
    """Addresses may hold passwords, so they stay out of `repr`."""

    home: Path
    kafka: str | None = field(default=None, repr=False)
    clickhouse: str | None = field(default=None, repr=False)
    state: str | None = field(default=None, repr=False)
    policies: Path | None = None
    registered_policies: Path | None = None
    topic_prefix: Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9._-]{1,200}\Z")] = "execproof"
    database: Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z_][A-Za-z0-9_]*\Z")] = "execproof"
    idle_seconds: Positive = 30
    anchor_seconds: Positive = 60
    approval_seconds: Positive = 300
    retention_days: Positive | None = None
    opa: str | None = field(default=None, repr=False)
    schema_registry: str | None = field(default=None, repr=False)
    otlp: str | None = field(default=None, repr=False)
    channels: dict[str, dict[str, str]] = field(default_factory=dict, repr=False)

    def topic(self, name: str) -> str:
        return f"{self.topic_prefix}.{name}"


_TYPES: dict[str, Any] = {each.name: each.type for each in fields(Settings)}


def load_settings(**overrides: Any) -> Settings:
    """Overrides that are not None win over the environment, which wins over the file."""
    here = Path.cwd()
    file = next((p / FILE_NAME for p in (here, *here.parents) if (p / FILE_NAME).is_file()), None)
    values = _read_file(file) if file else {}
    for name in _TYPES:
        variable = f"EXECPROOF_{name.upper()}"
        if overrides.get(name) is not None:
            values[name] = _check(name, overrides[name], "argument", here)
        elif text := os.environ.get(variable, "").strip():
            values[name] = _check(name, text, variable, here)
    if "home" not in values:
        from platformdirs import user_data_path

        values["home"] = user_data_path("execproof")
    return Settings(**values)


def _check(name: str, value: Any, place: str, base: Path) -> Any:
    if name in _PATHS and value == "":
        raise InputError(f"{place}: {name}: expected a path, but it is blank")
    try:
        if name in _PATHS:
            return base / Path(value).expanduser()
        if name == "channels" and isinstance(value, str):
            value = msgspec.json.decode(value)
        return msgspec.convert(value, _TYPES[name], strict=False)
    except (TypeError, RuntimeError, msgspec.MsgspecError) as error:
        raise InputError(f"{place}: {name}: {'expected a path' if name in _PATHS else error}") from None


def _read_file(file: Path) -> dict[str, Any]:
    import tomllib

    try:
        text = file.read_text("utf-8-sig")
        written = tomllib.loads(text)
    except UnicodeDecodeError:
        raise InputError(f"{file}: not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"{file}: {error}{pasting_hint(text, len(text))}") from None
    values: dict[str, Any] = {}
    for key, value in written.items():
        name = key.lower()
        if name not in _TYPES:
            hint = suggest(name.removeprefix("execproof_"), _TYPES)
            raise InputError(f"{file}: unknown setting {key!r}; {hint}")
        if name in values:
            raise InputError(f"{file}: {name!r} is set twice, in different letter case")
        values[name] = _check(name, value, str(file), file.parent)
    return {"home": file.parent / ".execproof"} | values
