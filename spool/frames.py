"""The layout of a spool segment (format version 1).

A segment is a header and then frames. The writer only appends. The reader keeps its progress in the
header, as the offset of the first frame that it still needs.
"""

import struct
from collections.abc import Iterator
from typing import Final
from zlib import crc32

import msgspec

from execproof.schemas.events import Event, Run

SUFFIX: Final = ".wal"
MAGIC: Final = b"EXPWAL01"
HEADER: Final = struct.Struct(">8sQ")

EVENT: Final = 1  # one event, not yet signed
SIGNATURES: Final = 2  # signatures over earlier events
RUNS: Final = 3  # signed runs that arrive together or not at all
DAMAGE: Final = 0  # never written: stands for bytes that are no frame

_MARK: Final = b"\xc1\xfe"  # rare in frames (0xc1 is neither UTF-8 nor MessagePack), to resume after damage
_FRAME: Final = struct.Struct(">2sBII")


class Signature(msgspec.Struct, array_like=True, gc=False):
    writer: bytes
    first: int
    count: int
    key_id: str
    signature: bytes


_pack: Final = msgspec.msgpack.Encoder().encode
read_event: Final = msgspec.msgpack.Decoder(Event).decode
read_signatures: Final = msgspec.msgpack.Decoder(list[Signature]).decode
read_runs: Final = msgspec.msgpack.Decoder(list[Run]).decode


def frame(kind: int, item: object) -> bytes:
    payload = _pack(item)
    return _FRAME.pack(_MARK, kind, len(payload), crc32(payload, kind)) + payload


def split(data: bytes, finished: bool) -> Iterator[tuple[int, int, int, memoryview]]:
    """Yield `(kind, start, end, payload)`. `finished` says that no more bytes will follow.

    A frame cut short at the very end is a write that never returned, so nothing relied on it.
    """
    view, at, size = memoryview(data), 0, len(data)
    damaged_from, torn = None, False
    while at + _FRAME.size <= size:
        mark, kind, length, checksum = _FRAME.unpack_from(data, at)
        end = at + _FRAME.size + length
        payload = view[at + _FRAME.size : end]
        if mark == _MARK and end <= size and kind != DAMAGE and crc32(payload, kind) == checksum:
            if damaged_from is not None:
                yield DAMAGE, damaged_from, at, view[damaged_from:at]
                damaged_from = None
            yield kind, at, end, payload
            at = end
            continue
        if not finished:
            return
        if damaged_from is None:
            damaged_from, torn = at, mark == _MARK and end > size
        at = data.find(_MARK, at + 1)
        if at < 0:
            break
    # A power cut can leave zeros where the file had grown but was not yet written.
    if damaged_from is not None and not torn and data[damaged_from:].strip(b"\0"):
        yield DAMAGE, damaged_from, size, view[damaged_from:]
