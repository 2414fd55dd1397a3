"""One step's reads and writes of the state store: its counters, and its place in history.

A history fact is kept as a counter that is added to once, so both commit in one atomic step.
"""

from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal

import msgspec

from execproof.policies.counters import KEEP_IDLE, Counter, Demand
from execproof.policies.scope import Scope
from execproof.policies.sets import PolicySet
from execproof.policies.state.base import Change, Replaced, State, read_entry, without
from execproof.policies.step import Count, Step, user_id_of
from execproof.policies.values import EXACT
from execproof.schemas.errors import Unavailable

MAX_RACES = 1000  # each lost race means that another call went through
TOO_BUSY = "the state store is too busy"


class Held(msgspec.Struct, frozen=True, gc=False):
    """An addition that may have to be given back."""

    name: str  # of the counter; empty for a history fact
    key: str
    only_successes: bool = False


def _fact_key(state: State, step: Step, fact: str, span: str, tool: str) -> str:
    return state.key(fact, span, (step.session or "") if span == "session" else step.trace_id, tool)


def has_happened(state: State, step: Step, fact: str, span: str, tool: str) -> bool:
    try:
        stored = state.read(_fact_key(state, step, fact, span, tool))
    except Replaced:
        stored = state.read(_fact_key(state, step, fact, span, tool))
    return stored.total != "0"


def spans_to_note(policies: PolicySet, step: Step, fact: str) -> list[str]:
    """Where other writers may look for this call."""
    spans = ["session"] if policies.session_history and step.session else []
    watched = policies.trace_history
    if (fact, step.tool) in watched or (fact, None) in watched:
        spans.append("trace")
    return spans


class Ledger(msgspec.Struct, gc=False):
    """One try at counting a step."""

    state: State
    step: Step
    counts: list[Count] = []  # as they are recorded if the step goes ahead
    held: list[Held] = []
    changes: list[Change] = []
    writes: bool = False  # else the changes are only conditions, and need no commit

    def read(self, set_name: str, demand: Demand, scope: Scope, action_id: str) -> None:
        """Put the counter's total in the scope, and prepare the step's addition.

        `action_id` is empty if the step cannot have been counted before.
        """
        counter, series, amount, now = demand.counter, demand.series, demand.amount, self.step.now or 0
        name = counter.name
        if not isinstance(series, tuple):
            scope.totals[name] = series
            return
        key = self.state.key("counter", set_name, name, counter.window, *series)
        since = now - counter.rolling if counter.rolling else None
        stored = self.state.read(key, action_id if type(amount) is Decimal else "", since)
        ordinal, before = stored.ordinal, stored.total
        change = Change(key, ordinal, before, "", "", now + counter.keep, since)
        self.changes.append(change)
        if stored.earlier:  # the same action again: it reads what it first read
            ordinal, before, first_amount = read_entry(stored.earlier)
            ordinal -= 1
            if first_amount != amount:
                raise Unavailable("this action's id was already counted with another amount")
        total = scope.totals[name] = Decimal(before)
        if type(amount) is not Decimal:
            self.counts.append(Count(name, key, ordinal, before))
            return
        added = str(amount)
        self.counts.append(Count(name, key, ordinal + 1, before, added))
        self.held.append(Held(name, key, counter.only_successes))
        if not stored.earlier:
            change.total, change.entry = str(EXACT.add(total, amount)), f"{ordinal + 1} {before} {added}"
            self.writes = True
            if not stored.filed:
                change.owner = self._owner(counter, series[1:])

    def note(self, fact: str, spans: Sequence[str]) -> None:
        state, step = self.state, self.step
        for span in spans:
            key = _fact_key(state, step, fact, span, step.tool)
            stored = state.read(key)
            if stored.total == "0":
                entry, expires = f"{stored.ordinal + 1} 0 1", (step.now or 0) + KEEP_IDLE
                owner = state.owner(user_id_of(step.context))
                self.changes.append(Change(key, stored.ordinal, "0", "1", entry, expires, None, owner))
                self.held.append(Held("", key))
                self.writes = True

    def readings(self) -> list[Count]:
        """The counts as they are recorded if the step is blocked."""
        return [Count(c.name, c.key, c.ordinal - (c.add is not None), c.total) for c in self.counts]

    def _owner(self, counter: Counter, labels: Sequence[str]) -> str:
        """A total is erased with a user only if it is that user's alone: a team's total stays."""
        user_id = user_id_of(self.step.context)
        if not user_id:
            return ""
        user = self.step.context["user"]
        personal = user_id in labels or user.get("email") in labels or user.get("phone") in labels
        return self.state.owner(user_id) if personal or counter.window in ("trace", "session") else ""


def note_success(state: State, step: Step, spans: Sequence[str], action_id: str) -> None:
    for _ in range(MAX_RACES):
        with suppress(Replaced):
            ledger = Ledger(state, step)
            ledger.note("succeeded", spans)
            if not ledger.writes or state.commit(ledger.changes, action_id, step.now or 0):
                return
    raise Unavailable(TOO_BUSY)


def give_back(state: State, held: Held, action_id: str, now: int) -> Count | None:
    """Take an action's addition out of its total, once."""
    for _ in range(MAX_RACES):
        stored = state.read(held.key, action_id)
        if not stored.earlier:
            return None
        change = Change(held.key, stored.ordinal, stored.total, without(stored.total, [stored.earlier]))
        if state.commit([change], action_id, now):
            ordinal, _, amount = read_entry(stored.earlier)
            return Count(held.name, held.key, stored.ordinal + 1, stored.total, f"-{amount}", ordinal)
    raise Unavailable(TOO_BUSY)
