"""Live decisions: judge a step and count it, as one atomic act."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from typing import TYPE_CHECKING

import msgspec

from execproof.policies.counters import Demand
from execproof.policies.judging import CLEAR, STORE_DOWN, Judgement, describe, judge, obstacle_to_counting
from execproof.policies.ledger import (
    MAX_RACES,
    TOO_BUSY,
    Held,
    Ledger,
    give_back,
    has_happened,
    note_success,
    spans_to_note,
)
from execproof.policies.rules import Plan
from execproof.policies.scope import Scope
from execproof.policies.sets import PolicySet
from execproof.policies.state.base import Replaced, State
from execproof.policies.step import ACTION_STAGE, BY_STORE, BY_WRITER, NO, UNANSWERED, Count, Record, Step
from execproof.policies.values import Doubt, Unknown, is_sensitive
from execproof.schemas.errors import InputError, Unavailable
from execproof.schemas.events import ALLOW, DENY
from execproof.schemas.settings import Settings

if TYPE_CHECKING:
    from execproof.policies.opa import Opa

log = logging.getLogger("execproof")


class Decision(msgspec.Struct, gc=False):
    verdict: str  # ALLOW, ALERT (a policy fired and the step goes ahead), DENY or REQUIRE_APPROVAL
    blocked: bool
    record: Record  # for the event's detail, under "policy"
    policy_ids: tuple[str, ...] = ()  # those that block the step; if none does, those that fired
    message: str = ""  # fit to hand to the model
    action_id: str = ""
    held: Sequence[Held] = ()
    reads_params: bool = False  # whether other arguments could have had another verdict


class LiveScope(Scope):
    facts: dict[str, int] | None = None
    answers: dict[str, bool | str] | None = None
    engine: "Engine"
    judgement = CLEAR  # once it is reached

    def history(self, fact: str, span: str, tool: str) -> bool:
        if tool not in self.engine.policies.history_tools and is_sensitive(tool):
            raise Doubt(f"{fact}() needs the name of a tool")
        if self.facts is None:
            self.facts = {}
        name = f"{fact}:{span}:{tool}"
        if name not in self.facts:
            self.facts[name] = self._look_up(fact, span, tool)
        if self.facts[name] == UNANSWERED:
            raise Doubt(f"the {span}'s history is not available")
        return self.facts[name] != NO

    def _look_up(self, fact: str, span: str, tool: str) -> int:
        step, state = self.step, self.engine.state
        if tool in (step.attempted if fact == "attempted" else step.succeeded):
            return BY_WRITER
        if span == "session" and not step.session:
            return UNANSWERED
        try:
            return BY_STORE if has_happened(state, step, fact, span, tool) else NO
        except Unavailable as error:
            log.warning("%s", error)
            return UNANSWERED

    def opa(self, rule: str) -> bool:
        if self.answers is None:
            self.answers = {}
        if rule not in self.answers:
            if self.engine.opa is None:  # never in a Guard: `Engine.live` insists on one
                raise Unknown("OPA's answer is not at hand")
            totals = {name: total for name, total in self.totals.items() if isinstance(total, Decimal)}
            self.answers[rule] = self.engine.opa.ask(rule, self.step, totals)
        if isinstance(answer := self.answers[rule], str):
            raise Doubt(answer)
        return answer


class Engine:
    """Threads may share one. No method raises because of a step's values or a store that is down."""

    def __init__(self, policies: PolicySet, state: State, opa: str | None = None) -> None:
        self.policies, self.state = policies, state
        self.stages = policies.stages  # a stage that is not in here never needs `decide`
        self.opa: Opa | None = None
        if opa and policies.uses_opa:
            from execproof.policies import opa as client

            self.opa = client.Opa(opa)
        # Which tools' calls may belong in the shared history.
        self._noted = {tool for _, tool in policies.trace_history}
        self._notes_all = policies.session_history or None in self._noted
        uses_state = bool(self._notes_all or self._noted or policies.counters)
        # Whether `decide`, `finished` and `undo` may wait on a network.
        self.remote = self.opa is not None or (state.remote and uses_state)
        self._plain = Decision(ALLOW, False, Record(policies.digest, rules=policies.rules))
        self._plain_on_params = msgspec.structs.replace(self._plain, reads_params=not policies.shadow)

    @classmethod
    def live(cls, policies: PolicySet, state: State, settings: Settings) -> "Engine":
        """An engine for a Guard. Refuses settings under which the set could not hold."""
        if settings.kafka and not settings.state and (shared := policies.shared_state()):
            raise InputError(
                f"{policies.place}: {shared} spans traces, and with Kafka set each host would keep its own. "
                "Set EXECPROOF_STATE to redis://host:port, or on a single host to the path of a SQLite file"
            )
        if policies.uses_opa and not settings.opa:
            raise InputError(f"{policies.place}: a policy asks OPA, so EXECPROOF_OPA must hold its address")
        return cls(policies, state, settings.opa)

    def applies(self, stage: str, tool: str = "") -> bool:
        """Whether the step needs `decide`, and its record a place in the event."""
        return stage in self.stages and self.policies.plan(stage, tool).applies

    def decide(
        self,
        step: Step,
        action_id: str = "",
        enforce: bool = True,
        approved: bool = False,
        new_id: bool = False,
    ) -> Decision:
        """Judge the step and, unless it is blocked, count it under `action_id`, which is unique to it.

        Without `enforce` the step has already happened: it is judged and counted but never blocked.
        With `new_id` the caller has just made the id, so the store is not searched for an earlier count.
        Many steps may get the same Decision: do not change it.
        """
        policies = self.policies
        plan = policies.plan(step.stage, step.tool)
        spans: Sequence[str] = ()
        if (self._notes_all or step.tool in self._noted) and step.stage == ACTION_STAGE:
            spans = spans_to_note(policies, step, "attempted")
        if plan.counters or spans:
            decision = self._decide_and_count(plan, step, spans, action_id, enforce, approved, new_id)
        elif plan.permits and not (plan.inline or plan.audited_sessions or approved):
            return self._plain
        else:
            scope = self._scope(step, plan)
            judgement = judge(policies, plan, scope, None, approved)
            if judgement is CLEAR and not (approved or scope.facts or scope.answers or scope.unfit):
                return self._plain_on_params if enforce and plan.reads_params else self._plain
            decision = self._decision(judgement, scope, enforce, approved)
        decision.reads_params = enforce and (approved or (plan.reads_params and not policies.shadow))
        return decision

    def undo(self, decision: Decision) -> None:
        """Give back what a decision added, when its call could not be recorded and will not run."""
        self._give_back(decision, decision.held, 0)

    def finished(
        self, step: Step, decision: Decision, ok: bool, record: Record | None = None
    ) -> Record | None:
        """Note how a call ended. Returns the observation's record: `record`, with what was given back."""
        if not ok:
            held = [held for held in decision.held if held.only_successes]
            if returned := self._give_back(decision, held, step.now or 0):
                record = record or self._plain.record
                return msgspec.structs.replace(record, counters=(*record.counters, *returned))
        elif (self._notes_all or step.tool in self._noted) and (
            spans := spans_to_note(self.policies, step, "succeeded")
        ):
            try:
                note_success(self.state, step, spans, decision.action_id or "done")
            except Unavailable as error:
                log.warning("a success is missing from the shared history: %s", error)
        return record

    def _give_back(self, decision: Decision, held: Sequence[Held], now: int) -> list[Count]:
        returned = []
        try:
            for addition in held:
                if count := give_back(self.state, addition, decision.action_id, now):
                    returned.append(count)
        except Unavailable as error:
            log.warning("a call that had no effect stays counted: %s", error)
        return returned

    def _scope(self, step: Step, plan: Plan) -> LiveScope:
        scope = LiveScope(step)
        scope.engine = self
        for fact, tool in plan.audited_sessions:  # a worker sees one trace, so it needs these recorded
            with suppress(Doubt):
                scope.history(fact, "session", tool)
        return scope

    def _decide_and_count(
        self,
        plan: Plan,
        step: Step,
        spans: Sequence[str],
        action_id: str,
        enforce: bool,
        approved: bool,
        new_id: bool,
    ) -> Decision:
        if not action_id and any(counted is not False for _, counted in plan.counters):
            raise ValueError("a step that is counted needs an id")
        policies, action_id, races = self.policies, action_id or "call", 0
        while True:
            scope, ledger, demands = self._scope(step, plan), Ledger(self.state, step), []
            for counter, counted in plan.counters:
                demands.append(Demand.of(counter, counted, scope))
            try:
                if races == MAX_RACES:
                    raise Unavailable(TOO_BUSY)
                for demand in demands:  # a commit whose answer was lost looks like a lost race
                    ledger.read(policies.name, demand, scope, "" if new_id and not races else action_id)
                if spans:  # before policies read it, so that of two racing first calls one is judged again
                    ledger.note("attempted", spans)
                judgement = judge(policies, plan, scope, obstacle_to_counting(demands), approved)
                if enforce and judgement.deciders:
                    return self._decision(judgement, scope, enforce, approved, ledger.readings())
                if not ledger.writes or self.state.commit(ledger.changes, action_id, step.now or 0):
                    decision = self._decision(judgement, scope, enforce, approved, ledger.counts)
                    decision.action_id, decision.held = action_id, ledger.held
                    return decision
            except Unavailable as error:
                log.warning("%s", error)
                if not isinstance(error, Replaced):
                    break
            races += 1
        scope = self._scope(step, plan)
        scope.totals = {counter.name: Doubt(STORE_DOWN) for counter, _ in plan.counters}
        needs_history = bool(spans) and policies.history_enforced
        obstacle = Doubt(STORE_DOWN) if needs_history else obstacle_to_counting(demands, store_down=True)
        judgement = judge(policies, plan, scope, obstacle, approved)
        return self._decision(judgement, scope, enforce, approved, store_down=True)

    def _decision(
        self,
        judgement: Judgement,
        scope: LiveScope,
        enforce: bool,
        approved: bool,
        counts: Sequence[Count] = (),
        store_down: bool = False,
    ) -> Decision:
        scope.judgement = judgement
        record = Record(
            self.policies.digest,
            tuple(judgement.fired),
            judgement.also_met,
            tuple(counts),
            scope.facts,
            scope.answers,
            scope.unfit,
            judgement.unknown,
            approved,
            store_down,
            self.policies.rules,
        )
        if not judgement.deciders:
            return Decision(judgement.verdict, False, record, record.fired)
        message = _message(self.policies, scope.step, judgement)
        return Decision(judgement.verdict, enforce, record, judgement.deciders, message)


def _message(policies: PolicySet, step: Step, judgement: Judgement) -> str:
    if step.stage == ACTION_STAGE:
        outcome = "was denied" if judgement.verdict == DENY else "needs a person's approval"
        lead = f"The call to {step.tool} {outcome}."
    else:
        lead = (
            f"{step.tool} ran, but its result was withheld."
            if step.tool
            else f"The {step.stage} was withheld."
        )
    reasons = [
        f"Policy {name}: {describe(policies, name, judgement.fired[name])}" for name in judgement.deciders
    ]
    return " ".join([lead, "; ".join(reasons)])
