"""From a plan and a scope to a verdict. The Guard, the worker and the verifier all come here."""

from collections.abc import Sequence
from typing import Final

import msgspec

from execproof.policies.counters import Demand
from execproof.policies.rules import Entry, Plan, Policy
from execproof.policies.scope import Scope
from execproof.policies.sets import PolicySet
from execproof.policies.step import ACTION_STAGE, NOT_ALLOWED, UNCOUNTED, Record
from execproof.policies.values import Doubt, Unknown
from execproof.schemas.events import ALERT, ALLOW, DENY, REQUIRE_APPROVAL

STORE_DOWN = "the state store cannot be reached"
AS_RECORDED = "decided on a value that is masked or not recorded"


class Judgement(msgspec.Struct, gc=False):
    verdict: str
    fired: dict[str, str]  # the reason, by policy id
    deciders: tuple[str, ...] = ()  # the fired policies that a DENY or REQUIRE_APPROVAL rests on
    also_met: tuple[str, ...] = ()
    unknown: tuple[str, ...] = ()


CLEAR: Final = Judgement(ALLOW, {})  # nothing fired, and there is nothing more to record


def evaluate(entries: Sequence[Entry], scope: Scope) -> tuple[dict[str, str], list[str]]:
    """The policies that fire or permit, with reasons, and those that cannot be evaluated."""
    hits, unknown = {}, []
    for policy, targeted in entries:
        outcome = policy.outcome(scope, targeted)
        if isinstance(outcome, str):
            hits[policy.id] = outcome
        elif outcome is not None:
            unknown.append(policy.id)
    return hits, unknown


def judge(
    policies: PolicySet,
    plan: Plan,
    scope: Scope,
    obstacle: Doubt | None = None,
    approved: bool = False,
    recorded: Record | None = None,
) -> Judgement:
    """`obstacle` is why the call cannot be counted.

    A policy that cannot be evaluated is taken as `recorded` has it, else as being in the call's favour.
    That happens only after the fact: a live call has all its values.
    """
    entries: Sequence[Entry] = plan.inline
    if plan.all_good is not None and plan.all_good.evaluate(scope) is True:
        entries = plan.unjoined
    permitted = bool(plan.permits) or plan.stage != ACTION_STAGE
    if not entries and permitted and obstacle is None:
        return CLEAR

    hits, unknown = evaluate(entries, scope)
    for name in unknown:
        favours = policies.policies[name].effect == ALLOW
        if favours if recorded is None else name in recorded.fired or name in recorded.also_met:
            hits[name] = AS_RECORDED
    met = [policy for policy, _ in entries if policy.id in hits]
    votes = _counted_votes(policies.combine, [*plan.permits, *(policy for policy in met if policy.votes)])
    verdict, deciders = _strictest(votes)
    if verdict == REQUIRE_APPROVAL and approved:
        verdict, deciders, votes = ALLOW, (), []
    fired = {p.id: hits[p.id] for p in met if p.effect != ALLOW and (p in votes or not p.votes)}

    if verdict != DENY and not (permitted or any(policy.effect == ALLOW for policy in met)):
        verdict, deciders = DENY, (NOT_ALLOWED,)
        fired[NOT_ALLOWED] = "no policy allows this call"
    if isinstance(obstacle, Unknown):
        obstacle = Doubt(AS_RECORDED) if recorded and UNCOUNTED in recorded.fired else None
    if verdict != DENY and obstacle is not None:
        verdict, deciders = DENY, (UNCOUNTED,)
        fired[UNCOUNTED] = str(obstacle)
    if verdict == ALLOW or policies.shadow:
        verdict, deciders = ALERT if fired else ALLOW, ()
    also_met = tuple(name for name in hits if name not in fired)
    return Judgement(verdict, fired, deciders, also_met, tuple(unknown))


def obstacle_to_counting(demands: Sequence[Demand], store_down: bool = False) -> Doubt | None:
    """Why a call cannot be added to a counter that limits it. Such a call does not run."""
    found = None
    for demand in demands:
        doubt = Doubt(STORE_DOWN) if store_down and demand.amount is not None else demand.obstacle
        if doubt is not None and demand.counter.enforced and (found is None or isinstance(found, Unknown)):
            found = doubt
    return found


def _counted_votes(mode: str, votes: list[Policy]) -> list[Policy]:
    """The votes that the combine mode does not overrule."""
    if votes and mode == "priority":
        highest = max(vote.form.priority for vote in votes)
        votes = [vote for vote in votes if vote.form.priority == highest]
    elif votes and mode == "first_match":
        votes = [min(votes, key=lambda vote: vote.order)]
    elif mode == "majority":
        effects = [vote.effect for vote in votes]
        if effects.count(ALLOW) > effects.count(DENY):
            votes = [vote for vote in votes if vote.effect != DENY]
    return votes


def _strictest(votes: list[Policy]) -> tuple[str, tuple[str, ...]]:
    for effect in (DENY, REQUIRE_APPROVAL):
        if deciders := tuple(vote.id for vote in votes if vote.effect == effect):
            return effect, deciders
    return ALLOW, ()


def describe(policies: PolicySet, policy_id: str, reason: str) -> str:
    """The policy's own words and why it fired. It quotes no value of the step."""
    policy = policies.policies.get(policy_id)
    description = " ".join(policy.form.description.split()) if policy else ""
    if reason == "applies":
        return description or "the policy applies to every such step"
    return f"{description} [{reason}]" if description else reason
