"""What the gateway keeps open for its clients: bounded for each agent, and given up after a time."""

import threading
import time
from collections import Counter, OrderedDict
from typing import Generic, NamedTuple, TypeVar

from execproof.gateway.limits import ENTRY_BYTES, MAX_HELD_BYTES, MIB, SMALL_BYTES, Refusal

T = TypeVar("T")


class _Entry(NamedTuple, Generic[T]):
    value: T
    size: int
    deadline: float


class Holdings(Generic[T]):
    """Threads may share one. Entries stay in the order of their deadlines."""

    def __init__(self, name: str, seconds: float) -> None:
        self._name, self._seconds = name, seconds
        self._entries: OrderedDict[tuple[str, str], _Entry[T]] = OrderedDict()
        self._bytes: Counter[str] = Counter()
        self.large: Counter[str] = Counter()  # how many of an agent's entries are not small
        self.lock = threading.RLock()

    def __len__(self) -> int:
        return len(self._entries)

    def insist_on_room(self, agent: str, size: int) -> None:
        if self._bytes[agent] + size + ENTRY_BYTES > MAX_HELD_BYTES:
            limit = f"{MAX_HELD_BYTES // MIB} MiB"
            raise Refusal(429, f"this agent's open {self._name} have reached {limit}; end some of them")

    def put(self, agent: str, key: str, value: T, size: int) -> None:
        with self.lock:
            self.pop(agent, key)
            self._entries[agent, key] = _Entry(value, size, time.monotonic() + self._seconds)
            self._bytes[agent] += size + ENTRY_BYTES
            self.large[agent] += size > SMALL_BYTES

    def get(self, agent: str, key: str) -> T | None:
        """Using an entry gives it its full time again."""
        with self.lock:
            entry = self._entries.get((agent, key))
            if entry is None:
                return None
            self.put(agent, key, entry.value, entry.size)
            return entry.value

    def pop(self, agent: str, key: str) -> T | None:
        with self.lock:
            entry = self._entries.pop((agent, key), None)
            if entry is None:
                return None
            self._bytes[agent] -= entry.size + ENTRY_BYTES
            self.large[agent] -= entry.size > SMALL_BYTES
            return entry.value

    def pop_expired(self, now: float) -> list[T]:
        expired = []
        with self.lock:
            while self._entries:
                key, entry = next(iter(self._entries.items()))
                if entry.deadline > now:
                    break
                self.pop(*key)
                expired.append(entry.value)
        return expired
