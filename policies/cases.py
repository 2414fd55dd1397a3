"""Test cases for a policy set: their form, running them, and what they cover."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import msgspec
from pydantic import BeforeValidator, Field, model_validator

from execproof.policies import explain as statuses
from execproof.policies.counters import duration_of
from execproof.policies.explain import Explanation, explain
from execproof.policies.models import DURATION, Form, Moment, Upper
from execproof.policies.rehearsal import Rehearsal
from execproof.policies.sets import PolicySet, load_policies
from execproof.policies.step import ACTION_STAGE, NOT_ALLOWED, RESULT_STAGE, UNCOUNTED, USAGE_STAGE, Step
from execproof.policies.values import Doubt
from execproof.policies.yamlfile import Document, read_text, suggest
from execproof.schemas.errors import InputError
from execproof.schemas.events import ALERT, ALLOW, DENY, REQUIRE_APPROVAL
from execproof.schemas.findings import to_micros

_KINDS = ("call", "instruction", "answer", "usage")
_SEVERITY = (ALLOW, ALERT, REQUIRE_APPROVAL, DENY)


def _as_data(value: Any) -> Any:
    """YAML's dates become text, as a tool's date arguments do."""
    return msgspec.to_builtins(value, builtin_types=[Decimal])


Data = Annotated[dict[str, Any], BeforeValidator(_as_data)]


class StepForm(Form):
    call: str | None = None
    params: Data = {}
    cost: float | None = None
    result: Annotated[Any, BeforeValidator(_as_data)] = None
    fails: bool = False
    approved: bool = False
    instruction: str | None = None
    answer: str | None = None
    usage: Data | None = None
    # These four hold for the later steps of the case too.
    agent: str | None = None
    user: Data | None = None
    context: Data | None = None
    session: str | None = None
    at: Moment | None = None
    after: str | None = Field(None, pattern=f"^{DURATION.pattern}$")
    new_trace: bool = False
    repeat: int = Field(1, ge=1, le=10_000)
    counters: dict[str, Annotated[Decimal, Field(ge=0, lt=10**18)]] = {}
    opa: dict[str, bool] = {}
    expect: Annotated[Literal["ALLOW", "ALERT", "REQUIRE_APPROVAL", "DENY"] | None, Upper] = None
    fired: list[str] | None = None

    def kinds(self) -> list[str]:
        return [kind for kind in _KINDS if getattr(self, kind) is not None]

    def expects(self) -> bool:
        return self.expect is not None or self.fired is not None

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if len(self.kinds()) != (0 if getattr(self, "steps", None) else 1):
            raise ValueError("a step has exactly one of call, instruction, answer and usage; or give steps")
        return self


class CaseForm(StepForm):
    """One step, or the setting for several."""

    name: str
    steps: list[StepForm] = []

    @model_validator(mode="after")
    def _check_expectation(self) -> Self:
        if self.steps and (self.expects() or self.counters or self.opa or self.repeat > 1):
            raise ValueError("in a case with steps, expect, fired, counters, opa and repeat belong on a step")
        if not any(step.expects() for step in (self, *self.steps)):
            raise ValueError("the case checks nothing; give `expect` or `fired`")
        return self


class CasesForm(Form):
    policies: str | None = Field(None, description="The file under test; NAME.yaml for NAME.test.yaml.")
    policy_set: str | None = None
    cases: list[CaseForm] = Field(min_length=1)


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

    def assume(self, instruction: str | None, attempted: list[str], succeeded: list[str]) -> None:
        self._instruction = instruction
        self._attempted.update(attempted, succeeded)
        self._succeeded.update(succeeded)

    def play(self, form: StepForm) -> list[Explanation]:
        """The step's explanation, and its result's if it has one. Raises InputError."""
        self.prepare(form)
        step = self._step(form)
        for name, total in form.counters.items():
            if name not in self._policies.counters:
                raise InputError(f"unknown counter {name!r}; {suggest(name, list(self._policies.counters))}")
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
            if "result" in form.model_fields_set:
                returned = msgspec.structs.replace(step, stage=RESULT_STAGE, result=form.result)
                explanations.append(explain(self._policies, self._engine.rehearse(returned, answers={**form.opa})))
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


@dataclass
class Coverage:
    """A policy is covered once it has gone each way that it can go."""

    policies: PolicySet
    seen: dict[str, set[str]] = field(default_factory=dict)

    def missing(self) -> dict[str, str]:
        gaps = {}
        for policy in self.policies.policies.values():
            hit, miss = (statuses.PERMITS, statuses.WITHHOLDS)
            if policy.effect != ALLOW:
                hit, miss = statuses.FIRED, statuses.PASSED
            ways = [hit, miss] if policy.conditions or policy.form.opa else [hit]
            if unseen := [way for way in ways if way not in self.seen.get(policy.id, ())]:
                gaps[policy.id] = f"no case with the outcome {' or '.join(map(repr, unseen))}"
        return gaps

    def percent(self) -> float:
        return 100 * (1 - len(self.missing()) / len(self.policies.policies))


@dataclass
class Outcome:
    name: str
    failure: str | None  # with the file and line


def run_cases(file: Path, coverages: dict[str, Coverage], opa: str | None = None) -> Iterator[Outcome]:
    """Run one file's cases, and add what they cover to `coverages`, by the set's digest."""
    document = Document(read_text(file), str(file))
    if isinstance(document.data, dict) and isinstance(document.data.get("policies"), list):
        raise InputError(f"{file}: this is a policy set; give its cases, such as {file.stem}.test{file.suffix}")
    form = document.validate(CasesForm)
    if form.policies is None and not Path(file.stem).suffix:
        raise document.error((), "name the policy file under `policies`, or call this file NAME.test.yaml")
    policies = load_policies(file.parent / (form.policies or Path(file.stem).stem + file.suffix), form.policy_set)
    coverage = coverages.setdefault(policies.digest, Coverage(policies))
    for index, case in enumerate(form.cases):
        scenario, failure = Scenario(policies, opa), None
        if case.steps:
            scenario.prepare(case)
        for number, step in enumerate(case.steps or [case]):
            location = ("cases", index, "steps", number)
            try:
                failure = _run_step(scenario, step, coverage)
            except InputError as error:
                raise document.error(location, str(error)) from None
            if failure:
                failure = str(document.error(location, failure))
                break
        yield Outcome(case.name, failure)


def _run_step(scenario: Scenario, step: StepForm, coverage: Coverage) -> str | None:
    known = [*coverage.policies.policies, NOT_ALLOWED, UNCOUNTED]
    for name in step.fired or ():
        if name not in known:
            raise InputError(f"unknown policy {name!r}; {suggest(name, known)}")
    for _ in range(step.repeat):
        explanations = scenario.play(step)
        for outcome in (outcome for explanation in explanations for outcome in explanation.policies):
            if outcome.status == statuses.UNEVALUATED:
                return f"{outcome.policy_id} cannot be evaluated: {outcome.reason}"
            if step.expects():
                coverage.seen.setdefault(outcome.policy_id, set()).add(outcome.status)
        verdict = verdict_of(explanations)
        fired = sorted(name for explanation in explanations for name in explanation.fired)
        if step.expect not in (None, verdict):
            return f"expected {step.expect}, got {verdict}; fired: {', '.join(fired) or 'none'}"
        if step.fired is not None and sorted(step.fired) != fired:
            return f"expected {', '.join(step.fired) or 'none'} to fire; fired: {', '.join(fired) or 'none'}"
    return None
