"""Ed25519 keys, and the home's key ring (format version 1).

A home has a writer key, which signs runs of events, and where it runs the pipeline a log key, which
signs log entries and checkpoints. The public halves of its earlier keys, and of other homes' writer
keys, are kept for ever, so that old evidence stays verifiable.

libsodium does the arithmetic: it verifies in half of OpenSSL's time, and refuses keys of small order,
under which anyone could sign.
"""

import hmac
import os
from base64 import b64decode, b64encode
from contextlib import suppress
from datetime import UTC, datetime
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Final, Literal

import msgspec
from nacl.bindings import crypto_sign, crypto_sign_BYTES, crypto_sign_open, crypto_sign_seed_keypair
from nacl.exceptions import BadSignatureError

from execproof.schemas.errors import EvidenceError, InputError
from execproof.schemas.files import write_whole

Role = Literal["writer", "log"]
WRITER: Final = "writer"
LOG: Final = "log"

_SECRET: Final = "execproof-secret-v1"
_PUBLIC: Final = "execproof-public-v1"
_Time = Annotated[datetime, msgspec.Meta(tz=True)]


class PublicKey:
    """`str()` gives the line that another home enrolls."""

    def __init__(self, raw: bytes, until: int | None = None) -> None:
        if len(raw) != 32:
            raise ValueError("an Ed25519 public key has 32 bytes")
        self.raw = raw
        self.id = sha256(raw).hexdigest()[:16]
        self.until = until  # once revoked: it counts only for this many entries of the log

    @classmethod
    def parse(cls, text: str, place: str) -> "PublicKey":
        return cls(_decode(text, _PUBLIC, place))

    def verify(self, signature: bytes, message: bytes) -> None:
        # The two go in as one string, so any other length would move bytes from one to the other.
        if len(signature) == crypto_sign_BYTES:
            with suppress(BadSignatureError):
                crypto_sign_open(signature + message, self.raw)
                return
        raise EvidenceError(f"the signature is not that of key {self.id}")

    def __str__(self) -> str:
        return f"{_PUBLIC} {b64encode(self.raw).decode()}"


class _OwnKey(PublicKey):
    """Ed25519 signatures are deterministic (RFC 8032), and making one costs a third of verifying one."""

    def __init__(self, key: "SigningKey", until: int | None) -> None:
        super().__init__(key.public.raw, until)
        self._sign = key.sign

    def verify(self, signature: bytes, message: bytes) -> None:
        if not hmac.compare_digest(self._sign(message), signature):
            super().verify(signature, message)


class SigningKey:
    def __init__(self, seed: bytes) -> None:
        public, self._secret = crypto_sign_seed_keypair(seed)
        self.public = PublicKey(public)
        self.id = self.public.id

    def sign(self, message: bytes) -> bytes:
        return crypto_sign(message, self._secret)[:crypto_sign_BYTES]


class KnownKey(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """A public key and its standing, as key rings and trust files hold it."""

    version: Literal[1] = 1
    id: str
    role: Role
    public: Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]
    name: str = ""
    retired: _Time | None = None  # it signs nothing new, but what it signed may still be on its way
    revoked: _Time | None = None
    until: Annotated[int, msgspec.Meta(ge=0)] | None = None  # the log's size when revocation took hold

    def __post_init__(self) -> None:
        if len(self.public) == 32 and self.id != self.key().id:
            raise ValueError("the key's id does not match its public key")

    @classmethod
    def of(cls, key: PublicKey, role: Role, name: str = "") -> "KnownKey":
        return cls(id=key.id, role=role, public=key.raw, name=name)

    def key(self) -> PublicKey:
        return PublicKey(self.public, self.until)

    @property
    def state(self) -> str:
        return "revoked" if self.revoked else "retired" if self.retired else "active"


