"""The writers' chains within one trace. Workers and verifiers judge them with the same code."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from operator import attrgetter
from typing import Final

import msgspec

from execproof.anchoring.merkle import HASH_SIZE
from execproof.schemas.events import END, Event

GAP: Final = "gap"
FORK: Final = "fork"
RECOVERED: Final = "recovered"
UNFINISHED: Final = "unfinished"

_FIRST = attrgetter("first")


class _Stretch(msgspec.Struct, gc=False):
    """A writer's positions from `first` up to `stop`. The first event to claim a position keeps it."""

    first: int
    stop: int
    previous: bytes  # what the first event says of the one before it
    hashes: bytearray
    ended: bool = False  # its last event is an `end`

    def has(self, position: int, event_hash: bytes) -> bool:
        return self.hashes.startswith(event_hash, HASH_SIZE * (position - self.first))


class Chains:
    """It keeps 32 bytes for each event, since any of them can be repeated or forked later."""

    __slots__ = ("_chains", "_forks", "_misfilled", "_open", "recovered")

    def __init__(self) -> None:
        self._chains: dict[bytes, list[_Stretch]] = {}  # in order; the first starts at 0 and may be empty
        self._forks: set[bytes] | None = None
        self._misfilled = False  # a gap's last position went to an event of another history
        self._open = 0
        self.recovered = False

    def unheld(
        self, run: Sequence[Event], hashes: Sequence[bytes]
    ) -> tuple[Sequence[Event], Sequence[bytes]]:
        """The events of a run that were not added before, and their hashes."""
        chain = self._chains.get(run[0].writer)
        if chain is None or run[0].position >= chain[-1].stop:
            return run, hashes
        new = [at for at, event in enumerate(run) if not self._holds(chain, event.position, hashes[at])]
        return [run[at] for at in new], [hashes[at] for at in new]

    def _holds(self, chain: list[_Stretch], position: int, event_hash: bytes) -> bool:
        stretch = chain[bisect_right(chain, position, key=_FIRST) - 1]
        return stretch.has(position, event_hash) or event_hash in (self._forks or ())

    def extend(self, events: Sequence[Event], hashes: Sequence[bytes]) -> dict[int, str]:
        """Take events that are not yet held. Returns FORK or GAP by the index of each that shows one."""
        faults: dict[int, str] = {}
        breaks = [
            at + 1
            for at, (event, after) in enumerate(pairwise(events))
            if after.previous != hashes[at]
            or after.position != event.position + 1
            or after.writer != event.writer
        ]
        at = 0
        for stop in (*breaks, len(events)):
            while at < stop:
                at = self._place(events, hashes, at, stop, faults)
        for at, fault in faults.items():
            if fault is FORK:
                self._forks = self._forks or set()
                self._forks.add(hashes[at])
        return faults

    def _place(
        self, events: Sequence[Event], hashes: Sequence[bytes], at: int, stop: int, faults: dict[int, str]
    ) -> int:
        """Of the linked `events[at:stop]`, take those before the next taken position. Returns their end."""
        event, position = events[at], events[at].position
        chain = self._chains.get(event.writer)
        if chain is None:
            chain = self._chains[event.writer] = [_Stretch(0, 0, b"", bytearray())]
            self._open += 1
        index = bisect_right(chain, position, key=_FIRST)
        stretch, later = chain[index - 1], chain[index] if index < len(chain) else None
        if position < stretch.stop:
            faults[at] = FORK
            return at + 1
        was_ended = chain[-1].ended
        if position > stretch.stop:
            faults[at] = GAP
            chain.insert(index, stretch := _Stretch(position, position, event.previous, bytearray()))
        elif position and not stretch.has(position - 1, event.previous):
            faults[at] = FORK
            self._misfilled |= later is not None and later.first == position + 1
        if later and later.first - position <= stop - at:
            stop = at + later.first - position
            if later.previous != hashes[stop - 1]:
                faults[stop - 1] = FORK
        stretch.hashes += b"".join(hashes[at:stop])
        stretch.stop += stop - at
        stretch.ended = events[stop - 1].kind == END
        self._open += was_ended - chain[-1].ended
        return stop

    @property
    def ended(self) -> bool:
        return not self._open

    def faults(self) -> tuple[str, ...]:
        """What a seal says of these chains, in alphabetical order."""
        pairs = (pair for chain in self._chains.values() for pair in pairwise(chain))
        present = {
            FORK: self._forks,
            GAP: self._misfilled or any(one.stop < later.first for one, later in pairs),
            RECOVERED: self.recovered,
            UNFINISHED: self._open,
        }
        return tuple(filter(present.get, present))
