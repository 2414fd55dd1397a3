"""Records conversations through a Guard, which judges and counts their calls as it would live ones."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final

from execproof.producers.call import Call
from execproof.producers.importers.conversation import Conversation, Step, pair_results
from execproof.producers.past import PastGuard, PastTrace
from execproof.schemas.errors import InputError
from execproof.schemas.events import ACTION, OBSERVATION, USAGE, Event
from execproof.schemas.keys import Keyring
from execproof.schemas.settings import Settings

LOOKUP_STEPS: Final = 20_000  # conversations wait until they have this many steps, for one look in the store


def started(steps: list[Step]) -> int | None:
    return next((step.time for step in steps if step.time is not None), None)


def record_steps(trace: PastTrace, steps: list[Step], failure: re.Pattern[str] | None = None) -> None:
    """Record steps in an open trace. A step without a time takes that of the one before it."""
    pair_results(steps)
    running: dict[Step | None, Call] = {}
    time = started(steps)
    for step in steps:
        time = time if step.time is None else step.time
        trace.at(time)
        if step.kind == ACTION:
            running[step] = trace.guard.begin(step.tool, step.value, trace=trace, call_id=step.call_id)
        elif step.kind == OBSERVATION and (call := running.pop(step.call, None)):
            says_so = failure and isinstance(step.value, str) and failure.search(step.value)
            call.finish(step.value, failed=step.failed or bool(says_so))
        elif step.kind == USAGE:
            trace.usage(**step.value)
        else:  # this includes a result whose call the source has lost
            trace.note(step.kind, step.value)
    for call in running.values():
        call.release()


@dataclass
class Outcome:
    trace_ids: list[str] = field(default_factory=list)
    actions: int = 0
    skipped: int = 0
    unevaluated: Counter[str] = field(default_factory=Counter)  # by policy, for want of the source's times


class Importer(PastGuard):
    """Each conversation is recorded whole or not at all. `outcome` is right even after an error."""

    def __init__(
        self,
        policies: Path | None,
        settings: Settings,
        *,
        policy_set: str | None = None,
        agent: str | None = None,
        failure: re.Pattern[str] | None = None,
    ) -> None:
        super().__init__(policies, agent or "imported", policy_set=policy_set, settings=settings)
        self.outcome = Outcome()
        self._names_agent = bool(agent)
        self._failure = failure
        self._pseudonym = Keyring(settings.home).pseudonym
        self._key_name = self._pseudonym("\0variants")[:8]
        self._seen: dict[str, str] = {}  # this and the next have each trace id's variant
        self._known: Mapping[str, str] = {}

    def run(
        self, conversations: Iterable[Conversation], known: Callable[[list[str]], Mapping[str, str]]
    ) -> None:
        """`known` says which of some trace ids the store already holds, each with its variant."""
        for batch in _batches(conversations):
            names = [
                (usual, real and self._pseudonym(real)) for usual, real in map(Conversation.digests, batch)
            ]
            self._known = known([name for pair in names for name in pair if name])
            for conversation, (usual, keyed) in zip(batch, names, strict=True):
                variant = keyed and f"{self._key_name}:{keyed}"
                is_twin = keyed in self._known or (keyed and self._is_taken(usual, variant))
                trace_id = keyed if is_twin else usual
                is_repeat = trace_id in self._seen
                self._seen[trace_id] = self._known.get(trace_id, variant)
                self.outcome.skipped += is_repeat or trace_id in self._known
                # A stored one is judged again but not kept, so that totals across traces stay the same.
                if not is_repeat and (trace_id not in self._known or self.engine()):
                    self._record(conversation, trace_id, variant)

    def _is_taken(self, trace_id: str, variant: str) -> bool:
        """Whether the id belongs to a conversation with other masked values.

        One that was erased, or imported under another home's key, cannot be compared and counts as the same.
        """
        holder = self._seen.get(trace_id) or self._known.get(trace_id, "")
        return holder.startswith(self._key_name) and holder != variant

    def _record(self, conversation: Conversation, trace_id: str, variant: str) -> None:
        try:
            with self.past_trace(
                trace_id,
                "import",
                variant=variant,
                started=started(conversation.steps),
                agent=None if self._names_agent else conversation.agent or None,
                user=conversation.user or None,
                session=conversation.id or trace_id,
                context=conversation.context,
            ) as trace:
                record_steps(trace, conversation.steps, self._failure)
        except InputError as error:
            raise InputError(f"{conversation.origin}: {error}") from None

    def keep(self, events: list[Event]) -> None:
        trace_id = events[0].trace_id.hex()
        if trace_id in self._known:
            return
        super().keep(events)
        self.outcome.trace_ids.append(trace_id)
        for event in events:
            self.outcome.actions += event.kind == ACTION
            if b'"unevaluated"' in event.detail:
                self.outcome.unevaluated.update(event.details().get("policy", {}).get("unevaluated", ()))


def _batches(conversations: Iterable[Conversation]) -> Iterator[list[Conversation]]:
    """What was read before an error is still handed on, so an import always stops at the bad line."""
    batch: list[Conversation] = []
    steps = 0
    try:
        for conversation in conversations:
            batch.append(conversation)
            steps += len(conversation.steps)
            if steps >= LOOKUP_STEPS:
                yield batch
                batch, steps = [], 0
    except InputError:
        yield batch
        raise
    yield batch
