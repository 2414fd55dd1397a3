"""Why a step got its verdict: each policy that applied, and the values that it read."""

from contextlib import suppress
from typing import Any

import msgspec

from execproof.policies.expressions import Expression
from execproof.policies.rehearsal import Rehearsed
from execproof.policies.rules import Policy
from execproof.policies.scope import Scope
from execproof.policies.sets import PolicySet
from execproof.policies.values import Doubt, Unknown
from execproof.schemas.events import ALLOW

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
    relevant = [*plan.permits, *(policy for policy, _ in (*plan.inline, *plan.audit))]
    outcomes = []
    for policy in sorted(relevant, key=lambda policy: policy.order):
        status, reason = _status(policy, scope)
        if status == FIRED and policy.id not in rehearsed.fired:
            status = OVERRULED
        evaluations = [] if policy.target.code == "true" else [_evaluate("target", policy.target, scope)]
        if status not in (NOT_TARGETED, NOT_IN_FORCE):
            evaluations += [_evaluate("condition", condition, scope) for condition in policy.conditions]
        line = policies.document.line(("policies", policy.order))
        outcomes.append(
            PolicyOutcome(policy.id, policy.effect, policy.form.mode, line, status, reason, evaluations)
        )
    return Explanation(
        scope.step.stage, decision.verdict, decision.blocked, decision.message, [*rehearsed.fired], outcomes
    )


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
        if span and tool and (span == "trace" or scope.step.session):
            values[f"{fact}({tool!r}, {span!r})"] = scope.history(fact, span, tool)
    return Evaluation(role, expression.source, outcome, values)
