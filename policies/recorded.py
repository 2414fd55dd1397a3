"""Reading a trace's events back into the steps that policies judge."""

from decimal import Decimal
from typing import Any

import msgspec

from execproof.policies.claims import Claims
from execproof.policies.scope import Masked
from execproof.policies.step import ACTION_STAGE, RESULT_STAGE, USAGE_STAGE, Record, Step
from execproof.policies.values import UNKNOWN
from execproof.schemas import events
from execproof.schemas.events import BLOCKED, DIGEST, FAILED, JSON, UNTIMED, Event

STAGES = {
    events.ACTION: ACTION_STAGE,
    events.OBSERVATION: RESULT_STAGE,
    events.INSTRUCTION: "instruction",
    events.ANSWER: "answer",
    events.USAGE: USAGE_STAGE,
}
_REMEMBERED = frozenset({events.ACTION, events.OBSERVATION, events.INSTRUCTION, events.START})
UNREADABLE = (msgspec.MsgspecError, ValueError, ArithmeticError, RecursionError)
_KEPT_INSTRUCTIONS = 4  # a call that races a new instruction names an earlier one


class Detail(msgspec.Struct, gc=False):
    """The parts of an event's detail that concern policies."""

    id: str | int | None = None
    policy: Record | None = None
    masked: list[dict[str, str]] | None = None
    instruction: int | msgspec.UnsetType | None = msgspec.UNSET
    cost: Any = None
    approval: str | None = None
    finding: dict[str, str] | None = None


NO_DETAIL = Detail()
_decode_detail = msgspec.json.Decoder(Detail, float_hook=Decimal).decode
_decode_content = msgspec.json.Decoder(float_hook=Decimal).decode


def detail_of(event: Event) -> Detail:
    """Raises one of UNREADABLE."""
    detail = _decode_detail(event.detail) if event.detail else NO_DETAIL
    if detail.masked and not all(entry.get("kind") and entry.get("placeholder") for entry in detail.masked):
        raise ValueError("an entry of `masked` has no kind or placeholder")
    return detail


def content_of(event: Event | None) -> Any:
    if event is None or not event.salt or event.flags & DIGEST:
        return UNKNOWN
    try:
        return _decode_content(event.content) if event.flags & JSON else event.content.decode()
    except UNREADABLE:
        return None


class Writer(msgspec.Struct, gc=False):
    """What is remembered of one writer's chain."""

    next: int = 0
    broken: bool = False  # an event is missing or erased
    start: tuple[Event, Detail] | None = None
    identity: tuple[Any, Any] | None = None  # context and session, once decoded
    instructions: dict[int, tuple[Event, Detail]] = {}
    running: dict[Any, tuple[Event, Detail]] = {}  # by action id
    attempted: set[str] = set()
    ended: dict[str, int] = {}  # when each tool first returned or raised
    succeeded: dict[str, int] = {}
    denied: Claims | None = None  # action ids
    counts: Claims | None = None  # of trace counters: each ordinal's total, and the call that added it


class RecordedTrace(msgspec.Struct, gc=False):
    """For each event in order, call `enter`, then `step` as needed, then `leave`."""

    writers: dict[bytes, Writer] = {}
    attempted: set[str] = set()
    succeeded: set[str] = set()
    has_gap: bool = False
    _instruction: tuple[Event, Detail] | None = None  # the latest of any writer
    _step: tuple[Step, Masked] | None = None  # this event's, if it does not depend on `as_decided`

    def enter(self, event: Event) -> Writer:
        writer = self.writers.get(event.writer)
        if writer is None:
            writer = self.writers[event.writer] = Writer()
        if event.position != writer.next:
            writer.broken = self.has_gap = True
        if not event.salt:
            writer.broken = True
        writer.next = event.position + 1
        return writer

    def leave(self, writer: Writer, event: Event, detail: Detail) -> None:
        kind, self._step = event.kind, None
        if kind not in _REMEMBERED:
            return
        tool = event.tool
        if kind == events.ACTION:
            if event.flags & BLOCKED:
                writer.denied = writer.denied or Claims()
                writer.denied.admit(detail.id)
            else:
                writer.running[detail.id] = event, detail
                writer.attempted.add(tool)
                self.attempted.add(tool)
        elif kind == events.OBSERVATION:
            if writer.running.pop(detail.id, None) or event.erased or writer.broken:
                writer.ended.setdefault(tool, event.time)
                if not event.flags & FAILED:
                    writer.succeeded.setdefault(tool, event.time)
                    self.succeeded.add(tool)
        elif kind == events.INSTRUCTION and not event.flags & BLOCKED:
            writer.instructions[event.position] = self._instruction = event, detail
            if len(writer.instructions) > _KEPT_INSTRUCTIONS:
                del writer.instructions[next(iter(writer.instructions))]
        elif kind == events.START and writer.start is None:
            writer.start, writer.identity = (event, detail), None

    def step(self, writer: Writer, event: Event, detail: Detail, as_decided: bool) -> tuple[Step, Masked]:
        """`as_decided` asks for what the writer saw; otherwise the whole trace fills in what it did not."""
        if self._step:
            return self._step
        stage = STAGES[event.kind]
        context, session = writer.identity or self._identify(writer)
        now = None if event.flags & UNTIMED else event.time
        step = Step(stage, event.tool, None, event.agent, context, session, event.trace_id.hex(), now)
        step.attempted, step.succeeded = self.attempted, self.succeeded
        masked = {}
        if detail.masked:
            masked[stage if stage in (ACTION_STAGE, RESULT_STAGE, USAGE_STAGE) else "text"] = detail.masked
        if writer.start and writer.start[1].masked:
            masked["context"] = writer.start[1].masked
        if stage == ACTION_STAGE:
            step.params, step.cost = content_of(event), detail.cost
        elif stage == RESULT_STAGE:
            action, about = writer.running.get(detail.id, (None, NO_DETAIL))
            step.params, step.cost, step.result = content_of(action), about.cost, content_of(event)
            if about.masked:
                masked["action"] = about.masked
        elif stage == USAGE_STAGE:
            step.tool, step.usage = "", content_of(event)
        else:
            step.tool, step.text = "", content_of(event)

        named = detail.instruction
        instruction = None
        if isinstance(named, int) and (named >= 0 or as_decided):  # below 0, another writer recorded it
            instruction = writer.instructions.get(named)
            step.last_instruction = UNKNOWN
        elif not as_decided:
            instruction = self._instruction
            step.last_instruction = UNKNOWN if self.has_gap or isinstance(named, int) else None
        elif named is msgspec.UNSET and stage != ACTION_STAGE:
            step.last_instruction = UNKNOWN
        if instruction is not None:
            step.last_instruction = content_of(instruction[0])
            if instruction[1].masked:
                masked["trace"] = instruction[1].masked
        if isinstance(named, int) and named >= 0:
            self._step = step, masked
        return step, masked

    def _identify(self, writer: Writer) -> tuple[Any, Any]:
        declared = (content_of(writer.start[0]) or {}) if writer.start else UNKNOWN if writer.broken else {}
        if not isinstance(declared, dict):
            writer.identity = UNKNOWN, UNKNOWN
            return writer.identity
        context, user, session = (declared.get(name) for name in ("context", "user", "session"))
        context = dict(context) if isinstance(context, dict) else {}
        if user is not None:
            context["user"] = user
        writer.identity = context, None if session is None else str(session)
        return writer.identity
