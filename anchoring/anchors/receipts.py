"""Receipts (format version 1): an anchor's reply, bound to its checkpoint by the log's key.

Replies hold bytes that their service does not sign, and some are not signed at all. The log's signature
makes a change to any byte fail. It adds no trust: the level comes from the pin and the reply alone.
"""

from collections.abc import Iterable
from hashlib import sha256
from typing import Annotated

import msgspec

from execproof.anchoring.anchors.base import Attestation, Level, Name, Pin, decode_exactly
from execproof.anchoring.checkpoint import parse_checkpoint
from execproof.schemas.errors import EvidenceError
from execproof.schemas.keys import PublicKey, SigningKey

MAX_RECEIPT_BYTES = 128 * 1024

_UNPINNED = "The trust file does not pin this anchor, so its receipt counts for nothing."


class Receipt(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    version: int
    anchor: Name
    kind: Name
    reply: bytes
    key_id: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{16}\Z")]
    signature: bytes


def write_receipt(pin: Pin, reply: bytes, note: str, key: SigningKey) -> bytes:
    """ASCII JSON, with one accepted spelling."""
    signature = key.sign(_message(pin.name, pin.kind, reply, note))
    return msgspec.json.encode(Receipt(1, pin.name, pin.kind, reply, key.id, signature))


def read_receipt(raw: bytes) -> Receipt:
    """What a receipt claims, with nothing checked."""
    if len(raw) > MAX_RECEIPT_BYTES:
        raise EvidenceError(f"a receipt is longer than {MAX_RECEIPT_BYTES} bytes")
    receipt = decode_exactly(raw, Receipt, "a receipt")
    if receipt.version != 1:
        raise EvidenceError(f"a receipt has format version {receipt.version}; this release reads version 1")
    return receipt


def check_receipt(raw: bytes, note: str, pins: Iterable[Pin], log_keys: Iterable[PublicKey]) -> Attestation:
    """What a receipt proves of a checkpoint, offline. The caller verifies the checkpoint itself."""
    receipt = read_receipt(raw)
    place = f"the receipt of anchor {receipt.anchor} for size {parse_checkpoint(note).size}"
    key = next((key for key in log_keys if key.id == receipt.key_id), None)
    pin = next((pin for pin in pins if (pin.name, pin.kind) == (receipt.anchor, receipt.kind)), None)
    try:
        if key is None:
            raise EvidenceError("it is not signed by a trusted log key")
        key.verify(receipt.signature, _message(receipt.anchor, receipt.kind, receipt.reply, note))
        if pin is None:
            return Attestation(receipt.anchor, receipt.kind, Level.SIGNED, None, "", _UNPINNED)
        return pin.check(receipt.reply, note)
    except EvidenceError as error:
        raise EvidenceError(f"{place}: {error}") from None


def _message(anchor: str, kind: str, reply: bytes, note: str) -> bytes:
    return f"execproof/receipt/v1\0{anchor}\0{kind}\0".encode() + sha256(note.encode()).digest() + reply
