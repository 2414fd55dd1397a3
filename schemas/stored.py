"""What the store holds, in the shape in which workers write it and verifiers read it."""

import msgspec

from execproof.schemas.entries import Entry
from execproof.schemas.events import Event
from execproof.schemas.findings import Finding


class RunSignature(msgspec.Struct, frozen=True, gc=False):
    """Kept with the last event of a run. It covers the writer's positions from `first` to that event."""

    first: int
    key_id: str
    recovered: bool
    signature: bytes


class StoredEvent(msgspec.Struct, gc=False):
    event: Event
    started: int  # the time of the trace's first leaf, which places the trace in the table
    seq: int
    user_id: str  # with `session`, copied from the writer's `start` event; empty once that is erased
    session: str
    signed: RunSignature | None
    findings: tuple[Finding, ...]


class TraceSummary(msgspec.Struct, gc=False):
    trace_id: str
    started: int
    agent: str
    user_id: str  # with `session`, that of the trace's first leaf
    session: str
    events: int
    partition: int
    sealed: int = 0  # the size of its largest logged seal
    seal_index: int = 0  # that seal's place in the log


class LogRow(msgspec.Struct, gc=False):
    index: int
    offset: int  # in the seals topic; embedded, the index
    logged: int
    entry: Entry
    nodes: bytes  # the leaf's hash, then that of each perfect subtree that it completes


class StoredCheckpoint(msgspec.Struct, frozen=True):
    size: int
    note: str
    time: int


class StoredReceipt(msgspec.Struct, frozen=True):
    """An anchor's answer for the checkpoint of `size`."""

    size: int
    anchor: str  # its name in the home
    kind: str
    receipt: bytes
    time: int
