"""The Guard's engine on scratch state, for backtests, policy tests and explanations."""

from decimal import Decimal
from itertools import count

import msgspec

from execproof.policies.counters import Demand
from execproof.policies.engine import Decision, Engine, LiveScope
from execproof.policies.judging import AS_RECORDED, evaluate
from execproof.policies.ledger import Ledger
from execproof.policies.rules import Plan
from execproof.policies.scope import Masked, Scope
from execproof.policies.sets import PolicySet
from execproof.policies.state.memory import MemoryState
from execproof.policies.step import ACTION_STAGE, Step
from execproof.policies.values import UNKNOWN, Doubt, Unknown
from execproof.schemas.events import MAX_TIME


class Rehearsed(msgspec.Struct, gc=False):
    decision: Decision
    fired: dict[str, str]  # the reason by policy id, with audit-mode policies
    unevaluated: tuple[str, ...]
    scope: Scope


class _RehearsalScope(LiveScope):
    engine: "Rehearsal"

    def history(self, fact: str, span: str, tool: str) -> bool:
        step = self.step
        if tool in (step.attempted if fact == "attempted" else step.succeeded):
            return True
        if span == "trace":
            return False
        if step.session is UNKNOWN:
            raise Unknown("the session is not at hand")
        if not step.session:
            raise Doubt("the session's history is not available")
        return (fact, step.session, tool) in self.engine.sessions


class Rehearsal(Engine):
    """For one thread. The caller keeps each trace's history in the Step, and reports it with `ran`."""

    def __init__(self, policies: PolicySet, opa: str | None = None) -> None:
        super().__init__(policies, MemoryState(), opa)
        self.sessions: set[tuple[str, str, str]] = set()
        self._notes_all, self._noted = False, set()
        self._ids = map(str, count())
        self._masked: Masked = {}
        self._answers: dict[str, bool | str] = {}
        self._judged: LiveScope | None = None

    def rehearse(
        self,
        step: Step,
        enforce: bool = True,
        approved: bool = False,
        masked: Masked | None = None,
        answers: dict[str, bool | str] | None = None,
    ) -> Rehearsed:
        """`answers` stand in for OPA's."""
        self._masked, self._answers, self._judged = masked or {}, answers or {}, None
        plan = self.policies.plan(step.stage, step.tool)
        decision = self.decide(step, next(self._ids), enforce, approved)
        scope = self._judged or self._scope(step, plan)
        judgement = scope.judgement
        fired, unknown = evaluate(plan.audit, scope)
        fired = {name: why for name, why in judgement.fired.items() if why != AS_RECORDED} | fired
        return Rehearsed(decision, fired, (*judgement.unknown, *unknown), scope)

    def ran(self, step: Step, fact: str) -> None:
        if self.policies.session_history and step.stage == ACTION_STAGE and isinstance(step.session, str):
            self.sessions.add((fact, step.session, step.tool))

    def set_total(self, step: Step, name: str, total: Decimal) -> None:
        """Make a counter stand at `total` for this step. Raises Doubt if the step has no key for it."""
        demand, ledger = Demand.of(self.policies.counters[name], False, Scope(step)), Ledger(self.state, step)
        if isinstance(demand.series, Doubt):
            raise demand.series
        ledger.read(self.policies.name, demand, Scope(step), "")
        (change,) = ledger.changes
        change.total = str(total.copy_abs())
        change.entry = f"{change.ordinal + 1} 0 {change.total}"
        if change.since is not None:
            change.since = MAX_TIME  # every earlier addition lapses
        self.state.commit([change], next(self._ids), step.now or 0)

    def _scope(self, step: Step, plan: Plan) -> LiveScope:
        scope = self._judged = _RehearsalScope(step)
        scope.engine, scope.masked = self, self._masked
        if self._answers:
            scope.answers = dict(self._answers)
        return scope
