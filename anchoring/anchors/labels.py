"""Names for stored checkpoints that state size and root, so that one listing reads a whole history."""

import re

from execproof.anchoring.checkpoint import Checkpoint


def label(checkpoint: Checkpoint) -> str:
    return f"{checkpoint.origin}/{checkpoint.size:019d}-{checkpoint.root.hex()}.checkpoint"


def read_label(text: str, origin: str) -> Checkpoint | None:
    """None if the text labels no checkpoint of this log."""
    match = re.fullmatch(re.escape(origin) + r"/([0-9]{19})-([0-9a-f]{64})\.checkpoint", text)
    return Checkpoint(origin, int(match[1]), bytes.fromhex(match[2])) if match else None
