"""Ed25519 keys, and the home's key ring.

A home has a writer key, which signs runs of events, and where it runs the pipeline a log key, which
signs log entries and checkpoints. Other homes' writer keys are enrolled by their public halves.
"""

import hmac
import os
from base64 import b64decode, b64encode
from hashlib import sha256
from pathlib import Path

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from execproof.schemas.errors import EvidenceError, InputError
from execproof.schemas.files import write_whole


class PublicKey:
    def __init__(self, raw: bytes) -> None:
        self.raw = raw
        self.id = sha256(raw).hexdigest()[:16]
        self._key = Ed25519PublicKey.from_public_bytes(raw)

    def verify(self, signature: bytes, message: bytes) -> None:
        try:
            self._key.verify(signature, message)
        except InvalidSignature:
            raise EvidenceError(f"the signature is not that of key {self.id}") from None


class SigningKey:
    def __init__(self, seed: bytes) -> None:
        key = Ed25519PrivateKey.from_private_bytes(seed)
        self.sign = key.sign
        self.public = PublicKey(key.public_key().public_bytes_raw())
        self.id = self.public.id


class Keyring:
    """The `keys` folder of a home. Private keys are made on first use."""

    def __init__(self, home: Path) -> None:
        self.folder = home / "keys"

    def _secret(self, name: str) -> bytes:
        path = self.folder / name
        if not path.exists():
            write_whole(path, b"execproof-secret-v1 " + b64encode(os.urandom(32)) + b"\n", replace=False)
        return _read_key(path, b"execproof-secret-v1")

    def writer_key(self) -> SigningKey:
        return SigningKey(self._secret("writer.key"))

    def log_key(self) -> SigningKey:
        return SigningKey(self._secret("log.key"))

    def pseudonym(self, text: str) -> str:
        """A stable stand-in for a user's id that only this home can compute."""
        return hmac.digest(self._secret("pseudonym.key"), text.encode(), "sha256").hex()[:32]

    def origin(self, topic_prefix: str | None) -> str:
        """The log's name in checkpoints. A home's embedded and Kafka logs are different logs."""
        name = "execproof/" + self.pseudonym("\0origin")[:16]
        return f"{name}/{topic_prefix}" if topic_prefix else name

    def enroll(self, key: PublicKey) -> None:
        write_whole(self.folder / "enrolled" / key.id, b"execproof-public-v1 " + b64encode(key.raw) + b"\n")

    def accepted_writers(self) -> dict[str, PublicKey]:
        """The keys whose new runs a worker accepts, by id."""
        paths = (self.folder / "enrolled").glob("[0-9a-f]*")
        keys = [PublicKey(_read_key(path, b"execproof-public-v1")) for path in paths]
        return {key.id: key for key in [self.writer_key().public, *keys]}

    def log_keys(self) -> dict[str, PublicKey]:
        """The keys whose log entries count, by id."""
        key = self.log_key().public
        return {key.id: key}


def _read_key(path: Path, label: bytes) -> bytes:
    try:
        found, encoded = path.read_bytes().split()
        raw = b64decode(encoded, validate=True)
    except ValueError:
        found = raw = b""
    if found != label or len(raw) != 32:
        raise InputError(f"{path}: not a key of the form {label.decode()}; restore it from a backup")
    return raw
