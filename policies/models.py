"""The form of a policy file. Field descriptions reach editors through `policy check --schema`."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, time
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from execproof.schemas.findings import BUILT_IN

DURATION = re.compile(r"([1-9][0-9]{0,4})([smhd])")
_IDENTIFIER = r"[A-Za-z_][A-Za-z0-9_]*"


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _upper(value: Any) -> Any:
    return value.strip().upper() if isinstance(value, str) else value


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_source(value: Any) -> Any:
    """YAML has already turned the expressions `1` and `true` into values."""
    return str(value).lower() if isinstance(value, bool | int | float) else value


def as_moment(value: Any) -> Any:
    if isinstance(value, str):
        with suppress(ValueError):
            value = datetime.fromisoformat(value)
    if not isinstance(value, date):
        raise ValueError("expected a date such as 2030-01-31 or a time such as 2030-01-31T09:00:00Z")
    moment = value if isinstance(value, datetime) else datetime.combine(value, time())
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _check_window(window: str) -> str:
    if window not in ("trace", "session", "day") and not DURATION.fullmatch(window):
        raise ValueError("window is trace, session, day, or a duration such as 90s, 15m, 24h or 7d")
    return window


def _check_timezone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError(f"unknown timezone {name!r}; use an IANA name such as Asia/Shanghai") from None
    return name


def _check_id(policy_id: str) -> str:
    if policy_id.lower().startswith(BUILT_IN):
        raise ValueError(f"ids that begin with {BUILT_IN!r} are reserved")
    return policy_id


def _check_notice(entry: str) -> str:
    if entry.count("(") != entry.count(")"):
        raise ValueError("on_violation is cut short; YAML reads ' #' as a comment, so put it in quotes")
    return entry


_Lower = BeforeValidator(_lower)
Upper = BeforeValidator(_upper)
Source = Annotated[str, BeforeValidator(_as_source, json_schema_input_type=str | float | bool)]
Sources = Annotated[list[Source], BeforeValidator(_as_list, json_schema_input_type=str | list[str | bool])]
Prose = Annotated[str, BeforeValidator(lambda text: "" if text is None else text)]  # may be left blank
Moment = Annotated[datetime, BeforeValidator(as_moment, json_schema_input_type=date | datetime)]
Name = Annotated[str, Field(pattern=r"^\w[\w.:/ -]*$", max_length=200)]
Notices = Annotated[
    list[Annotated[str, AfterValidator(_check_notice)]],
    BeforeValidator(_as_list, json_schema_input_type=str | list[str]),
]


class Form(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class CounterForm(Form):
    name: str = Field(pattern=rf"^{_IDENTIFIER}(\.{_IDENTIFIER})*$", description="Read as context.<name>.")
    description: Prose = ""
    stage: Annotated[Literal["action", "usage"], _Lower] = Field(
        "action", description="Count tool calls, or the model calls that trace.usage() reports."
    )
    target: Source = Field("true", description="Which steps are counted.")
    add: Source = Field("1", description="The amount that a step adds.")
    per: Sources = Field([], description="One total is kept for each value of these expressions.")
    window: Annotated[str, _Lower, AfterValidator(_check_window)] = Field(
        description="trace, session, day, or a rolling duration such as 24h."
    )
    timezone: Annotated[str, AfterValidator(_check_timezone)] = Field("UTC", description="Of `window: day`.")
    count: Annotated[Literal["attempts", "successes"], _Lower] = Field(
        "attempts", description="With `successes`, a call that fails gives its amount back."
    )


class PolicyForm(Form):
    policy_id: Annotated[Name, AfterValidator(_check_id)]
    description: Prose = Field("", description="Told to the model when the policy blocks a call.")
    owner: Prose = ""
    rationale: Prose = ""
    stage: Annotated[Literal["action", "result", "instruction", "answer"], _Lower] = "action"
    mode: Annotated[Literal["inline", "shadow", "audit"], _Lower] = Field(
        "inline", description="Only inline policies block. Audit policies run in the worker."
    )
    target: Source = Field("true", description="Which steps the policy applies to.")
    conditions: Sources = Field([], description="What is true of a good step.")
    opa: str = Field("", pattern=r"^(\w+([./]\w+)*)?$", description="An OPA rule that must also be true.")
    effect: Annotated[Literal["ALLOW", "DENY", "REQUIRE_APPROVAL", "ALERT"], Upper]
    priority: int = Field(50, ge=1, le=100, strict=True, description="The highest wins `combine: priority`.")
    effective: Moment | None = Field(None, description="The policy applies from this moment.")
    expires: Moment | None = Field(None, description="The policy no longer applies from this moment.")
    on_violation: Notices = Field([], description="Whom to tell, such as alert_to_slack(#risk).")

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.effect == "ALLOW" and self.mode != "inline":
            raise ValueError(f"an ALLOW policy permits nothing in {self.mode} mode")
        if self.effect == "REQUIRE_APPROVAL" and (self.stage != "action" or self.mode == "audit"):
            raise ValueError("REQUIRE_APPROVAL needs stage action and cannot be in audit mode")
        if self.opa and self.mode == "audit":
            raise ValueError("OPA is asked by the Guard, so a policy with `opa` cannot be in audit mode")
        if self.effective and self.expires and self.expires <= self.effective:
            raise ValueError("`expires` must be later than `effective`")
        return self


class SetForm(Form):
    """An execproof policy set."""

    version: Literal[1] = Field(1, description="The version of this file format.")
    policy_set: Name = Field("default", description="The set's name. Counters belong to it.")
    description: Prose = ""
    owner: Prose = ""
    mode: Annotated[Literal["inline", "shadow"], _Lower] = Field(
        "inline", description="In shadow mode the whole set blocks nothing and records what it would block."
    )
    combine: Annotated[Literal["deny_overrides", "priority", "first_match", "majority"], _Lower] = Field(
        "deny_overrides", description="How policies that disagree are settled."
    )
    counters: list[CounterForm] = []
    policies: list[PolicyForm] = Field(min_length=1)
