"""Why a step got its verdict: each policy that applied, and the values that it read."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from execproof.policies.expressions import Expression
from execproof.policies.judging import AS_RECORDED
from execproof.policies.recorded import Detail, Writer
from execproof.policies.rehearsal import Rehearsed
from execproof.policies.replay import Lookup, TraceReplay
from execproof.policies.rules import Policy
from execproof.policies.scope import Scope
from execproof.policies.sets import PolicySet
from execproof.policies.values import Doubt, Unknown
from execproof.schemas.events import ALLOW, Event

FIRED, PASSED, PERMITS, UNEVALUATED = "fired", "passed", "permits", "not evaluable"
WITHHOLDS, NOT_TARGETED, NOT_IN_FORCE = "does not permit", "not targeted", "not in force"
OVERRULED = "overruled or approved"


class Evaluation(msgspec.Struct):
    role: str  # "target" or "condition"
    source: str
    outcome: str  # "true", "false", or "in doubt: ..." with the reason
    values: dict[str, Any]  # by field


class PolicyOutcome(msgspec.Struct):
    policy_id: str
    effect: str
    mode: str
    line: int
    status: str
    reason: str
    evaluations: list[Evaluation]


class Explanation(msgspec.Struct):
    stage: str
    verdict: str
    blocked: bool
    message: str
    fired: list[str]
    policies: list[PolicyOutcome]  # without those that the tool's name rules out


def explain(policies: PolicySet, rehearsed: Rehearsed) -> Explanation:
    """Call it before the step is added to its trace's history."""
    scope, decision = rehearsed.scope, rehearsed.decision
    plan = policies.plan(scope.step.stage, scope.step.tool)
    outcomes = [_outcome(policies, policy, scope, rehearsed.fired) for policy in plan.policies()]
    return Explanation(
        scope.step.stage, decision.verdict, decision.blocked, decision.message, [*rehearsed.fired], outcomes
    )


def explain_recorded(events: Sequence[Event], policies: PolicySet) -> list[PolicyOutcome]:
    """For the last of a trace's events, on its values as stored. `policies` need not have decided it."""
    replay = _Inspection(policies, events[-1] if events else None)
    for event in events:
        replay.feed(event, {policies.digest: policies}.get, [policies])
    return replay.outcomes


class _Inspection(TraceReplay):
    """Explains one event in the scopes that judged it, before the trace's history moves on."""

    def __init__(self, policies: PolicySet, wanted: Event | None) -> None:
        super().__init__()
        self.outcomes: list[PolicyOutcome] = []
        self._policies, self._wanted = policies, wanted
        self._scopes: list[Scope] = []  # of the inline verdict first, of the audit last

    def _judged_in(self, scope: Scope) -> None:
        self._scopes.append(scope)

    def _examine(
        self, event: Event, detail: Detail, writer: Writer, sets: Lookup, audit: Sequence[PolicySet]
    ) -> None:
        self._scopes = []
        super()._examine(event, detail, writer, sets, audit)
        if event is self._wanted:
            step, _ = self._trace.step(writer, event, detail, True)
            plan, scopes = self._policies.plan(step.stage, step.tool), self._scopes or [Scope(step)]
            self.outcomes = [
                _outcome(
                    self._policies, policy, scopes[-1 if policy.form.mode == "audit" else 0], self._found
                )
                for policy in plan.policies()
            ]


def _outcome(policies: PolicySet, policy: Policy, scope: Scope, fired: Collection[str]) -> PolicyOutcome:
    status, reason = _status(policy, scope)
    if status == FIRED and policy.id not in fired:
        status = OVERRULED
    elif status == UNEVALUATED and policy.id in fired:
        status, reason = FIRED, AS_RECORDED
    evaluations = [] if policy.target.code == "true" else [_evaluate("target", policy.target, scope)]
    if status not in (NOT_TARGETED, NOT_IN_FORCE):
        evaluations += [_evaluate("condition", condition, scope) for condition in policy.conditions]
    line = policies.document.line(("policies", policy.order))
    return PolicyOutcome(policy.id, policy.effect, policy.form.mode, line, status, reason, evaluations)


def _status(policy: Policy, scope: Scope) -> tuple[str, str]:
    outcome = policy.outcome(scope)
    if isinstance(outcome, Unknown):
        return UNEVALUATED, str(outcome)
    if outcome is not None:
        return (PERMITS, "") if policy.effect == ALLOW else (FIRED, outcome)
    if scope.step.now is not None and not policy.in_force(scope.step.now):
        return NOT_IN_FORCE, ""
    if policy.target.evaluate(scope) is False:
        return NOT_TARGETED, ""
    return WITHHOLDS if policy.effect == ALLOW else PASSED, ""


def _evaluate(role: str, expression: Expression, scope: Scope) -> Evaluation:
    value = expression.evaluate(scope)
    if isinstance(value, bool):
        outcome = str(value).lower()
    else:
        outcome = f"in doubt: {value if isinstance(value, Doubt) else 'it is neither true nor false'}"
    values = {}
    for field in expression.fields:
        if field.variable in scope.values:
            label = f"{field.use}({field.text})" if field.use in ("has", "pii") else field.text
            values[label] = scope.values[field.variable]
        elif field.use not in ("has", "pii"):
            with suppress(Doubt):
                values[field.text] = field.raw(scope)
    for fact, span, tool in expression.history:
        if span and tool:
            with suppress(Doubt):
                values[f"{fact}({tool!r}, {span!r})"] = scope.history(fact, span, tool)
    return Evaluation(role, expression.source, outcome, values)
