"""Judging a recorded step by policies that did not decide it: audit mode, and a worker's own sets."""

from decimal import Decimal

from execproof.policies.counters import Demand
from execproof.policies.judging import AS_RECORDED, STORE_DOWN, evaluate, judge, obstacle_to_counting
from execproof.policies.recompute import Contradiction, readings, recorded_number
from execproof.policies.recorded import RecordedTrace
from execproof.policies.rules import Plan
from execproof.policies.scope import Masked, Scope
from execproof.policies.sets import PolicySet
from execproof.policies.step import BY_STORE, BY_WRITER, NO, NOT_ALLOWED, Record, Step
from execproof.policies.values import EXACT, ZERO, Doubt, Unknown

Outcomes = tuple[dict[str, str], list[str]]  # reasons by fired policy, and the policies not evaluated


class AuditScope(Scope):
    """Answers from the whole trace, and from the record for what lies outside it."""

    def __init__(self, step: Step, masked: Masked, trace: RecordedTrace, record: Record | None) -> None:
        super().__init__(step)
        self.masked, self._trace, self._record = masked, trace, record
        self.unfit = record.unfit if record else ()

    def history(self, fact: str, span: str, tool: str) -> bool:
        if tool in (self._trace.attempted if fact == "attempted" else self._trace.succeeded):
            return True
        answer = ((self._record and self._record.facts) or {}).get(f"{fact}:{span}:{tool}")
        if answer == BY_STORE or (answer == BY_WRITER and self._trace.has_gap):
            return True
        if answer == NO or (span == "trace" and not self._trace.has_gap):
            return False
        if span == "session" and not self.step.session:
            raise Doubt("the session's history is not available")
        raise Unknown(f"the {span}'s history is not at hand")


def _recorded_total(name: str, record: Record | None) -> Decimal | Doubt | None:
    count = readings(record).get(name) if record else None
    try:
        return recorded_number(count.total) if count else None
    except Contradiction as contradiction:
        return Doubt(str(contradiction))


def audit_named_set(plan: Plan, scope: AuditScope, record: Record) -> Outcomes:
    """The audit-mode policies of the set that decided the step."""
    for counter, _ in plan.counters:
        total = _recorded_total(counter.name, record)
        if total is None:
            series = Demand.of(counter, False, scope).series
            total = series if isinstance(series, Doubt) else Unknown(STORE_DOWN)
        scope.totals[counter.name] = total
    return evaluate(plan.audit, scope)


class TraceTotals:
    """The trace-window counters of a worker's own sets, summed from one trace's events."""

    def __init__(self) -> None:
        self._totals: dict[tuple[str, ...], Decimal] = {}
        self._lost: set[tuple[str, str]] = set()  # counters that missed an amount
        self._held: dict[tuple[bytes, object], list[tuple[tuple[str, ...], Decimal]]] = {}

    def read(self, policies: PolicySet, demand: Demand) -> Decimal | Doubt:
        if isinstance(demand.series, Doubt):
            return demand.series
        if (policies.digest, demand.counter.name) in self._lost:
            return Unknown("an earlier amount is not at hand")
        return self._totals.get((policies.digest, demand.counter.name, *demand.series), ZERO)

    def add(self, policies: PolicySet, demand: Demand, call: tuple[bytes, object]) -> None:
        if isinstance(demand.obstacle, Unknown):
            self._lost.add((policies.digest, demand.counter.name))
        elif isinstance(demand.amount, Decimal) and not isinstance(demand.series, Doubt):
            key = (policies.digest, demand.counter.name, *demand.series)
            self._totals[key] = EXACT.add(self._totals.get(key, ZERO), demand.amount)
            if demand.counter.form.count == "successes":
                self._held.setdefault(call, []).append((key, demand.amount))

    def finish(self, call: tuple[bytes, object], failed: bool) -> None:
        for key, amount in self._held.pop(call, ()):
            if failed:
                self._totals[key] = EXACT.subtract(self._totals[key], amount)


def audit_other_set(
    policies: PolicySet,
    plan: Plan,
    scope: AuditScope,
    totals: TraceTotals,
    call: tuple[bytes, object] | None,
    named: PolicySet | None,
    record: Record | None,
    has_gap: bool,
) -> Outcomes:
    """Every policy of a set that the writer did not run. `call` is None for a step that was blocked."""
    demands = [Demand.of(counter, counted, scope) for counter, counted in plan.counters]
    for demand in demands:
        counter, total = demand.counter, None
        twin = named.counters.get(counter.name) if named else None
        if counter.window == "trace" and not has_gap:
            total = totals.read(policies, demand)
            if call is not None:
                totals.add(policies, demand, call)
        elif twin is not None and twin.form == counter.form:
            total = _recorded_total(counter.name, record)
        scope.totals[counter.name] = Unknown("the total is not at hand") if total is None else total
    judgement = judge(policies, plan, scope, obstacle_to_counting(demands), bool(record and record.approved))
    fired, unknown = evaluate(plan.audit, scope)
    fired |= {name: reason for name, reason in judgement.fired.items() if reason != AS_RECORDED}
    if not policies.allows_calls:  # a set that only audits does not mean to deny every call
        fired.pop(NOT_ALLOWED, None)
    return fired, [*judgement.unknown, *unknown]
