"""What a writer has claimed so far, kept small: a trace of any length may contradict any of it later."""

import os
from hashlib import blake2b

_DIGEST = 12  # bytes; the salt is this process's secret, so nobody can search for a collision
_ENTRY = 2 * _DIGEST
_BUCKET = 128  # entries, on average, at most
_SALTED = blake2b(digest_size=_DIGEST, salt=os.urandom(blake2b.SALT_SIZE))


class Claims:
    """A digest of each subject and of its first value: 24 bytes, where a dict's entry takes hundreds.

    Subjects and values are compared by their `repr`.
    """

    __slots__ = ("_buckets", "_count")

    def __init__(self) -> None:
        self._buckets = [bytearray()]
        self._count = 0

    def __contains__(self, subject: object) -> bool:
        key = _digest(subject)
        return key in self._bucket(key)

    def admit(self, subject: object, value: object = None) -> bool:
        """Note the claim. False if the subject already has another value."""
        key, claim = _digest(subject), _digest(subject, value)
        bucket = self._bucket(key)
        if key in bucket:
            return key + claim in bucket
        bucket += key + claim
        self._count += 1
        if self._count > _BUCKET * len(self._buckets):
            self._spread()
        return True

    def _bucket(self, entry: bytes | bytearray) -> bytearray:
        return self._buckets[int.from_bytes(entry[:4]) % len(self._buckets)]

    def _spread(self) -> None:
        full, self._buckets = self._buckets, [bytearray() for _ in range(4 * len(self._buckets))]
        while full:
            bucket = full.pop()
            for at in range(0, len(bucket), _ENTRY):
                entry = bucket[at : at + _ENTRY]
                self._bucket(entry).extend(entry)


def _digest(*parts: object) -> bytes:
    digest = _SALTED.copy()
    digest.update(repr(parts).encode())
    return digest.digest()
