"""Checkpoints (c2sp.org/tlog-checkpoint): a log's signed statement of its size and root."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from execproof.anchoring.merkle import HASH_SIZE
from execproof.anchoring.notes import (
    LOG_KEY_TYPE,
    Signature,
    Verifier,
    check_name,
    decode_base64,
    encode_base64,
    split_note,
)
from execproof.schemas.errors import EvidenceError
from execproof.schemas.keys import PublicKey, SigningKey

MAX_SIZE = 2**63 - 1

_TEXT = re.compile(r"([^\n]{1,255})\n(0|[1-9][0-9]{0,18})\n([^\n]+)\n")


class Checkpoint(NamedTuple):
    origin: str
    size: int
    root: bytes

    def text(self) -> str:
        """What the log and its witnesses sign."""
        return f"{self.origin}\n{self.size}\n{encode_base64(self.root)}\n"


def verifier_key(origin: str, key: PublicKey) -> str:
    """The log's key in the form that witnesses and other C2SP tools take."""
    return str(Verifier(check_name(origin), LOG_KEY_TYPE, key))


def sign_checkpoint(checkpoint: Checkpoint, key: SigningKey) -> str:
    """A signed note. The same checkpoint and key always give the same note."""
    verifier = Verifier(check_name(checkpoint.origin), LOG_KEY_TYPE, key.public)
    text = checkpoint.text()
    return text + "\n" + Signature(verifier.name, verifier.key_id, key.sign(text.encode())).line()


def parse_checkpoint(note: str) -> Checkpoint:
    """What a note claims, with no signature checked."""
    return _parse_text(split_note(note)[0])


def verify_checkpoint(note: str, origin: str, keys: Iterable[PublicKey], *, sole: bool = False) -> Checkpoint:
    """The checkpoint, if one of the keys signed it for this log and no signature of theirs is wrong.

    Other signatures, such as a witness's, are skipped. `sole` refuses a note with a second signature,
    for evidence in which nothing may go unchecked.
    """
    text, signatures = split_note(note)
    checkpoint = _parse_text(text)
    if checkpoint.origin != origin:
        raise EvidenceError(f"the checkpoint is of log {checkpoint.origin!r}, not {origin!r}")
    place = f"the checkpoint of size {checkpoint.size}"
    verifiers = [Verifier(origin, LOG_KEY_TYPE, key) for key in keys]
    known = [(one.key, line.value) for one in verifiers for line in signatures if one.is_named_in(line)]
    if not known:
        raise EvidenceError(f"{place} is not signed by a trusted log key")
    if sole and len(signatures) > 1:
        raise EvidenceError(f"{place} carries a signature besides the log's")
    for key, signature in known:
        try:
            key.verify(signature, text.encode())
        except EvidenceError as error:
            raise EvidenceError(f"{place}: {error}") from None
    return checkpoint


def _parse_text(text: str) -> Checkpoint:
    match = _TEXT.fullmatch(text)
    if not match or int(match[2]) > MAX_SIZE:
        raise EvidenceError("a checkpoint is three lines: the log's origin, a decimal size, and a root")
    root = decode_base64(match[3], "the checkpoint's root")
    if len(root) != HASH_SIZE:
        raise EvidenceError(f"the checkpoint's root is not {HASH_SIZE} bytes")
    return Checkpoint(match[1], int(match[2]), root)
