"""One compiled policy, and the plan of those that can apply to a stage and tool."""

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from execproof.policies.counters import Counter
from execproof.policies.expressions import Expression
from execproof.policies.models import PolicyForm
from execproof.policies.scope import Scope
from execproof.policies.step import Step
from execproof.policies.values import Doubt, Unknown
from execproof.schemas.events import ALERT, ALLOW, DENY
from execproof.schemas.findings import to_micros

_MAX_JOINED_CHARS = 50_000
_MAX_QUOTED_CHARS = 300


class Policy:
    def __init__(self, form: PolicyForm, order: int, target: Expression, conditions: list[Expression]):
        self.form, self.order, self.target, self.conditions = form, order, target, conditions
        self.id, self.effect = form.policy_id, form.effect
        self.votes = form.mode == "inline" and form.effect != ALERT
        self.dated = bool(form.effective or form.expires)
        self.expressions = (target, *conditions)
        self.counters = {f.counter for part in self.expressions for f in part.fields if f.counter}

    def in_force(self, now: int) -> bool:
        start, end = self.form.effective, self.form.expires
        return (start is None or to_micros(start) <= now) and (end is None or now < to_micros(end))

    def outcome(self, scope: Scope, targeted: bool = False) -> str | Unknown | None:
        """Why the policy fires (for an ALLOW: permits), None if it does not, or Unknown."""
        unknown = None
        if self.dated:
            if scope.step.now is None:
                unknown = Unknown("its dates need the time of the call")
            elif not self.in_force(scope.step.now):
                return None
        applies = targeted or self.target.evaluate(scope)
        if isinstance(applies, Unknown):
            unknown = applies
        elif applies is False or (applies is not True and self.effect == ALLOW):
            return None
        unmet = self._first_unmet(scope)
        if isinstance(unmet, Unknown):
            return unmet
        if self.effect == ALLOW:
            return None if unmet else unknown or "permits"
        if not (self.conditions or self.form.opa):
            unmet = "applies" if applies is True else f"target in doubt{_because(applies)}"
        return (unknown or unmet) if unmet else None

    def _first_unmet(self, scope: Scope) -> str | Unknown | None:
        unknown = None
        for condition in self.conditions:
            met = condition.evaluate(scope)
            if isinstance(met, Unknown):
                unknown = met
            elif met is not True:
                return f"unmet: {condition.source[:_MAX_QUOTED_CHARS]}{_because(met)}"
        try:
            if self.form.opa and not scope.opa(self.form.opa):
                return f"unmet: OPA rule {self.form.opa}"
        except Unknown as error:
            return error
        except Doubt as doubt:
            return f"unmet: OPA rule {self.form.opa}{_because(doubt)}"
        return unknown


def _because(value: Any) -> str:
    if value is False:
        return ""
    return f" ({value})" if isinstance(value, Doubt) else " (it is neither true nor false)"


Entry = tuple[Policy, bool]  # and whether the tool's name alone meets its target


class Plan:
    """What is left to evaluate once the stage and the tool's name are known."""

    # Slots and tuples keep a plan within a few cache lines, which shows in a set of thousands.
    __slots__ = (
        "all_good", "applies", "audit", "audited_sessions", "counters",
        "inline", "permits", "reads_params", "stage", "unjoined",
    )  # fmt: skip

    def __init__(self, stage: str, tool: str, policies: Iterable[Policy], counters: Sequence[Counter]):
        self.stage = stage
        permits = []
        self.inline: list[Entry] = []
        self.audit: list[Entry] = []
        read: set[str] = set()
        for policy in policies:
            targeted = policy.target.for_tool(tool)
            if targeted is False:
                continue
            read |= policy.counters
            simple = targeted and not (policy.conditions or policy.dated or policy.form.opa)
            if policy.effect == ALLOW and simple:
                permits.append(policy)
            else:
                (self.audit if policy.form.mode == "audit" else self.inline).append((policy, bool(targeted)))
        self.permits = tuple(permits)  # ALLOW policies that are always met
        self.counters = tuple(  # each with whether the step is counted, or None if the name leaves it open
            (counter, counted)
            for counter in counters
            if (counted := counter.form.stage == stage and counter.target.for_tool(tool)) is not False
            or counter.name in read
        )
        self.applies = bool(stage == "action" or self.inline or self.audit or self.counters)
        self.audited_sessions = tuple(
            (fact, name)
            for policy, _ in self.audit
            for expression in policy.expressions
            for fact, span, name in expression.history
            if span == "session" and name is not None
        )
        voters = [policy for policy, _ in self.inline if policy.votes]
        parts = [part for policy in voters for part in policy.expressions]
        parts += [part for counter, _ in self.counters if counter.enforced for part in counter.expressions]
        self.reads_params = any(policy.form.opa for policy in voters) or any(
            field.path[:2] == ("action", "params") for part in parts for field in part.fields
        )
        self.all_good, self.unjoined = _join(self.inline)

    def objects_to(self, step: Step) -> bool:
        """Whether a DENY policy refuses what a result's text says: it would pass as many blanks."""
        said, blank = Scope(step), Scope(replace(step, result=" " * len(step.result)))
        for policy, _ in self.inline:
            if policy.effect != DENY or policy.target.evaluate(said) is False:
                continue
            if policy.target.evaluate(blank) is False or any(
                condition.evaluate(said) is not True and condition.evaluate(blank) is True
                for condition in policy.conditions
            ):
                return True
        return False

    def policies(self) -> list[Policy]:
        """In the order of the file."""
        found = [*self.permits, *(policy for policy, _ in (*self.inline, *self.audit))]
        return sorted(found, key=lambda policy: policy.order)


def _join(entries: list[Entry]) -> tuple[Expression | None, tuple[Entry, ...]]:
    """One expression that is true if none of the joined policies fires, and the entries left out of it."""
    parts, rest, size = [], [], 0
    for policy, targeted in entries:
        size += sum(len(expression.code) + 8 for expression in policy.expressions)
        apart = policy.dated or policy.form.opa or any(part.tests_types for part in policy.expressions)
        if policy.effect == ALLOW or apart or size > _MAX_JOINED_CHARS:
            rest.append((policy, targeted))
            continue
        good = " && ".join(["{}"] * len(policy.conditions)) or "false"
        if targeted:
            parts.append(Expression.joined(good, *policy.conditions))
        else:
            parts.append(Expression.joined(f"{{}} == false || {good}", *policy.expressions))
    return Expression.joined(" && ".join(["{}"] * len(parts)), *parts) if parts else None, tuple(rest)
