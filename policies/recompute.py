"""Reaching an inline verdict again from its event, and holding the record against the trace."""

from decimal import Decimal
from typing import Any

from execproof.policies.claims import Claims
from execproof.policies.counters import Demand
from execproof.policies.judging import STORE_DOWN, Judgement, judge, obstacle_to_counting
from execproof.policies.ledger import spans_to_note
from execproof.policies.recorded import Detail, Writer
from execproof.policies.rules import Plan
from execproof.policies.scope import Masked, Scope
from execproof.policies.sets import PolicySet
from execproof.policies.step import ACTION_STAGE, BY_STORE, BY_WRITER, NO, UNANSWERED, Count, Record, Step
from execproof.policies.values import EXACT, Doubt, Unknown
from execproof.schemas.events import BLOCKED, Event


class Contradiction(Exception):
    """A record that an honest Guard cannot have written. The message quotes no value."""


def recorded_number(text: str) -> Decimal:
    try:
        number = Decimal(text)
        if number.is_finite() and len(text) < 900 and abs(number.adjusted()) < 450:
            return number
    except ArithmeticError:
        pass
    raise Contradiction("a recorded counter is not a number")


def readings(record: Record) -> dict[str, Count]:
    return {count.name: count for count in record.counters if count.of is None}


class RecordedScope(Scope):
    """Answers as the Guard was answered."""

    def __init__(self, step: Step, masked: Masked, record: Record) -> None:
        super().__init__(step)
        self.record, self.unfit = record, record.unfit
        if masked:
            self.hidden = tuple({entry["placeholder"] for entries in masked.values() for entry in entries})

    def history(self, fact: str, span: str, tool: str) -> bool:
        answer = (self.record.facts or {}).get(f"{fact}:{span}:{tool}")
        if answer is None and (
            self.hidden or self.doubts or self.foreign
        ):  # a masked value can change what is asked
            raise Unknown("the history that was read is not at hand")
        if answer not in (NO, BY_WRITER, BY_STORE):
            raise Doubt(f"the {span}'s history is not available")
        return answer != NO

    def opa(self, rule: str) -> bool:
        answer = (self.record.opa or {}).get(rule)
        if answer is None and (self.hidden or self.doubts or self.foreign or self.record.unevaluated):
            raise Unknown("OPA's answer is not at hand")
        if not isinstance(answer, bool):
            raise Doubt("OPA gave no answer")
        return answer


def recompute(
    policies: PolicySet, plan: Plan, scope: RecordedScope, writer: Writer, event: Event, detail: Detail
) -> tuple[Judgement, str | None]:
    """The verdict that the recorded inputs give, and what is wrong with those inputs, if anything."""
    step, record = scope.step, scope.record
    demands = [Demand.of(counter, counted, scope) for counter, counted in plan.counters]
    problem = None
    try:
        counts = readings(record)
        for demand in demands:
            name = demand.counter.name
            scope.totals[name] = _total(demand, counts.get(name), record)
            if not record.store_down:
                _check_count(policies, demand, counts.get(name), writer, event, detail.id)
        if record.facts:
            _check_facts(record.facts, writer, event)
    except Contradiction as contradiction:
        problem = str(contradiction)
    obstacle = obstacle_to_counting(demands, record.store_down)
    noted = record.store_down and step.stage == ACTION_STAGE and spans_to_note(policies, step, "attempted")
    if noted and policies.history_enforced:
        obstacle = Doubt(STORE_DOWN)
    return judge(policies, plan, scope, obstacle, record.approved, record), problem


def _total(demand: Demand, count: Count | None, record: Record) -> Decimal | Doubt:
    if record.store_down:
        return Doubt(STORE_DOWN)
    if isinstance(demand.series, Doubt) and (count is None or not isinstance(demand.series, Unknown)):
        return demand.series
    if count is None:
        raise Contradiction(f"the counter {demand.counter.name} was not read")
    return recorded_number(count.total)


def _check_count(
    policies: PolicySet, demand: Demand, count: Count | None, writer: Writer, event: Event, action_id: Any
) -> None:
    if count is None:
        return
    name = demand.counter.name
    total = recorded_number(count.total)
    added = None if count.add is None else recorded_number(count.add)
    due = demand.amount if isinstance(demand.amount, Decimal) and not event.flags & BLOCKED else None
    if added != due and not isinstance(demand.amount, Unknown):
        raise Contradiction(f"the amount added to the counter {name} is not the step's amount")
    seen = count.ordinal - (added is not None)
    if total < 0 or seen < 0 or (seen == 0 and total != 0):
        raise Contradiction(f"the counter {name} has an impossible total")
    if demand.counter.window != "trace" or isinstance(demand.series, Doubt):
        return
    # Threads record in another order than they count, so the ordinals are compared, not the order.
    series = (policies.name, name, *demand.series[1:])
    known = writer.counts = writer.counts or Claims()
    totals = [total] if added is None else [total, EXACT.add(total, added)]
    for ordinal, claimed in enumerate(totals, seen):
        if ordinal and not known.admit((series, ordinal), claimed.as_integer_ratio()):
            raise Contradiction(f"the total of the counter {name} is not what this trace added")
    if added is not None and not known.admit((series, seen + 1, "added by"), action_id):
        raise Contradiction(f"the counter {name} leaves out an earlier call of this trace")


def _check_facts(facts: dict[str, int], writer: Writer, event: Event) -> None:
    """A fact is contradicted only if no interleaving of threads explains it."""
    for name, answer in facts.items():
        fact, _, rest = name.partition(":")
        tool = rest.partition(":")[2]
        label = "attempted()" if fact == "attempted" else "succeeded()"
        if answer == BY_WRITER:
            known = writer.attempted if fact == "attempted" else writer.succeeded
            if tool not in known and not any(action.tool == tool for action, _ in writer.running.values()):
                raise Contradiction(f"{label} was recorded as true, but the trace holds no such call")
        elif answer in (NO, UNANSWERED):
            ended = (writer.ended if fact == "attempted" else writer.succeeded).get(tool)
            if ended is not None and ended < event.time:
                raise Contradiction(f"{label} was recorded as false, but the trace holds such a call")
