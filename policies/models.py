"""The form of a policy file. Field descriptions reach editors through `policy check --schema`."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, time
from typing import Annotated, Any, Literal

import msgspec

from execproof.policies.forms import NOT_EMPTY, Form, about, checked, tidied
from execproof.schemas.findings import BUILT_IN

DURATION = re.compile(r"([1-9][0-9]{0,4})([smhd])")
_IDENTIFIER = r"[A-Za-z_][A-Za-z0-9_]*"
# Unicode's `\w`. Python's own leaves out marks, which Hindi and Thai need. An unassigned character
# (Cn) may be a letter to the later Python that recorded the name.
_WORD_CATEGORIES = ("L", "M", "Nd", "Nl", "Pc", "Cn")
_OTHER_WORD = r"[\u200c\u200d\u24b6-\u24e9\U0001f130-\U0001f149\U0001f150-\U0001f169\U0001f170-\U0001f189]"


def _as_letter(character: re.Match[str]) -> str:
    from unicodedata import category

    in_word = category(character[0]).startswith(_WORD_CATEGORIES) or re.match(_OTHER_WORD, character[0])
    return "\xe9" if in_word else "?"


def matching(pattern: str, expected: str) -> msgspec.Meta:
    def holds(text: str) -> object:
        return re.fullmatch(pattern, text if text.isascii() else re.sub(r"[^\0-\x7f]", _as_letter, text))

    return checked(holds, f"expected {expected}", pattern=f"^{pattern}$")


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_source(value: Any) -> Any:
    """YAML has already turned the expressions `1` and `true` into values."""
    return str(value).lower() if isinstance(value, bool | int | float) else value


def as_moment(value: Any) -> datetime:
    if isinstance(value, str):
        with suppress(ValueError):
            value = datetime.fromisoformat(value)
    if not isinstance(value, date):
        raise ValueError("expected a date such as 2030-01-31 or a time such as 2030-01-31T09:00:00Z")
    moment = value if isinstance(value, datetime) else datetime.combine(value, time())
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _is_timezone(name: str) -> bool:
    from zoneinfo import ZoneInfo

    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        return False
    return True


def between(least: int, most: int) -> msgspec.Meta:
    return checked(lambda n: least <= n <= most, f"expected {least} to {most:,}", minimum=least, maximum=most)


_LOWER = tidied(lambda value: value.strip().lower() if isinstance(value, str) else value)
_UPPER = tidied(lambda value: value.strip().upper() if isinstance(value, str) else value)
_ONE_OR_MANY = tidied(_as_list, type=["string", "array"])

Effect = Annotated[Literal["ALLOW", "DENY", "REQUIRE_APPROVAL", "ALERT"], _UPPER]
Moment = Annotated[datetime, tidied(as_moment, anyOf=[{"format": "date"}, {"format": "date-time"}])]
_Source = Annotated[str, tidied(_as_source, type=["string", "number", "boolean"])]
_Sources = Annotated[list[_Source], _ONE_OR_MANY]
_Prose = Annotated[str, tidied(lambda text: "" if text is None else text)]  # may be left blank
_Name = Annotated[
    str,
    matching(r"\w[\w.:/ -]*", "letters, digits and _, and after the first also spaces and . : / -"),
    checked(lambda name: len(name) <= 200, "expected at most 200 characters", maxLength=200),
]
_PolicyId = Annotated[
    _Name,
    checked(lambda name: not name.lower().startswith(BUILT_IN), f"the prefix {BUILT_IN!r} is reserved"),
]
_CounterName = Annotated[
    str, matching(rf"{_IDENTIFIER}(\.{_IDENTIFIER})*", "a name such as user.refunded_today")
]
_Window = Annotated[
    str,
    _LOWER,
    checked(
        lambda window: window in ("trace", "session", "day") or DURATION.fullmatch(window),
        "expected trace, session, day, or a duration such as 90s, 15m, 24h or 7d",
    ),
]
_Timezone = Annotated[
    str, checked(_is_timezone, "unknown timezone {!r}; use an IANA name such as Asia/Shanghai")
]
_OpaRule = Annotated[str, matching(r"(\w+([./]\w+)*)?", "a rule's path, such as treasury/allow")]
_Notice = Annotated[
    str,
    checked(
        lambda entry: entry.count("(") == entry.count(")"),
        "it is cut short; YAML reads ' #' as a comment, so put it in quotes",
    ),
]


class CounterForm(Form, frozen=True, kw_only=True):
    """A running total that policies can read."""

    name: Annotated[_CounterName, about("Read as context.<name>.")]
    description: _Prose = ""
    stage: Annotated[
        Literal["action", "usage"],
        _LOWER,
        about("Count tool calls, or the model calls that trace.usage() reports."),
    ] = "action"
    target: Annotated[_Source, about("Which steps are counted.")] = "true"
    add: Annotated[_Source, about("The amount that a step adds.")] = "1"
    per: Annotated[_Sources, about("One total is kept for each value of these expressions.")] = []
    window: Annotated[_Window, about("trace, session, day, or a rolling duration such as 24h.")]
    timezone: Annotated[_Timezone, about("Of `window: day`.")] = "UTC"
    count: Annotated[
        Literal["attempts", "successes"],
        _LOWER,
        about("With `successes`, a call that fails gives its amount back."),
    ] = "attempts"


class PolicyForm(Form, frozen=True, kw_only=True):
    """One rule."""

    policy_id: _PolicyId
    description: Annotated[_Prose, about("Told to the model when the policy blocks a call.")] = ""
    owner: _Prose = ""
    rationale: _Prose = ""
    stage: Annotated[Literal["action", "result", "instruction", "answer"], _LOWER] = "action"
    mode: Annotated[
        Literal["inline", "shadow", "audit"],
        _LOWER,
        about("Only inline policies block. Audit policies run in the worker."),
    ] = "inline"
    target: Annotated[_Source, about("Which steps the policy applies to.")] = "true"
    conditions: Annotated[_Sources, about("What is true of a good step.")] = []
    opa: Annotated[_OpaRule, about("An OPA rule that must also be true.")] = ""
    effect: Effect
    priority: Annotated[int, between(1, 100), about("The highest wins `combine: priority`.")] = 50
    effective: Annotated[Moment | None, about("The policy applies from this moment.")] = None
    expires: Annotated[Moment | None, about("The policy no longer applies from this moment.")] = None
    on_violation: Annotated[
        list[_Notice], _ONE_OR_MANY, about("Whom to tell, such as alert_to_slack(#risk).")
    ] = []

    def __post_init__(self) -> None:
        if self.effect == "ALLOW" and self.mode != "inline":
            raise ValueError(f"an ALLOW policy permits nothing in {self.mode} mode")
        if self.effect == "REQUIRE_APPROVAL" and (self.stage != "action" or self.mode == "audit"):
            raise ValueError("REQUIRE_APPROVAL needs stage action and cannot be in audit mode")
        if self.opa and self.mode == "audit":
            raise ValueError("OPA is asked by the Guard, so a policy with `opa` cannot be in audit mode")
        if self.effective and self.expires and self.expires <= self.effective:
            raise ValueError("`expires` must be later than `effective`")


class SetForm(Form, frozen=True, kw_only=True):
    """An execproof policy set."""

    version: Annotated[Literal[1], about("The version of this file format.")] = 1
    policy_set: Annotated[_Name, about("The set's name. Counters belong to it.")] = "default"
    description: _Prose = ""
    owner: _Prose = ""
    mode: Annotated[
        Literal["inline", "shadow"],
        _LOWER,
        about("In shadow mode the whole set blocks nothing and records what it would block."),
    ] = "inline"
    combine: Annotated[
        Literal["deny_overrides", "priority", "first_match", "majority"],
        _LOWER,
        about("How policies that disagree are settled."),
    ] = "deny_overrides"
    counters: list[CounterForm] = []
    policies: Annotated[list[PolicyForm], NOT_EMPTY]
