"""One step's reads and writes of the state store: its counters, and its place in history.

A history fact is kept as a counter that is added to once, so both commit in one atomic step.
"""

from collections.abc import Sequence
from decimal import Decimal

import msgspec

from execproof.policies.counters import KEEP_IDLE, Counter, Demand
from execproof.policies.scope import Scope
from execproof.policies.sets import PolicySet
from execproof.policies.state.base import Change, Reading, State
from execproof.policies.step import Count, Step, user_id_of
from execproof.policies.values import Doubt
from execproof.schemas.errors import Unavailable

MAX_RACES = 1000  # each lost race means that another call went through
_ONE = Decimal(1)


class Held(msgspec.Struct, frozen=True, gc=False):
    """An addition that may have to be given back."""

    name: str  # of the counter; empty for a history fact
    key: str
    only_successes: bool = False


def counter_key(state: State, set_name: str, counter: Counter, series: tuple[str, ...]) -> str:
    return state.key("counter", set_name, counter.name, counter.window, *series)


def fact_key(state: State, step: Step, fact: str, span: str, tool: str) -> str:
    return state.key(fact, span, (step.session or "") if span == "session" else step.trace_id, tool)


def spans_to_note(policies: PolicySet, step: Step, fact: str) -> list[str]:
    """Where other writers may look for this call."""
    spans = ["session"] if policies.session_history and step.session else []
    watched = policies.trace_history
    if watched and ((fact, step.tool) in watched or (fact, None) in watched):
        spans.append("trace")
    return spans


class Ledger:
    def __init__(self, state: State, step: Step, action_id: str) -> None:
        self._state, self._step, self._action_id = state, step, action_id
        self._changes: list[Change] = []
        self._added: list[tuple[Count, Decimal]] = []
        self._writes = False
        self.guessed = False  # then the totals are known to be right only once `commit` succeeds
        self.counts: list[Count] = []
        self.held: list[Held] = []

    def read(self, set_name: str, demand: Demand, scope: Scope, may_guess: bool) -> None:
        """Put the counter's total in the scope, and prepare the step's addition."""
        counter, series, state, now = demand.counter, demand.series, self._state, self._step.now or 0
        if isinstance(series, Doubt):
            scope.totals[counter.name] = series
            return
        key = counter_key(state, set_name, counter, series)
        since = now - counter.rolling if counter.rolling else None
        amount = demand.amount if isinstance(demand.amount, Decimal) else None
        if may_guess and amount is not None and since is None and (stored := state.guess(key)):
            self.guessed = True
        else:
            stored = state.read(key, "" if amount is None else self._action_id, since)
        seen = stored
        if stored.earlier is not None:  # the same action again: it reads what it first read
            if stored.earlier.amount != amount:
                raise Unavailable("this action's id was already counted with another amount")
            seen = Reading(stored.earlier.ordinal - 1, stored.earlier.before)
        scope.totals[counter.name] = seen.total
        count = Count(counter.name, key, seen.ordinal, str(seen.total))
        self.counts.append(count)
        change = Change(key, stored)
        self._changes.append(change)
        if amount is None:
            return
        self._added.append((count, amount))
        self.held.append(Held(counter.name, key, counter.form.count == "successes"))
        if stored.earlier is None:
            change.amount, change.expires, change.since = amount, now + counter.keep, since
            change.owner = self._owner(counter, series[1:])
            self._writes = True

    def note(self, fact: str, spans: Sequence[str]) -> None:
        for span in spans:
            key = fact_key(self._state, self._step, fact, span, self._step.tool)
            stored = self._state.read(key)
            if not stored.total:
                owner = self._state.owner(user_id_of(self._step.context))
                self._changes.append(Change(key, stored, _ONE, owner, (self._step.now or 0) + KEEP_IDLE))
                self.held.append(Held("", key))
                self._writes = True

    def commit(self) -> bool:
        """False if another call changed a total first."""
        if self._writes and not self._state.commit(self._changes, self._action_id, self._step.now or 0):
            return False
        for count, amount in self._added:
            count.ordinal, count.add = count.ordinal + 1, str(amount)
        return True

    def _owner(self, counter: Counter, labels: Sequence[str]) -> str:
        """A total is erased with a user only if it is that user's alone: a team's total stays."""
        user_id = user_id_of(self._step.context)
        if not user_id:
            return ""
        user = self._step.context["user"]
        personal = user_id in labels or user.get("email") in labels or user.get("phone") in labels
        return self._state.owner(user_id) if personal or counter.window in ("trace", "session") else ""


def give_back(state: State, held: Held, action_id: str, now: int) -> Count | None:
    """Take an action's addition out of its total, once."""
    for _ in range(MAX_RACES):
        stored = state.read(held.key, action_id)
        if stored.earlier is None:
            return None
        amount = stored.earlier.amount.copy_negate()
        if state.commit([Change(held.key, stored, amount)], action_id, now):
            return Count(
                held.name,
                held.key,
                stored.ordinal + 1,
                str(stored.total),
                str(amount),
                stored.earlier.ordinal,
            )
    raise Unavailable("the state store is too busy")
