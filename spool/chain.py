"""One writer's place in one trace, and the signing of its events."""

from collections.abc import Iterable
from os import register_at_fork, urandom
from struct import Struct

from execproof.schemas.events import (
    MAX_RUN_BYTES,
    NO_HASH,
    SALT_BYTES,
    Event,
    Run,
    hash_event,
    link,
    run_message,
)
from execproof.schemas.keys import SigningKey

_HEADER_BYTES = 96  # about what an event weighs in a record, beside its body and tool

# An event before it has its place: time, kind, tool, verdict, flags, detail and content.
Parts = tuple[int, str, str, str, int, bytes, bytes]

_SALT_BLOCK = Struct(f"{SALT_BYTES}s" * 256)
_salts: list[bytes] = []
register_at_fork(after_in_child=_salts.clear)


def _salt() -> bytes:
    """Drawn in blocks, to spare each event a system call. Ids are not: a cloned machine would repeat them."""
    try:
        return _salts.pop()
    except IndexError:
        _salts.extend(_SALT_BLOCK.unpack(urandom(_SALT_BLOCK.size)))
        return _salt()


class Chain:
    __slots__ = ("agent", "head", "position", "trace_id", "writer")

    def __init__(self, trace_id: bytes, agent: str) -> None:
        self.trace_id = trace_id
        self.agent = agent
        self.writer = urandom(8)
        self.position = 0
        self.head = NO_HASH

    def extend(
        self, time: int, kind: str, tool: str, verdict: str, flags: int, detail: bytes, content: bytes
    ) -> Event:
        event = Event(
            self.trace_id, self.writer, self.position, time, kind, self.agent, tool, verdict, flags,
            _salt(), detail, content,
        )  # fmt: skip
        self.head = link(event, self.head)
        self.position += 1
        return event


def into_runs(events: Iterable[Event]) -> list[list[Event]]:
    """Group events by writer, in order, starting a new run at a gap or at the size limit."""
    runs: list[list[Event]] = []
    filling: dict[bytes, tuple[list[Event], int]] = {}
    for event in events:
        weight = _HEADER_BYTES + len(event.tool) + len(event.detail) + len(event.content)
        run, size = filling.get(event.writer) or ([], 0)
        if not run or size + weight > MAX_RUN_BYTES or run[-1].position + 1 != event.position:
            run, size = [], 0
            runs.append(run)
        run.append(event)
        filling[event.writer] = run, size + weight
    return runs


def sign_runs(events: Iterable[Event], key: SigningKey, *, recovered: bool = False) -> list[Run]:
    return [
        Run(run, key.id, recovered, key.sign(run_message(hash_event(run[-1]), run[0].position, recovered)))
        for run in into_runs(events)
    ]
