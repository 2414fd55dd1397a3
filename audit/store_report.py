"""What a check of the whole store found, short of tampering."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from execproof.anchoring.anchors.base import Attestation, Level
from execproof.anchoring.anchors.history import Reading
from execproof.anchoring.evidence import unsettled
from execproof.schemas.errors import EvidenceError, Unavailable


class Covered(NamedTuple):
    """An anchor's newest receipt."""

    size: int
    attestation: Attestation


@dataclass
class StoreReport:
    size: int = 0  # of the newest checkpoint
    note: str = ""  # that checkpoint, as signed
    traces: int = 0
    events: int = 0
    violations: int = 0
    pending: int = 0  # signed events that no checkpoint covers yet
    erasures: int = 0
    erased: int = 0
    unerased: int = 0  # bodies that a logged erasure has yet to remove
    strays: int = 0
    checkpoints: int = 0
    totals: int = 0  # of counters, as events recorded them
    total_gaps: int = 0  # totals that follow an addition which is erased or was never recorded
    outcomes: Counter[str] = field(default_factory=Counter)  # of verdicts
    faults: Counter[str] = field(default_factory=Counter)  # traces with a gap, a fork and so on
    forged: list[str] = field(default_factory=list)  # the first few; each is on record as a violation
    disputes: int = 0  # steps that were judged under other rules of evaluation, and otherwise under ours
    disputed: list[str] = field(default_factory=list)  # the first few
    new_forgery: str = ""  # with the next, the first that the worker flagged and that is not excused
    new_dispute: str = ""
    anchored: list[Covered] = field(default_factory=list)
    readings: list[Reading] = field(default_factory=list)  # one with an `error` could not be checked
    retired: list[str] = field(default_factory=list)  # anchors that could be asked, were they still in use
    lacking_since: dict[Level, int] = field(default_factory=dict)  # the time of the first entry without it

    def check_verdicts(self) -> None:
        advice = f"Once it is dealt with, --excuse {self.size} passes over all that is sealed so far"
        if self.new_forgery:
            raise EvidenceError(f"{self.new_forgery}. The record of it is intact. {advice}")
        if self.new_dispute:
            raise Unavailable(f"{unsettled(self.new_dispute)}. {advice}")

    def reach(self, level: Level) -> int:
        """How many entries of the log have this level."""
        sizes = [size for size, attestation in self.anchored if attestation.level >= level]
        sizes += [reading.size for reading in self.readings if reading.level >= level]
        return self.size if level is Level.SIGNED else min(max(sizes, default=0), self.size)

    def meets(self, level: Level, logged_before: int) -> bool:
        """Whether every entry that was logged before that time has the level."""
        return self.level >= level or (self.reach(level) > 0 and self.lacking_since[level] >= logged_before)

    @property
    def level(self) -> Level:
        """That of the whole log."""
        return max(level for level in Level if level is Level.SIGNED or 0 < self.size == self.reach(level))
