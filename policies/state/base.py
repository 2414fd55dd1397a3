"""What a state store provides. Arithmetic and decisions stay out of the stores.

A counter is changed optimistically: read it, decide, then commit on condition that its ordinal has
not moved. Every method raises Unavailable when the store cannot be reached.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from decimal import Decimal
from functools import lru_cache
from hashlib import blake2b

import msgspec

from execproof.policies.values import EXACT, ZERO

VERSION = 1


@lru_cache(maxsize=1024)
def _keyed_hash(secret: bytes, parts: tuple[str, ...]) -> str:
    return blake2b(ascii(parts).encode(), key=secret, digest_size=16).hexdigest()


class Addition(msgspec.Struct, gc=False):
    ordinal: int
    before: Decimal
    amount: Decimal


class Reading(msgspec.Struct, gc=False):
    ordinal: int = 0  # of the latest change
    total: Decimal = ZERO
    earlier: Addition | None = None  # what this same action has already added

    @classmethod
    def parse(cls, ordinal: int, total: str, earlier: str | None, lapsed: Iterable[str]) -> "Reading":
        """From stored text; `lapsed` are the additions that have left a rolling window."""
        remaining = Decimal(total)
        for entry in lapsed:
            remaining = EXACT.subtract(remaining, _addition(entry).amount)
        return cls(ordinal, remaining, _addition(earlier) if earlier else None)


def _addition(entry: str) -> Addition:
    ordinal, before, amount = entry.split()
    return Addition(int(ordinal), Decimal(before), Decimal(amount))


class Change(msgspec.Struct, gc=False):
    """With no amount, only the condition that the key is still as it was read."""

    key: str
    read: Reading
    amount: Decimal | None = None  # negative gives this action's addition back
    owner: str = ""  # the user whose erasure removes the key
    expires: int = 0
    since: int | None = None  # in a rolling window, additions at or before this time have lapsed

    def total(self) -> str:
        return str(EXACT.add(self.read.total, self.amount or ZERO))

    def entry(self) -> str:
        """The addition as it is stored; empty if one is given back."""
        if self.amount is None or self.amount.is_signed():
            return ""
        return f"{self.read.ordinal + 1} {self.read.total!s} {self.amount!s}"


class State(ABC):
    remote = False  # whether it is reached over a network

    @abstractmethod
    def secret(self) -> bytes:
        """Random, made with the store, and the same for all who share it."""

    def key(self, *parts: str) -> str:
        """A keyed hash, so that neither the store nor the evidence shows what a key was made of."""
        return _keyed_hash(self.secret(), parts)

    def owner(self, user_id: str) -> str:
        return self.key("user", user_id) if user_id else ""

    @abstractmethod
    def read(self, key: str, action_id: str = "", since: int | None = None) -> Reading: ...

    def guess(self, key: str) -> Reading | None:
        """What `read` probably gives, for a key that will be added to: `commit` fails if it was wrong."""
        return None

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
