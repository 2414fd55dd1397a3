"""What a verifier believes in advance (format version 1): a log's name, public keys, and anchors."""

from collections.abc import Iterable, Iterator, Mapping
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Final, TypeVar

import msgspec

from execproof.anchoring.anchors.kinds import AnyPin
from execproof.anchoring.anchors.registry import Registry
from execproof.schemas.entries import Entry, Statement, entry_message
from execproof.schemas.errors import EvidenceError, InputError
from execproof.schemas.keys import LOG, WRITER, Keyring, KnownKey, PublicKey, Role
from execproof.schemas.settings import Settings
from execproof.schemas.stored import LogRow

S = TypeVar("S")

FORMAT: Final = "execproof-trust-v1"
MAX_TRUST_BYTES: Final = 16 << 20


class _Labelled(msgspec.Struct):
    format: str


class Trust(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    format: str
    origin: Annotated[str, msgspec.Meta(max_length=255)]
    keys: tuple[KnownKey, ...]
    anchors: tuple[AnyPin, ...]

    @classmethod
    def of_home(cls, settings: Settings) -> "Trust":
        keyring = Keyring(settings.home)
        origin = keyring.origin(settings.topic_prefix if settings.kafka else None)
        keys = (*keyring.known(LOG), *keyring.known(WRITER))
        return cls(FORMAT, origin, keys, tuple(Registry(settings.home).pins()))

    @classmethod
    def read(cls, path: Path) -> "Trust":
        text = read_document(path, MAX_TRUST_BYTES)
        try:
            found = msgspec.json.decode(text, type=_Labelled).format
            if found != FORMAT:
                raise ValueError(f"its format is {found[:40]!r}, and this release reads {FORMAT}")
            return msgspec.json.decode(text, type=cls)
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise InputError(f"{path}: not a trust file: {str(error)[:300]}") from None

    def encode(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"

    def fingerprint(self) -> str:
        """The SHA-256 of the file as `execproof trust` writes it."""
        return sha256(self.encode()).hexdigest()

    def keys_of(self, role: Role) -> dict[str, PublicKey]:
        return {key.id: key.key() for key in self.keys if key.role == role}


def authentic(index: int, entry: Entry, keys: Mapping[str, PublicKey]) -> Statement | None:
    """The statement of the log's entry `index`, or None for a stray: it has a leaf but means nothing."""
    key = keys.get(entry.key_id)
    if key is None or (key.until is not None and index >= key.until):
        return None
    try:
        key.verify(entry.signature, entry_message(entry.statement))
        return entry.read()
    except (EvidenceError, ValueError, msgspec.DecodeError):
        return None


def authentic_of(
    kind: type[S], rows: Iterable[LogRow], keys: Mapping[str, PublicKey]
) -> Iterator[tuple[LogRow, S]]:
    """The rows that are authentic statements of this kind, each with its statement."""
    for row in rows:
        if isinstance(statement := authentic(row.index, row.entry, keys), kind):
            yield row, statement


def read_document(path: Path, limit: int) -> str:
    """A text file that came from someone else."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = "" if path.stat().st_size > limit else file.read(limit + 1)
            if len(text) > limit or file.read(1):
                raise InputError(f"{path}: larger than the limit of {limit:,} bytes")
            return text
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
