"""Test cases for a policy set: their form, running them, and what they cover."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from execproof.policies import explain as statuses
from execproof.policies.forms import NOT_EMPTY, Form
from execproof.policies.scenario import Scenario, StepForm, verdict_of
from execproof.policies.sets import PolicySet, is_test_file, load_policies, yaml_files
from execproof.policies.step import NOT_ALLOWED, UNCOUNTED
from execproof.policies.yamlfile import Document, read_text
from execproof.schemas.errors import InputError, suggest
from execproof.schemas.events import ALLOW


class CaseForm(StepForm, frozen=True, kw_only=True):
    """One step, or the setting for several."""

    name: str
    steps: list[StepForm] = []

    def __post_init__(self) -> None:
        if not self.steps:
            super().__post_init__()
        elif self.kinds():
            raise ValueError(f"in a case with steps, {self.kinds()[0]} belongs on a step")
        if self.steps and (self.expects() or self.counters or self.opa or self.repeat > 1):
            raise ValueError("in a case with steps, expect, fired, counters, opa and repeat belong on a step")
        if not (self.expects() or any(step.expects() for step in self.steps)):
            raise ValueError("the case checks nothing; give `expect` or `fired`")


class CasesForm(Form, frozen=True, kw_only=True):
    policies: str | None = None  # the file under test; NAME.yaml for NAME.test.yaml
    policy_set: str | None = None
    cases: Annotated[list[CaseForm], NOT_EMPTY]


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


def case_files(path: Path) -> list[Path]:
    """A folder's test files; for a policy file NAME.yaml, the NAME.test.yaml beside it."""
    if not path.is_dir():
        beside = path.with_name(f"{path.stem}.test{path.suffix}")
        return [beside if beside.exists() else path]
    files = [file for file in yaml_files(path) if is_test_file(file)]
    if not files:
        raise InputError(f"{path}: the folder holds no test file (NAME.test.yaml)")
    return files


def run_cases(file: Path, coverages: dict[str, Coverage], opa: str | None = None) -> Iterator[Outcome]:
    """Run one file's cases, and add what they cover to `coverages`, by the set's digest."""
    document = Document(read_text(file), str(file))
    if isinstance(document.data, dict) and isinstance(document.data.get("policies"), list):
        raise InputError(
            f"{file}: this is a policy set; give its cases, such as {file.stem}.test{file.suffix}"
        )
    form = document.validate(CasesForm)
    if form.policies is None and not Path(file.stem).suffix:
        raise document.error((), "name the policy file under `policies`, or call this file NAME.test.yaml")
    policies = load_policies(
        file.parent / (form.policies or Path(file.stem).stem + file.suffix), form.policy_set
    )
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
