"""Comparing checkpoints held elsewhere with the log as it is now, which shows a rollback or a fork."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from execproof.anchoring.anchors.base import Anchor, Level, Log
from execproof.anchoring.checkpoint import Checkpoint, parse_checkpoint
from execproof.anchoring.merkle import roots_at
from execproof.schemas.errors import EvidenceError, ExecproofError, Unavailable

_BATCH = 500


class Reading(NamedTuple):
    """What asking one anchor showed. Unless `error` is None, the level is only `signed`."""

    anchor: str
    kind: str
    level: Level
    size: int  # the level holds for this many entries of the log
    checkpoints: int
    error: EvidenceError | Unavailable | None

    @property
    def meaning(self) -> str:
        if self.error:
            return str(self.error).removeprefix(f"anchor {self.anchor}: ")
        if not self.size:
            return "It holds no checkpoint of this log yet."
        agreement = f"What it holds now agrees with the log's first {self.size} entries"
        if self.level is Level.WITNESSED:
            return f"{agreement}, so those were not rolled back or forked; it says nothing of later ones."
        return f"{agreement}, but whoever runs it can remove checkpoints unseen."


def check_history(held: Iterable[Checkpoint], log: Log) -> tuple[int, int]:
    """Raise EvidenceError unless the log extends each checkpoint. Returns their largest size and number."""
    largest = number = 0
    for batch in _batches(held):
        size = parse_checkpoint(log.latest()).size  # read last, so that a growing log is never behind
        largest, number = max(largest, *(checkpoint.size for checkpoint in batch)), number + len(batch)
        if largest > size:
            raise EvidenceError(f"the log was rolled back: it had size {largest}, and now has {size}")
        for checkpoint, root in zip(
            batch, roots_at([one.size for one in batch], log.read_nodes), strict=True
        ):
            if checkpoint.root != root:
                raise EvidenceError(f"the log was forked: it had another root at size {checkpoint.size}")
    return largest, number


def read_back(anchor: Anchor, log: Log, receipted: int = 0) -> Reading | None:
    """None for an anchor that cannot be asked. `receipted` is the size in its newest receipt."""
    if anchor.level_read_back is None:
        return None
    name = anchor.pin.name
    try:
        size, number = check_history(anchor.held(log), log)
        if size < receipted:
            raise Unavailable(
                f"it no longer holds the checkpoint of size {receipted}, for which there is a receipt"
            )
    except ExecproofError as error:
        family = EvidenceError if isinstance(error, EvidenceError) else Unavailable
        return Reading(name, anchor.kind, Level.SIGNED, 0, 0, family(f"anchor {name}: {error}"))
    return Reading(name, anchor.kind, anchor.level_read_back if size else Level.SIGNED, size, number, None)


def _batches(held: Iterable[Checkpoint]) -> Iterator[list[Checkpoint]]:
    """What came before an outage is still judged, so that an outage cannot hide a fork."""
    batch: list[Checkpoint] = []
    outage = None
    try:
        for checkpoint in held:
            batch.append(checkpoint)
            if len(batch) == _BATCH:
                yield batch
                batch = []
    except Unavailable as error:
        outage = error
    if batch:
        yield batch
    if outage:
        raise outage
