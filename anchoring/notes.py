"""Signed notes (c2sp.org/signed-note) with Ed25519 keys. Each value has one accepted spelling."""

import re
from base64 import b64decode, b64encode
from hashlib import sha256
from typing import NamedTuple

from execproof.schemas.errors import EvidenceError, InputError
from execproof.schemas.keys import PublicKey

MAX_NOTE_CHARACTERS = 128 * 1024
MAX_SIGNATURES = 100
LOG_KEY_TYPE = b"\x01"
COSIGNER_KEY_TYPE = b"\x04"

_NAME = r"[^\s+\x00-\x1f\x7f]{1,255}"
_SIGNATURE_LINE = re.compile(rf"\u2014 ({_NAME}) (\S+)")
_FORBIDDEN = re.compile(r"[\x00-\x09\x0b-\x1f\ud800-\udfff]")


class Signature(NamedTuple):
    name: str
    key_id: bytes
    value: bytes

    def line(self) -> str:
        return f"\u2014 {self.name} {encode_base64(self.key_id + self.value)}\n"


class Verifier(NamedTuple):
    """A public key under the name that it signs with. `str()` gives the verifier key."""

    name: str
    type: bytes
    key: PublicKey

    @classmethod
    def parse(cls, text: str) -> "Verifier":
        try:
            name, _, encoded = text.split("+", 2)
            raw = b64decode(encoded, validate=True)
            verifier = cls(check_name(name), raw[:1], PublicKey(raw[1:]))
            if str(verifier) == text:
                return verifier
        except ValueError:
            pass
        raise InputError(f"{text[:400]!r} is not an Ed25519 verifier key of the form NAME+ID+BASE64")

    @property
    def key_id(self) -> bytes:
        return sha256(self.name.encode() + b"\n" + self.type + self.key.raw).digest()[:4]

    def is_named_in(self, signature: Signature) -> bool:
        return (signature.name, signature.key_id) == (self.name, self.key_id)

    def __str__(self) -> str:
        return f"{self.name}+{self.key_id.hex()}+{encode_base64(self.type + self.key.raw)}"


def check_name(name: str) -> str:
    if not re.fullmatch(_NAME, name):
        raise InputError(f"{name[:300]!r} cannot name a log or key: use 1 to 255 characters, no space or +")
    return name


def split_note(note: str) -> tuple[str, list[Signature]]:
    """The text, with its final newline, and the signatures. Nothing is verified."""
    if len(note) > MAX_NOTE_CHARACTERS:
        raise EvidenceError(f"the signed note is longer than {MAX_NOTE_CHARACTERS} characters")
    text, separator, lines = note.rpartition("\n\n")
    if _FORBIDDEN.search(note):
        raise EvidenceError("the signed note holds a control character; its lines must end in LF alone")
    if not separator:
        raise EvidenceError("the signed note has no empty line before its signatures")
    return text + "\n", parse_signatures(lines)


def parse_signatures(lines: str) -> list[Signature]:
    if not lines.endswith("\n") or lines.count("\n") > MAX_SIGNATURES:
        raise EvidenceError(f"a signed note ends with 1 to {MAX_SIGNATURES} whole signature lines")
    signatures = []
    for number, line in enumerate(lines[:-1].split("\n"), 1):
        match = _SIGNATURE_LINE.fullmatch(line)
        payload = decode_base64(match[2], f"signature {number}") if match else b""
        if not match or len(payload) < 5:
            raise EvidenceError(f"signature {number} of the signed note is malformed")
        signatures.append(Signature(match[1], payload[:4], payload[4:]))
    return signatures


def encode_base64(raw: bytes) -> str:
    return b64encode(raw).decode()


def decode_base64(text: str, what: str) -> bytes:
    try:
        raw = b64decode(text, validate=True)
        if encode_base64(raw) == text:
            return raw
    except ValueError:
        pass
    raise EvidenceError(f"{what} is not canonical base64")
