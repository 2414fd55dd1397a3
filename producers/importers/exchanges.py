"""Rebuilds conversations from model calls, whose requests repeat the turns before them."""

import json
from collections import Counter
from collections.abc import Hashable
from typing import Any

from execproof.producers.importers.conversation import SYSTEM, Conversation, Step
from execproof.producers.importers.messages import (
    as_list,
    as_object,
    first,
    steps_of,
    steps_of_all,
    to_time,
    usage_steps,
)
from execproof.schemas.events import ACTION, ANSWER, OBSERVATION, THOUGHT, USAGE

_FROM_MODEL = (THOUGHT, ANSWER, ACTION)


def likeness(step: Step) -> Hashable:
    """What stays the same when a step is sent again, perhaps by another layer of instrumentation."""
    if step.kind == OBSERVATION and step.call_id:
        return OBSERVATION, step.call_id
    kind = ANSWER if step.kind == THOUGHT else step.kind
    try:
        return kind, step.tool, json.dumps(step.value, sort_keys=True, default=str)
    except TypeError:  # a Python literal with keys of mixed types
        return kind, step.tool, repr(step.value)


class Transcript:
    """The steps of successive model calls, each counted once."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._seen: Counter[Hashable] = Counter()
        self._replies: set[Hashable] = set()

    def add(self, request: list[Step], response: list[Step], *, repeats_history: bool = True) -> None:
        last = max((index for index, step in enumerate(request) if step.kind in _FROM_MODEL), default=-1)
        prompt = (likeness(request[last]), request[last].call_id) if last >= 0 else None
        sent: Counter[Hashable] = Counter()
        for index, step in enumerate(request):
            key = likeness(step)
            sent[key] += 1
            is_new = sent[key] > self._seen[key] or (not repeats_history and step.kind != SYSTEM)
            if prompt and index > last:  # where history is trimmed, a second "yes" is new by what it answers
                is_new |= (prompt, key) not in self._replies
                self._replies.add((prompt, key))
            if is_new and step.kind != USAGE:
                self._keep(step)
        for step in response:
            self._keep(step)

    def _keep(self, step: Step) -> None:
        self.steps.append(step)
        self._seen[likeness(step)] += 1


def request_steps(request: dict[str, Any]) -> list[Step]:
    """The steps in a request body of the OpenAI chat, OpenAI Responses, Anthropic or Gemini APIs."""
    messages = first(request, "messages", "input", "contents")
    if messages is None:
        raise ValueError("a request needs `messages` or `input`")
    if isinstance(messages, str) and "messages" not in request:
        messages = [{"role": "user", "content": messages}]
    system = first(request, "system", "instructions")
    prompt = steps_of({"role": "system", "content": system}) if system else []
    return prompt + steps_of_all(messages)


def response_steps(response: dict[str, Any]) -> list[Step]:
    if "role" in response:
        return steps_of(response)
    choices = [as_object(choice, "a choice") for choice in as_list(response.get("choices"), "`choices`")]
    if not choices and not response.keys() & {"output", "error"}:
        raise ValueError("a response needs `content`, `choices`, `output` or `error`")
    steps = steps_of(choices[0].get("message")) if choices else steps_of_all(response.get("output"))
    if steps and steps[-1].kind == ACTION:  # words on the way to a tool are not the reply
        for step in steps:
            step.kind = THOUGHT if step.kind == ANSWER else step.kind
    return usage_steps(response.get("usage"), response.get("model")) + steps


class Exchanges:
    """Sorts `{request, response}` pairs into conversations, however they interleave."""

    def __init__(self) -> None:
        self.conversations: list[Conversation] = []
        self._continued_by: dict[Hashable, Transcript] = {}
        self._unanswered: dict[Hashable, Transcript] = {}  # by the request, which may be retried

    def add(self, exchange: dict[str, Any], origin: str) -> None:
        request = as_object(exchange["request"], "`request`")
        response = as_object(exchange["response"] or {"error": None}, "`response`")
        sent, received = request_steps(request), response_steps(response)
        time = to_time(first(response, "created_at", "created") or exchange.get("timestamp"))
        for step in sent + received:
            step.time = step.time or time
        # A request goes on from the response that it names, else from the model's last turn that it repeats.
        held = first(request, "previous_response_id", "conversation")
        opening = next((likeness(step) for step in sent if step.kind != SYSTEM), None)
        turns = [step for step in reversed(sent) if step.kind in _FROM_MODEL]
        links = [str(held)] if held else [_link(step, opening) for step in turns]
        links += [likeness(step) for step in turns[:1]]  # the opening may have been trimmed away
        transcript = next((self._continued_by[link] for link in links if link in self._continued_by), None)
        attempt = tuple(map(likeness, sent)) if self._unanswered or not received else ()
        transcript = self._unanswered.pop(attempt, transcript)
        if transcript is None:
            transcript = Transcript()
            self.conversations.append(
                Conversation(str(response.get("id") or ""), transcript.steps, origin=origin)
            )
        if not received:
            self._unanswered[attempt] = transcript
        transcript.add(sent, received, repeats_history=not held)
        for name in filter(None, [response.get("id"), request.get("conversation")]):
            self._continued_by[str(name)] = transcript
        for step in received:
            self._continued_by[_link(step, opening)] = self._continued_by[likeness(step)] = transcript


def _link(step: Step, opening: Hashable) -> Hashable:
    return likeness(step), step.call_id, opening
