"""What a writer has claimed so far, kept small: a trace of any length may contradict any of it later."""

import os
from collections.abc import Hashable
from hashlib import blake2b

_DIGEST = 12  # bytes; the salt is this process's secret, so nobody can search for a collision
_ENTRY = 2 * _DIGEST  # where a dict's entry takes hundreds
_LATEST = 64  # claims that are kept as they are, so that a short trace hashes nothing
_BUCKET = 128  # entries, on average, at most
_SALTED = blake2b(digest_size=_DIGEST, salt=os.urandom(blake2b.SALT_SIZE))


class Claims:
    """The first value of each subject. All but the latest are packed as digests of their `repr`."""

    __slots__ = ("_buckets", "_latest", "_packed")

    def __init__(self) -> None:
        self._latest: dict[Hashable, object] = {}
        self._buckets: list[bytearray] = []
        self._packed = 0

    def __contains__(self, subject: Hashable) -> bool:
        return subject in self._latest or self._packed_claim(subject) is not None

    def admit(self, subject: Hashable, value: object = None) -> bool:
        """Note the claim. False if the subject already has another value."""
        if claim := self._packed_claim(subject):
            return claim == _digest(subject, value)
        agrees = self._latest.setdefault(subject, value) == value
        if len(self._latest) > _LATEST:
            self._pack()
        return agrees

    def _packed_claim(self, subject: Hashable) -> bytearray | None:
        if not self._packed:
            return None
        key = _digest(subject)
        bucket = self._bucket(key)
        at = bucket.find(key)
        return bucket[at + _DIGEST : at + _ENTRY] if at >= 0 else None

    def _pack(self) -> None:
        self._packed += len(self._latest)
        if self._packed > _BUCKET * len(self._buckets):
            self._spread()
        for subject, value in self._latest.items():
            entry = _digest(subject) + _digest(subject, value)
            self._bucket(entry).extend(entry)
        self._latest.clear()

    def _bucket(self, entry: bytes | bytearray) -> bytearray:
        return self._buckets[int.from_bytes(entry[:4]) % len(self._buckets)]

    def _spread(self) -> None:
        full, self._buckets = self._buckets, [bytearray() for _ in range(4 * self._packed // _BUCKET)]
        while full:
            bucket = full.pop()
            for at in range(0, len(bucket), _ENTRY):
                entry = bucket[at : at + _ENTRY]
                self._bucket(entry).extend(entry)


def _digest(*parts: object) -> bytes:
    digest = _SALTED.copy()
    digest.update(repr(parts).encode())
    return digest.digest()
