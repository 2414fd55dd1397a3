"""What a state store provides. Totals are decimal text, and decisions stay out of the stores.

A counter is changed optimistically: read it, decide, then commit on condition that its ordinal has
not moved. Every method raises Unavailable when the store cannot be reached.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from decimal import Decimal
from functools import lru_cache
from hashlib import blake2b

import msgspec

from execproof.policies.values import EXACT
from execproof.schemas.errors import Unavailable


@lru_cache(maxsize=1024)
def _keyed_hash(secret: bytes, parts: tuple[str, ...]) -> str:
    return blake2b(ascii(parts).encode(), key=secret, digest_size=16).hexdigest()


class Reading(msgspec.Struct, frozen=True, gc=False):
    ordinal: int = 0  # of the latest change
    total: str = "0"
    earlier: str = ""  # the entry of what this same action has already added
    filed: bool = False  # whether the store has no more need to hear who owns the total


class Change(msgspec.Struct, array_like=True, gc=False):
    """With no total, only the condition that the key is still as it was read."""

    key: str
    ordinal: int  # as read
    before: str  # the total as read, since a key that was erased and used again repeats its ordinals
    total: str = ""
    entry: str = ""  # the addition, as "ordinal before amount"; empty gives this action's addition back
    expires: int = 0
    since: int | None = None  # in a rolling window, additions at or before this time have lapsed
    owner: str = ""  # the user whose erasure removes the key


def read_entry(entry: str) -> tuple[int, str, Decimal]:
    """An addition's ordinal, the total before it, and its amount."""
    ordinal, before, amount = entry.split()
    return int(ordinal), before, Decimal(amount)


def without(total: str, entries: Iterable[str]) -> str:
    for entry in entries:
        total = str(EXACT.subtract(Decimal(total), read_entry(entry)[2]))
    return total


class Replaced(Unavailable):
    """The store was emptied, so keys must be made again from its new secret."""


class State(ABC):
    remote = False  # whether it is reached over a network
    _secret = b""  # once `secret` has fetched it

    @abstractmethod
    def secret(self) -> bytes:
        """Random, made with the store, and the same for all who share it."""

    def key(self, *parts: str) -> str:
        """A keyed hash, so that neither the store nor the evidence shows what a key was made of."""
        return _keyed_hash(self._secret or self.secret(), parts)

    def owner(self, user_id: str) -> str:
        return self.key("user", user_id) if user_id else ""

    @abstractmethod
    def read(self, key: str, action_id: str = "", since: int | None = None) -> Reading:
        """With `since`, the total leaves out what was added at or before that time."""

    @abstractmethod
    def commit(self, changes: Sequence[Change], action_id: str, now: int) -> bool:
        """Apply all the changes, or none and return False if a key has changed since it was read."""

    @abstractmethod
    def approval(self, approval_id: str) -> bytes | None: ...

    @abstractmethod
    def approvals(self) -> list[bytes]: ...

    @abstractmethod
    def swap_approval(
        self, approval_id: str, old: bytes | None, new: bytes, owner: str, expires: int
    ) -> bool:
        """Store `new` only if the stored value is still `old`."""

    @abstractmethod
    def forget(self, user_id: str) -> int:
        """Remove a user's counters, history and approvals, and return how many there were."""

    @abstractmethod
    def close(self) -> None:
        """Release connections. A later call opens them again."""
