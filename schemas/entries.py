"""Entries of the log (format version 1): seals, erasures and notices, each signed by the log's key."""

from hashlib import sha256

import msgspec

from execproof.schemas.events import Event, to_json
from execproof.schemas.keys import SigningKey


class Seal(msgspec.Struct, frozen=True, tag="seal", forbid_unknown_fields=True):
    """The first `size` events of a trace, and what the worker found in them."""

    trace_id: str
    size: int
    root: str  # RFC 6962 root over the events' hashes, in hex
    findings: str  # see FindingsDigest
    audits: tuple[str, ...]  # digests of the worker's own policy sets and models
    rules: str  # of evaluation, by which the worker judged; see policies/semantics.py
    faults: tuple[str, ...]  # any of "fork", "gap", "recovered", "unfinished"
    critical: bool  # it newly covers a critical event, so anchors should not wait
    time: int


class Erasure(msgspec.Struct, frozen=True, tag="erasure", forbid_unknown_fields=True):
    """A tombstone for the bodies of the named traces, and of every event older than `before`."""

    trace_ids: tuple[str, ...]
    subject: str  # keyed pseudonym of the user, which catches traces still on their way; or empty
    before: int
    time: int


class Tombstones:
    """All logged erasures, folded together."""

    def __init__(self) -> None:
        self.trace_ids: set[bytes] = set()
        self.subjects: dict[str, int] = {}  # pseudonym: when it was last erased
        self.before = 0

    def add(self, erasure: Erasure) -> None:
        self.trace_ids.update(map(bytes.fromhex, erasure.trace_ids))
        self.before = max(self.before, erasure.before)
        if erasure.subject:
            self.subjects[erasure.subject] = max(self.subjects.get(erasure.subject, 0), erasure.time)

    def cover(self, event: Event) -> bool:
        return event.time < self.before or event.trace_id in self.trace_ids


class Notice(msgspec.Struct, frozen=True, tag="notice", forbid_unknown_fields=True):
    """An administrative act, such as a key's rotation or a saved policy."""

    act: str
    facts: dict[str, str]
    time: int


Statement = Seal | Erasure | Notice
_statements: msgspec.json.Decoder[Statement] = msgspec.json.Decoder(Statement)


class Entry(msgspec.Struct, frozen=True):
    """A statement as exact bytes, with its signature."""

    statement: bytes
    key_id: str
    signature: bytes

    @classmethod
    def sign(cls, statement: Statement, key: SigningKey) -> "Entry":
        text = to_json(statement)
        return cls(text, key.id, key.sign(entry_message(text)))

    def read(self) -> Statement:
        """Parse without checking the signature. Raises `msgspec.DecodeError`."""
        return _statements.decode(self.statement)

    def digest(self) -> bytes:
        parts = (self.statement, self.key_id.encode(), self.signature)
        return sha256(b"".join(len(part).to_bytes(4) + part for part in parts)).digest()


def entry_message(statement: bytes) -> bytes:
    """What an entry's signature covers."""
    return b"execproof/entry/v1\0" + statement


def leaf_data(logged: int, entry_digest: bytes) -> bytes:
    """An entry's leaf in the log. `logged` never decreases, so a period is one range of leaves."""
    return b"execproof/leaf/v1\0" + logged.to_bytes(8) + entry_digest
