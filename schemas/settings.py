"""Settings, from the nearest `execproof.toml` and from `EXECPROOF_*` variables, which win."""

import json
import os
import tomllib
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from execproof.schemas.errors import InputError

FILE_NAME = "execproof.toml"
_PATHS = ("home", "policies", "registered_policies")


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, hide_input_in_errors=True)

    home: Path
    kafka: str | None = Field(None, repr=False)
    clickhouse: str | None = Field(None, repr=False)
    state: str | None = Field(None, repr=False)
    policies: Path | None = None
    registered_policies: Path | None = None
    topic_prefix: str = Field("execproof", pattern=r"^[A-Za-z0-9._-]{1,200}$")
    database: str = Field("execproof", pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")
    idle_seconds: float = Field(30, gt=0)
    anchor_seconds: float = Field(60, gt=0)
    approval_seconds: float = Field(300, gt=0)
    retention_days: float | None = Field(None, gt=0)
    opa: str | None = Field(None, repr=False)
    schema_registry: str | None = Field(None, repr=False)
    otlp: str | None = Field(None, repr=False)
    channels: dict[str, dict[str, str]] = Field(default_factory=dict, repr=False)

    @field_validator("channels", mode="before")
    @classmethod
    def _from_variable(cls, value: Any) -> Any:
        return json.loads(value) if isinstance(value, str) else value

    def topic(self, name: str) -> str:
        return f"{self.topic_prefix}.{name}"


def load_settings(**overrides: Any) -> Settings:
    """Overrides that are not None win over the environment, which wins over the file."""
    here = Path.cwd()
    file = next((p / FILE_NAME for p in (here, *here.parents) if (p / FILE_NAME).is_file()), None)
    values = _read_file(file) if file else {}
    places = dict.fromkeys(values, str(file))
    for name in Settings.model_fields:
        variable = f"EXECPROOF_{name.upper()}"
        if overrides.get(name) is not None:
            values[name], places[name] = overrides[name], "argument"
        elif os.environ.get(variable):
            values[name], places[name] = os.environ[variable], variable
    if "home" not in values:
        from platformdirs import user_data_path

        values["home"] = user_data_path("execproof")
    values |= _absolute_paths(values, here)
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        raise InputError(f"{places[name]}: {name}: {first['msg']}") from None


def _absolute_paths(values: dict[str, Any], base: Path) -> dict[str, Path]:
    paths = {name: values[name] for name in _PATHS if isinstance(values.get(name), str | Path)}
    return {name: base / Path(path).expanduser() for name, path in paths.items()}


def _read_file(file: Path) -> dict[str, Any]:
    try:
        written = tomllib.loads(file.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"{file}: {error}") from None
    values: dict[str, Any] = {}
    for key, value in written.items():
        name = key.lower()
        if name not in Settings.model_fields:
            likely = get_close_matches(name.removeprefix("execproof_"), Settings.model_fields, 1)
            hint = f"did you mean {likely[0]!r}?" if likely else f"known: {', '.join(Settings.model_fields)}"
            raise InputError(f"{file}: unknown setting {key!r}; {hint}")
        if name in values:
            raise InputError(f"{file}: {name!r} is set twice, in different letter case")
        values[name] = value
    values.setdefault("home", ".execproof")
    return values | _absolute_paths(values, file.parent)
