"""The writers' chains within one trace. Workers and verifiers judge them with the same code."""

from typing import Final

from execproof.schemas.events import END, Event

GAP: Final = "gap"
FORK: Final = "fork"
RECOVERED: Final = "recovered"
UNFINISHED: Final = "unfinished"


class _Chain:
    __slots__ = ("awaited", "ended", "hashes", "top")

    def __init__(self) -> None:
        self.hashes: dict[int, bytes] = {}
        self.awaited: dict[int, bytes] = {}  # what the event after a gap says of the one before it
        self.top = -1
        self.ended = False


class Chains:
    __slots__ = ("_chains", "_forks", "_open", "recovered")

    def __init__(self) -> None:
        self._chains: dict[bytes, _Chain] = {}
        self._forks: tuple[bytes, ...] | set[bytes] = ()
        self._open = 0
        self.recovered = False

    def holds(self, event: Event, event_hash: bytes) -> bool:
        chain = self._chains.get(event.writer)
        return chain is not None and (
            chain.hashes.get(event.position) == event_hash or event_hash in self._forks
        )

    def add(self, event: Event, event_hash: bytes) -> str | None:
        """Take an event that is not yet held. Returns FORK or GAP if it shows one."""
        chain = self._chains.get(event.writer)
        if chain is None:
            chain = self._chains[event.writer] = _Chain()
            self._open += 1
        position, hashes = event.position, chain.hashes
        fault = None
        if position in hashes:
            fault = FORK
        else:
            hashes[position] = event_hash
            before = hashes.get(position - 1)
            if before is None and position:
                chain.awaited[position - 1] = event.previous
                fault = GAP
            if (before and before != event.previous) or chain.awaited.pop(position, event_hash) != event_hash:
                fault = FORK
        if fault is FORK:
            if isinstance(self._forks, tuple):
                self._forks = set()
            self._forks.add(event_hash)
        if position > chain.top:
            ended = event.kind == END
            self._open += chain.ended - ended
            chain.top, chain.ended = position, ended
        return fault

    @property
    def ended(self) -> bool:
        return not self._open

    def faults(self) -> tuple[str, ...]:
        """What a seal says of these chains, in alphabetical order."""
        present = {
            FORK: self._forks,
            GAP: any(chain.awaited for chain in self._chains.values()),
            RECOVERED: self.recovered,
            UNFINISHED: self._open,
        }
        return tuple(name for name, found in present.items() if found)
