"""A checkpoint and its receipts as the files that other tools read."""

import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

from execproof.anchoring.anchors.base import Pin
from execproof.anchoring.anchors.receipts import check_receipt, read_receipt
from execproof.anchoring.anchors.rfc3161 import TimestampPin
from execproof.anchoring.anchors.timestamps import read_stamp
from execproof.anchoring.anchors.witness import WitnessPin
from execproof.schemas.keys import PublicKey


def write_files(
    folder: Path, note: str, receipts: Iterable[bytes], pins: Sequence[Pin], log_keys: Sequence[PublicKey]
) -> list[str]:
    """Check the receipts and write the files. Returns a line on each anchor, with any command to run."""
    files, lines = {"checkpoint.txt": note.encode()}, {}
    for raw in receipts:
        attestation, reply = check_receipt(raw, note, pins, log_keys), read_receipt(raw).reply
        name = attestation.anchor
        pin = next((pin for pin in pins if pin.name == name), None)
        if isinstance(pin, TimestampPin):
            files |= {f"{name}.tsr": reply, f"{name}.pem": pin.roots.encode()}
            lines[name] = _openssl_command(folder, pin, reply, note)
        elif isinstance(pin, WitnessPin):
            files[f"{name}.cosigned.txt"] = note.encode() + reply
            lines[name] = f"{folder / name}.cosigned.txt, cosigned by {pin.key}"
        else:
            lines[name] = attestation.reference
    folder.mkdir(parents=True, exist_ok=True)
    for file, content in files.items():
        (folder / file).write_bytes(content)
    return [f"{name}: {line}" for name, line in lines.items()]


def _openssl_command(folder: Path, pin: TimestampPin, reply: bytes, note: str) -> str:
    stamp = read_stamp(reply, note.encode(), roots := pin.certificates())
    top = stamp.chain(roots)[-1]
    words = ["openssl", "ts", "-verify", "-data", folder / "checkpoint.txt"]
    words += ["-in", folder / f"{pin.name}.tsr", "-CAfile", folder / f"{pin.name}.pem"]
    words += ["-attime", str(int(stamp.time.timestamp()))]
    return shlex.join(map(str, words if top.issuer == top.subject else [*words, "-partial_chain"]))
