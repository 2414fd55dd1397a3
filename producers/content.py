"""From a snapshot to the content of an event."""

from hashlib import sha256
from typing import Any

from execproof.producers.masking import mask
from execproof.schemas.events import DIGEST, JSON, MAX_CONTENT_BYTES, to_json


def encode(
    snapshot: Any, detail: dict[str, Any], personal: bool = False, digest: bool = False
) -> tuple[bytes, int]:
    """The masked content and its flags. What was masked is added to `detail`."""
    content, is_json, masked = mask(snapshot, personal)
    if masked:
        detail["masked"] = masked
    if digest or len(content) > MAX_CONTENT_BYTES:
        # Of the masked content: a card number is too short for its hash to hide it.
        return to_json({"sha256": sha256(content).hexdigest(), "bytes": len(content)}), JSON | DIGEST
    return content, JSON if is_json else 0
