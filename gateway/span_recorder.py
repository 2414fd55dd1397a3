"""Turns the inbox's traces into evidence. When late spans come, only the steps that they add are recorded."""

import logging
from collections import Counter
from dataclasses import replace
from hashlib import sha256
from typing import TYPE_CHECKING, Final

import msgspec

from execproof.gateway.desk import Client
from execproof.policies.engine import Engine
from execproof.policies.functions.detect import PERSONAL
from execproof.policies.state import open_state
from execproof.producers.capture import capture
from execproof.producers.guard import Guard
from execproof.producers.importers.conversation import Conversation, Step, pair_results
from execproof.producers.importers.exchanges import likeness
from execproof.producers.importers.genai import conversation_of
from execproof.producers.importers.recording import record_steps, started
from execproof.producers.importers.span_inbox import WITHHELD, Recorded, SpanInbox, Waiting
from execproof.producers.importers.span_masking import without_secrets
from execproof.producers.masking import mask
from execproof.producers.past import PastGuard, PastTrace
from execproof.schemas.events import ACTION, IMPORTED, INSTRUCTION, NOTICE, OBSERVATION, Event

if TYPE_CHECKING:
    from execproof.policies.sets import PolicySet

RESULT_SECONDS: Final = 300  # a call that a model asked for waits this long for the span of its tool
RETRY_SECONDS: Final = 60
TIDY_SECONDS: Final = 60

log = logging.getLogger("execproof")


class _Auditor(PastGuard):
    """Follows the live Guard's policies, with counters of its own that outlive the process."""

    def __init__(self, live: Guard) -> None:
        counters = str(live.settings.home / "gateway" / "counters.db")
        super().__init__(None, settings=replace(live.settings, state=counters))
        self._live, self._state = live, open_state(self.settings)
        self._engine: Engine | None = None
        self.engine = self._current

    def _current(self) -> Engine | None:
        live = self._live.engine()
        if live and (self._engine is None or self._engine.policies is not live.policies):
            self._engine = self._make_engine(live.policies)
        return self._engine

    def _make_engine(self, policies: "PolicySet") -> Engine:
        return Engine(policies, self._state, self.settings.opa)

    def keep(self, events: list[Event]) -> None:
        """They reach the spool by way of the inbox's outbox."""


class SpanRecorder:
    def __init__(self, guard: Guard) -> None:
        self.inbox = SpanInbox(guard.settings.home)
        self._auditor = _Auditor(guard)
        self._spooled = False  # whether the spool is known to have all that the outbox holds
        self._next_tidying = 0.0

    def catch_up(self, now: float) -> None:
        """Record the traces that are due. After an error, the next call goes on where this one stopped."""
        spool = self._auditor.recorder.writer
        was_spooled, self._spooled = self._spooled, False
        for events in () if was_spooled else self.inbox.outbox():
            spool.append_whole(events)
        while done := self.inbox.record_next(now, lambda waiting: self._record_or_put_off(waiting, now)):
            if done.events:
                spool.append_whole(done.events)
        self._spooled = True
        if was_spooled and now >= self._next_tidying:
            self._next_tidying = now + TIDY_SECONDS
            self.inbox.tidy(now)

    def _record_or_put_off(self, waiting: Waiting, now: float) -> Recorded:
        try:
            return self._record(waiting, now)
        except Exception:
            log.exception("the spans of trace %s stay in the inbox", waiting.trace_id)
            return Recorded([], waiting.marks, now + RETRY_SECONDS)

    def _record(self, waiting: Waiting, now: float) -> Recorded:
        conversation = conversation_of(waiting.spans)
        if conversation is None:
            return Recorded([], waiting.marks, None)
        steps, due = conversation.steps, None
        pair_results(steps)
        if now < waiting.touched + RESULT_SECONDS and (settled := _settled(steps)) < len(steps):
            steps, due = steps[:settled], waiting.touched + RESULT_SECONDS
        seen: Counter[str] = Counter()
        new, instruction = [], None
        for step in steps:
            seen[mark := _mark(step)] += 1
            if seen[mark] > waiting.marks[mark]:
                new.append(step)
            elif step.kind == INSTRUCTION and not new:
                instruction = step.value
        events = self._events(waiting, conversation, _with_late_results(new), instruction) if new else []
        seen[WITHHELD] = int(any(map(_hides_personal_data, events)))
        return Recorded(events, seen | waiting.marks, due)

    def _events(
        self, waiting: Waiting, conversation: Conversation, steps: list[Step], instruction: str | None
    ) -> list[Event]:
        client = Client(waiting.agent, waiting.trusted)
        identity = conversation.user or None, client.session(conversation.id), conversation.context
        trace = PastTrace(self._auditor, waiting.trace_id, client.agent, *identity, instruction)
        trace.source, trace.flags = "otlp", IMPORTED
        trace.at(started(steps))
        with trace:
            record_steps(trace, steps)
        return trace.events


def _hides_personal_data(event: Event) -> bool:
    return any(place["kind"] in PERSONAL for place in event.details().get("masked", ()))


def _settled(steps: list[Step]) -> int:
    """How many steps can be recorded without parting a call from its result."""
    answered = {step.call for step in steps}
    running: set[Step | None] = set()
    settled = 0
    for count, step in enumerate(steps, 1):
        if step.kind == ACTION:
            if step not in answered:
                break
            running.add(step)
        running.discard(step.call)
        settled = settled if running else count
    return settled


def _mark(step: Step) -> str:
    """Of the masked step, which is the same whether its values were real or stand-ins."""
    subject = step.call or step
    masked = msgspec.structs.replace(subject, value=without_secrets(subject.value))
    return sha256(ascii([bool(step.call), likeness(masked)]).encode()).hexdigest()[:32]


def _with_late_results(steps: list[Step]) -> list[Step]:
    """A result that comes after its call was recorded and closed is kept as a notice."""
    present = set(steps)
    for step in steps:
        if step.kind == OBSERVATION and step.call and step.call not in present:
            result = mask(capture(step.value), personal=True)[0].decode()
            step.kind, step.value, step.call = NOTICE, f"A late result of {step.tool}: {result}", None
    return steps
