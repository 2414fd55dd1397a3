"""The one form into which every reader turns a past conversation."""

from collections import defaultdict, deque
from hashlib import sha256
from typing import Any, Final

import msgspec

from execproof.producers.capture import capture
from execproof.producers.masking import mask
from execproof.schemas.events import ACTION, OBSERVATION, USAGE, to_json

SYSTEM: Final = "system"  # a system prompt, which is never an instruction
UNPARSED: Final = "unparsed"  # messages that a tracer cut short, kept as the text that is left


class Step(msgspec.Struct, eq=False):
    kind: str  # an event's kind, or SYSTEM
    value: Any  # a text, an action's parameters, an observation's result, or a model call's usage
    tool: str = ""
    call_id: str = ""  # the source's own, which may be empty or repeat
    failed: bool = False
    time: int | None = None  # microseconds since 1970
    call: "Step | None" = None  # the action that an observation answers


class Conversation(msgspec.Struct):
    id: str  # becomes the session; empty if the source has none
    steps: list[Step]
    agent: str = ""
    user: dict[str, Any] = {}
    context: dict[str, Any] = {}
    origin: str = ""  # file and line, for messages

    def digests(self) -> tuple[str, str]:
        """The usual trace id, and a hash of the real content if that id leaves out a masked value.

        A short secret could be found from the second, so it must never be stored without a key.
        Without an id, personal data stays in the first, since it may be all that tells two apart.
        """
        steps = [[step.kind, step.tool, step.value, step.time] for step in self.steps if step.kind != USAGE]
        public, hidden = sha256(b"execproof/import/v1\0"), []
        for part in [self.id, self.user, self.context.get("otel_trace_id", "")], *steps:
            canonical = msgspec.to_builtins(capture(part), order="sorted")
            content, _, masked = mask(canonical, personal=bool(self.id))
            public.update(content)
            hidden += [canonical] if masked else []
        return public.hexdigest()[:32], sha256(
            public.digest() + to_json(hidden)
        ).hexdigest() if hidden else ""


def pair_results(steps: list[Step]) -> None:
    """Give each observation its action.

    Call ids may be missing or reused, so a result answers the first unanswered call of that id (else that
    tool) in the latest group of calls that has one.
    """
    waiting: defaultdict[tuple[str, str], list[deque[Step]]] = defaultdict(list)
    in_group: set[tuple[str, str]] = set()
    answered = {step.call for step in steps}
    for step in steps:
        if step.kind == ACTION:
            for key in ("id", step.call_id), ("tool", step.tool), ("any", ""):
                if key not in in_group:
                    in_group.add(key)
                    waiting[key].append(deque())
                waiting[key][-1].append(step)
            continue
        in_group.clear()
        if step.kind != OBSERVATION or step.call:
            continue
        keys = [("id", step.call_id), ("id", "")] if step.call_id else [("tool", step.tool), ("any", "")]
        for groups in (waiting[key] for key in keys):
            while groups and step.call is None:
                call = groups[-1].popleft()
                if not groups[-1]:
                    groups.pop()
                if call not in answered:
                    answered.add(call)
                    step.call, step.tool = call, call.tool