class Keyring:
    """The `keys` folder of a home. Private keys are made on first use."""

    def __init__(self, home: Path) -> None:
        self.folder = home / "keys"

    def _secret(self, name: str) -> bytes:
        path = self.folder / name
        if not path.exists():
            write_whole(path, _encode_secret(os.urandom(32)), replace=False)
        return _decode(path.read_text("utf-8-sig", "replace"), _SECRET, str(path))

    def has(self, role: Role) -> bool:
        return (self.folder / f"{role}.key").exists()

    def signing_key(self, role: Role) -> SigningKey:
        return SigningKey(self._secret(f"{role}.key"))

    def writer_key(self) -> SigningKey:
        return self.signing_key(WRITER)

    def log_key(self) -> SigningKey:
        return self.signing_key(LOG)

    def pseudonym(self, text: str) -> str:
        """A stable stand-in for a user's id that only this home can compute."""
        return hmac.digest(self._secret("pseudonym.key"), text.encode(), "sha256").hex()[:32]

    def origin(self, topic_prefix: str | None) -> str:
        """The log's name in checkpoints. A home's embedded and Kafka logs are different logs."""
        name = "execproof/" + self.pseudonym("\0origin")[:16]
        return f"{name}/{topic_prefix}" if topic_prefix else name

    def known(self, role: Role) -> list[KnownKey]:
        """The home's own key first."""
        # Read before the folder: a rotation in between then cannot hide the old key.
        own = KnownKey.of(self.signing_key(role).public, role, "this home")
        keys = {own.id: own}
        for path in sorted((self.folder / "public" / role).glob("[0-9a-f]*.json")):
            try:
                key = msgspec.json.decode(path.read_text("utf-8-sig"), type=KnownKey)
            except (ValueError, msgspec.DecodeError) as error:
                raise InputError(f"{path}: not a key record of version 1: {error}") from None
            keys[key.id] = key
        return list(keys.values())

    def save(self, key: KnownKey) -> None:
        text = msgspec.json.format(msgspec.json.encode(key)) + b"\n"
        write_whole(self.folder / "public" / key.role / f"{key.id}.json", text)

    def enroll(self, key: PublicKey, name: str = "") -> None:
        """Accept another home's runs. Enrolling again changes only the name."""
        known = next((one for one in self.known(WRITER) if one.id == key.id), KnownKey.of(key, WRITER))
        if known.revoked:
            raise InputError(f"key {key.id} was revoked; rotate the key in its home and enroll the new one")
        self.save(msgspec.structs.replace(known, name=name or known.name))

    def next_key(self, role: Role) -> PublicKey:
        """The key that `rotate` will take up, so that others can learn it beforehand."""
        return SigningKey(self._secret(f"{role}.next.key")).public

    def rotate(self, role: Role) -> None:
        """Destroy the private key and sign with the next one. If interrupted, call it again."""
        self.next_key(role)
        self.save(msgspec.structs.replace(self.known(role)[0], retired=datetime.now(UTC)))
        write_whole(self.folder / f"{role}.key", _encode_secret(self._secret(f"{role}.next.key")))
        (self.folder / f"{role}.next.key").unlink()

    def accepted_writers(self) -> dict[str, PublicKey]:
        """The keys whose new runs a worker accepts, by id."""
        return self.quickened(WRITER, {key.id: key.key() for key in self.known(WRITER) if not key.revoked})

    def log_keys(self) -> dict[str, PublicKey]:
        """The keys whose log entries count, by id. A revoked one counts only up to its `until`."""
        return self.quickened(LOG, {key.id: key.key() for key in self.known(LOG)})

    def quickened(self, role: Role, keys: dict[str, PublicKey]) -> dict[str, PublicKey]:
        """The same keys, which accept the same signatures. This home's own checks them faster."""
        own = self.signing_key(role) if self.has(role) else None
        if own is None or own.id not in keys or keys[own.id].raw != own.public.raw:
            return keys
        return keys | {own.id: _OwnKey(own, keys[own.id].until)}


def _encode_secret(seed: bytes) -> bytes:
    return f"{_SECRET} {b64encode(seed).decode()}\n".encode()


def _decode(text: str, label: str, place: str) -> bytes:
    try:
        found, encoded = text.split()
        raw = b64decode(encoded, validate=True)
    except ValueError:
        found, raw = "", b""
    if found != label and found.startswith("execproof-"):
        raise InputError(f"{place}: holds a key of the form {found[:40]}, where {label} is needed")
    if found != label or len(raw) != 32:
        raise InputError(f"{place}: not a key of the form '{label} BASE64'")
    return raw
