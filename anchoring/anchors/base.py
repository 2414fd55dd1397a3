"""What every kind of anchor provides.

An `Anchor` talks to an outside service and stays in the home. Its `Pin` is public, goes into trust
files, and judges what the service returned with no network and no optional library.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime
from enum import IntEnum
from pathlib import Path
from typing import Annotated, ClassVar, NamedTuple, TypeVar

import msgspec

from execproof.anchoring.checkpoint import Checkpoint
from execproof.anchoring.merkle import NodeReader
from execproof.schemas.errors import EvidenceError, InputError
from execproof.schemas.keys import PublicKey

NAME_PATTERN = r"\A[a-z0-9][a-z0-9_-]{0,63}\Z"

Name = Annotated[str, msgspec.Meta(pattern=NAME_PATTERN)]
_Struct = TypeVar("_Struct", bound=msgspec.Struct)


class Level(IntEnum):
    """How far a checkpoint is out of its operator's hands."""

    SIGNED = 1
    TIMESTAMPED = 2
    WITNESSED = 3

    def __str__(self) -> str:
        return self.name.lower()


class Attestation(NamedTuple):
    """What one checked receipt amounts to."""

    anchor: str
    kind: str
    level: Level
    time: datetime | None  # only where the anchor itself signed a time
    reference: str  # what to look up at the anchor
    meaning: str  # what it does and does not prove


@dataclass(frozen=True)
class Log:
    """The log as an anchor sees it."""

    origin: str
    key: PublicKey  # the one that signs now
    latest: Callable[[], str]  # the newest signed checkpoint; that of the empty tree before any entry
    read_nodes: NodeReader
    folder: Path  # for what an anchor must remember across restarts


class Tagged(msgspec.Struct, frozen=True, forbid_unknown_fields=True, tag_field="kind"):
    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)


class Pin(Tagged, frozen=True):
    name: Name

    level: ClassVar[Level] = Level.SIGNED  # what a receipt reaches offline
    meaning: ClassVar[str]

    def check(self, reply: bytes, note: str) -> Attestation:
        """Raise EvidenceError unless `reply`, from `Anchor.submit`, is about this checkpoint."""
        raise NotImplementedError

    def is_like(self, other: "Pin") -> bool:
        """Whether receipts made for either pin hold under the other."""
        return self == other

    def attest(self, reference: str, time: datetime | None = None) -> Attestation:
        return Attestation(self.name, self.kind, self.level, time, reference, self.meaning)


class Anchor(Tagged, frozen=True):
    """Its methods raise Unavailable if the service fails, and EvidenceError if it contradicts the log."""

    pin: Pin

    level_read_back: ClassVar[Level | None] = None  # None if the service cannot be asked what it holds
    least_pause: ClassVar[float] = 1  # between hurried submissions, in seconds
    usual_pause: ClassVar[float | None] = None  # in place of the `anchor_seconds` setting

    def place(self) -> str:
        """Where the anchor is, without any secret."""
        raise NotImplementedError

    def submit(self, note: str, log: Log) -> bytes:
        """Lodge a signed checkpoint and return the reply to keep. Doing it twice is harmless."""
        raise NotImplementedError

    def held(self, log: Log) -> Iterable[Checkpoint]:
        """The checkpoints of this log that the service holds now."""
        raise NotImplementedError


def read_saved(path: Path, shape: type[_Struct]) -> _Struct:
    """A file in the home's `anchors` folder."""
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=shape)
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise InputError(f"{path}: {error}") from None


def decode_exactly(raw: bytes, shape: type[_Struct], what: str) -> _Struct:
    """Read JSON that we wrote, refusing any other spelling of it."""
    try:
        value = msgspec.json.decode(raw, type=shape)
    except (ValueError, msgspec.DecodeError) as error:
        raise EvidenceError(f"{what} is malformed: {str(error)[:200]!r}") from None
    if msgspec.json.encode(value) != raw:
        raise EvidenceError(f"{what} is not in canonical form")
    return value
