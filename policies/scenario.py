"""Made-up steps, played against a policy set and scratch counters."""

import time
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal
from typing import Annotated, Any

import msgspec

from execproof.policies.counters import duration_of
from execproof.policies.explain import Explanation, explain
from execproof.policies.forms import Form, Misfit, checked, read, tidied
from execproof.policies.models import Effect, Moment, between
from execproof.policies.rehearsal import Rehearsal
from execproof.policies.sets import PolicySet
from execproof.policies.step import ACTION_STAGE, RESULT_STAGE, USAGE_STAGE, Step
from execproof.policies.values import Doubt
from execproof.schemas.errors import InputError, suggest
from execproof.schemas.events import ALERT, ALLOW, DENY, REQUIRE_APPROVAL
from execproof.schemas.findings import to_micros

_KINDS = ("call", "instruction", "answer", "usage")
_SEVERITY = (ALLOW, ALERT, REQUIRE_APPROVAL, DENY)
_FLAGS = {
    **dict.fromkeys(["true", "t", "yes", "y", "on", "1", "1.0"], True),
    **dict.fromkeys(["false", "f", "no", "n", "off", "0", "0.0"], False),
}


def _as_data(value: Any) -> Any:
    """YAML's dates become text, as a tool's date arguments do."""
    return msgspec.to_builtins(value, builtin_types=[Decimal])


def _as_number(value: Any) -> Any:
    """YAML leaves `1e3` as text."""
    with suppress(TypeError, ValueError, OverflowError):
        value = float(value)
        return int(value) if value.is_integer() else value
    return value


def _as_flag(value: Any) -> Any:
    return _FLAGS.get(str(value).lower(), value)


_Data = Annotated[dict[str, Any], tidied(_as_data)]
_Flag = Annotated[bool, tidied(_as_flag)]
_Total = Annotated[Decimal, checked(lambda n: n.is_finite() and 0 <= n < 10**18, "expected 0 to 10^18")]


class StepForm(Form, frozen=True, kw_only=True):
    call: str | None = None
    params: _Data = {}
    cost: Annotated[float | None, tidied(_as_number)] = None
    result: Annotated[Any, tidied(_as_data)] = msgspec.UNSET
    fails: _Flag = False
    approved: _Flag = False
    instruction: str | None = None
    answer: str | None = None
    usage: _Data | None = None
    # These four hold for the later steps of the case too.
    agent: str | None = None
    user: _Data | None = None
    context: _Data | None = None
    session: str | None = None
    at: Moment | None = None
    after: Annotated[str, checked(duration_of, "expected a duration such as 90s, 15m, 24h or 7d")] | None = (
        None
    )
    new_trace: _Flag = False
    repeat: Annotated[int, tidied(_as_number), between(1, 10_000)] = 1
    counters: dict[str, _Total] = {}
    opa: dict[str, _Flag] = {}
    expect: Effect | None = None
    fired: list[str] | None = None

    def kinds(self) -> list[str]:
        return [kind for kind in _KINDS if getattr(self, kind) is not None]

    def expects(self) -> bool:
        return self.expect is not None or self.fired is not None

    def __post_init__(self) -> None:
        if len(self.kinds()) != 1:
            raise ValueError("a step has exactly one of call, instruction, answer and usage; or give steps")


class Scenario:
    """One agent's steps, played against scratch counters."""

    def __init__(self, policies: PolicySet, opa: str | None = None) -> None:
        self._policies = policies
        self._engine = Rehearsal(policies, opa)
        self._setting: dict[str, Any] = {"agent": "agent", "user": None, "context": {}, "session": None}
        self._now = time.time_ns() // 1000
        self._trace = 0
        self._attempted: set[str] = set()
        self._succeeded: set[str] = set()
        self._instruction: str | None = None

    def prepare(self, form: StepForm) -> None:
        """Take over the step's user, context, clock and trace."""
        self._setting |= {name: value for name in self._setting if (value := getattr(form, name)) is not None}
        self._now = (to_micros(form.at) if form.at else self._now) + duration_of(form.after or "")
        if form.new_trace:
            self._trace, self._attempted, self._succeeded = self._trace + 1, set(), set()
            self._instruction = None

    def assume(self, instruction: str | None, attempted: Iterable[str], succeeded: Iterable[str]) -> None:
        self._instruction = instruction
        self._succeeded.update(succeeded)
        self._attempted.update(attempted, self._succeeded)

    def play(self, form: StepForm) -> list[Explanation]:
        """The step's explanation, and its result's if it has one. Raises InputError."""
        self.prepare(form)
        step = self._step(form)
        for name, total in form.counters.items():
            if name not in self._policies.counters:
                raise InputError(f"unknown counter {name!r}; {suggest(name, self._policies.counters)}")
            try:
                self._engine.set_total(step, name, total)
            except Doubt as doubt:
                raise InputError(f"the counter {name} cannot be set: {doubt}") from None
        rehearsed = self._engine.rehearse(step, approved=form.approved, answers={**form.opa})
        explanations = [explain(self._policies, rehearsed)]
        if rehearsed.decision.blocked:
            return explanations
        if form.instruction is not None:
            self._instruction = form.instruction
        if form.call is not None:
            self._attempted.add(form.call)
            self._engine.ran(step, "attempted")
            if form.result is not msgspec.UNSET:
                returned = msgspec.structs.replace(step, stage=RESULT_STAGE, result=form.result)
                explanations.append(
                    explain(self._policies, self._engine.rehearse(returned, answers={**form.opa}))
                )
            self._engine.finished(step, rehearsed.decision, not form.fails)
            if not form.fails:
                self._succeeded.add(form.call)
                self._engine.ran(step, "succeeded")
        return explanations

    def _step(self, form: StepForm) -> Step:
        (kind,) = form.kinds()
        user, context = self._setting["user"], self._setting["context"]
        return Step(
            stage=ACTION_STAGE if kind == "call" else kind,
            tool=form.call or "",
            params=form.params,
            agent=self._setting["agent"],
            context=context if user is None else context | {"user": user},
            session=self._setting["session"],
            trace_id=str(self._trace),
            now=self._now,
            last_instruction=self._instruction,
            attempted=self._attempted,
            succeeded=self._succeeded,
            text=None if kind in ("call", USAGE_STAGE) else getattr(form, kind),
            cost=form.cost,
            usage=form.usage,
        )


def verdict_of(explanations: list[Explanation]) -> str:
    return max((explanation.verdict for explanation in explanations), key=_SEVERITY.index)


def explain_step(
    policies: PolicySet,
    step: dict[str, Any],
    last_instruction: str | None = None,
    attempted: Iterable[str] = (),
    succeeded: Iterable[str] = (),
    opa: str | None = None,
) -> list[Explanation]:
    """Judge one step, given in the keys of StepForm. Raises InputError."""
    try:
        form = read(StepForm, step)
    except Misfit as misfit:
        raise InputError(str(misfit)) from None
    scenario = Scenario(policies, opa)
    scenario.assume(last_instruction, attempted, succeeded)
    return scenario.play(form)
