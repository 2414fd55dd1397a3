"""What a worker finds about an event, and the violation that tells subscribers of it."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from hashlib import sha256

import msgspec

from execproof.schemas.events import Event, to_json

# Findings that come from execproof itself. Policy files cannot use this prefix.
BUILT_IN = "execproof."
GAP = "execproof.gap"
FORK = "execproof.fork"

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class Finding(msgspec.Struct, frozen=True, gc=False, forbid_unknown_fields=True):
    """One policy that one event broke. It outlives erasure, so it never quotes a recorded value."""

    policy_id: str
    effect: str
    blocked: bool
    reason: str
    source: str = ""  # digest of the policy set or anomaly model behind it
    notify: tuple[str, ...] = ()  # the policy's `on_violation` entries


class FindingsDigest:
    """A seal's commitment to the findings of its trace, in the order found."""

    __slots__ = ("_digest",)

    def __init__(self) -> None:
        self._digest = sha256(b"execproof/findings/v1\0")

    def add(self, seq: int, findings: Sequence[Finding]) -> None:
        for found in findings:
            texts = [found.policy_id, found.effect, found.reason, found.source, *found.notify]
            self._digest.update(seq.to_bytes(8) + bytes([found.blocked]) + len(texts).to_bytes(4))
            for text in map(str.encode, texts):
                self._digest.update(len(text).to_bytes(4) + text)

    def hex(self) -> str:
        return self._digest.hexdigest()


def to_datetime(micros: int) -> datetime:
    return EPOCH + timedelta(microseconds=micros)


def to_micros(moment: datetime) -> int:
    return (moment - EPOCH) // timedelta(microseconds=1)


class Violation(msgspec.Struct, frozen=True):
    """A finding with its place. Delivery is at least once: deduplicate by `id`."""

    id: str
    trace_id: str
    seq: int
    time: datetime
    policy_id: str
    effect: str
    blocked: bool
    reason: str
    source: str
    notify: tuple[str, ...]
    tool: str
    agent: str
    session: str
    user_id: str

    @classmethod
    def of(cls, finding: Finding, event: Event, seq: int, user_id: str, session: str) -> "Violation":
        trace_id = event.trace_id.hex()
        return cls(
            id=sha256(to_json([trace_id, seq, finding.policy_id])).hexdigest()[:32],
            trace_id=trace_id,
            seq=seq,
            time=to_datetime(event.time),
            **msgspec.structs.asdict(finding),
            tool=event.tool,
            agent=event.agent,
            session=session,
            user_id=user_id,
        )


class Rejection(msgspec.Struct, frozen=True):
    """A record that a worker refused, kept whole so that it can be replayed."""

    id: str
    time: datetime
    reason: str
    origin: str  # where it was read: topic, partition and offset, or a spool file
    trace_id: str  # as the record claims; empty if it cannot be read
    record: bytes

    @classmethod
    def of(cls, reason: str, origin: str, record: bytes, trace_id: str = "") -> "Rejection":
        """Its id depends on the record alone, so a record that is read twice is listed once."""
        return cls(sha256(record).hexdigest()[:32], datetime.now(UTC), reason, origin, trace_id, record)
