"""What is probably wrong with a policy set that loads."""

from collections.abc import Iterator
from difflib import get_close_matches

import msgspec

from execproof.policies.forms import Location
from execproof.policies.rules import Plan, Policy
from execproof.policies.sets import PolicySet
from execproof.policies.step import ACTION_STAGE
from execproof.schemas.events import ALLOW, DENY
from execproof.schemas.findings import to_micros

_ANY_OTHER_TOOL = "\1"


class Remark(msgspec.Struct, frozen=True):
    line: int
    severity: str  # "problem" fails `policy check`; "note" does not
    message: str


def review(policies: PolicySet, now: int) -> list[Remark]:
    """In the order of their lines. `now` is in microseconds since 1970."""
    found = [(place, "problem", text) for place, text in _problems(policies, now)]
    found += [(place, "note", text) for place, text in _notes(policies, now)]
    remarks = {Remark(policies.document.line(place), severity, text) for place, severity, text in found}
    return sorted(remarks, key=msgspec.structs.astuple)


def _problems(policies: PolicySet, now: int) -> Iterator[tuple[Location, str]]:
    calls = [policy for policy in policies.policies.values() if policy.form.stage == ACTION_STAGE]
    named = {tool for policy in calls for tool in policy.target.tools or ()}
    listed = all(policy.target.tools is not None or not _reads_name(policy) for policy in calls)
    can_allow = False
    for policy in policies.policies.values():
        here = ("policies", policy.order)
        tools = policy.target.tools or ({*named, _ANY_OTHER_TOOL} if listed else None)
        if policy.form.expires and to_micros(policy.form.expires) <= now:
            yield (*here, "expires"), f"{policy.id} expired on {policy.form.expires:%Y-%m-%d}"
        elif reason := _unreachable(policies, policy, tools):
            yield here, f"{policy.id} is unreachable: {reason}"
        elif policy.effect == ALLOW and policy.form.stage == ACTION_STAGE and policy.in_force(now):
            can_allow = True
    if not can_allow and any(policy.form.mode != "audit" for policy in policies.policies.values()):
        yield ("policies",), "the set allows nothing: no ALLOW policy in force can permit a call"


def _reads_name(policy: Policy) -> bool:
    return any(field.text == "action.name" for field in policy.target.fields)


def _unreachable(policies: PolicySet, policy: Policy, tools: set[str] | frozenset[str] | None) -> str | None:
    if not _reads_name(policy) and policy.target.for_tool("") is False:
        return "its target is never true"
    constants = [part.for_tool("") for part in policy.conditions if not (part.fields or part.scoped)]
    if policy.effect == ALLOW and False in constants:
        return "a condition is never true"
    if policy.effect != ALLOW and not policy.form.opa and constants.count(True) == len(policy.conditions) > 0:
        return "its conditions are always true"
    if policy.effect == ALLOW and policy.form.stage != ACTION_STAGE and policies.combine == "deny_overrides":
        return "only calls need an ALLOW; a DENY with these conditions would withhold what fails them"
    if policy.form.stage != ACTION_STAGE or not policy.votes or tools is None:
        return None
    reason = None
    for tool in sorted(tools):
        reason = _blocker(policies, policies.plan(ACTION_STAGE, tool), policy, tool)
        if reason is None:
            break
    return reason


def _blocker(policies: PolicySet, plan: Plan, policy: Policy, tool: str) -> str | None:
    """Why the policy cannot affect calls of this tool."""
    always = [p for p, targeted in plan.inline if targeted and not (p.conditions or p.dated or p.form.opa)]
    for other in (*plan.permits, *always):
        if other.votes and _outranks(policies.combine, other, policy):
            return f"{other.id} always decides first"
    allowed = plan.permits or any(other.effect == ALLOW for other, _ in plan.inline)
    # An outright DENY of a tool that nothing allows is a fair second lock.
    if not allowed and policy.target.tools and (policy.conditions or policy.effect != DENY):
        permitted = {t for p in policies.policies.values() if p.effect == ALLOW for t in p.target.tools or ()}
        likely = get_close_matches(tool, permitted, 1)
        return f"no policy allows {tool}" + (f"; did you mean {likely[0]!r}?" if likely else "")
    return None


def _outranks(mode: str, other: Policy, policy: Policy) -> bool:
    if mode == "first_match":
        return other.order < policy.order
    if mode == "priority" and other.form.priority != policy.form.priority:
        return other.form.priority > policy.form.priority
    return mode != "majority" and other.effect == DENY != policy.effect


def _notes(policies: PolicySet, now: int) -> Iterator[tuple[Location, str]]:
    if policies.shadow:
        yield ("mode",), "the set is in shadow mode and blocks nothing"
    if all(policy.form.mode == "audit" for policy in policies.policies.values()):
        yield ("policies",), "the set only audits: it suits a worker, and a Guard would deny every call"
    read = set()
    for policy in policies.policies.values():
        here = ("policies", policy.order)
        read |= policy.counters
        if policy.form.effective and to_micros(policy.form.effective) > now:
            yield (*here, "effective"), f"{policy.id} takes effect on {policy.form.effective:%Y-%m-%d}"
        if policies.combine != "priority" and "priority" in policies.document.data["policies"][policy.order]:
            yield (*here, "priority"), "priority has no effect without `combine: priority`"
        for field in (field for part in policy.expressions for field in part.fields):
            if field.path[0] == "context" and not field.counter:
                for name in get_close_matches(".".join(field.path[1:]), policies.counters, 1, 0.85):
                    yield here, f"{field.text} comes from the caller; did you mean the counter {name!r}?"
    for index, counter in enumerate(policies.form.counters):
        if counter.name not in read and not policies.uses_opa:
            yield ("counters", index), f"no policy reads the counter {counter.name}"
