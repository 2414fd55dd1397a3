"""Reading a home's spool, as signed runs. One process reads at a time, for all the home's writers."""

import fcntl
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO
from weakref import WeakSet

from execproof.schemas.errors import InputError, Unavailable
from execproof.schemas.events import Event, Run
from execproof.schemas.files import private_folder
from execproof.schemas.findings import Rejection
from execproof.schemas.keys import SigningKey
from execproof.spool import frames
from execproof.spool.chain import sign_runs

BATCH_BYTES = 8 << 20
_RETRY_SECONDS = 0.02

_opening = threading.RLock()
_locks: WeakSet[BinaryIO] = WeakSet()


def _leave_parents_turns() -> None:
    """A forked child would share a lock that is open, and hold it for as long as it lives."""
    for lock in _locks:
        lock.close()
    _opening.release()


os.register_at_fork(
    before=_opening.acquire, after_in_parent=_opening.release, after_in_child=_leave_parents_turns
)


@dataclass
class Batch:
    runs: list[Run] = field(default_factory=list)
    damage: list[Rejection] = field(default_factory=list)  # bytes that were no frame
    size: int = 0
    _progress: list[tuple[Path, int | None]] = field(default_factory=list)

    def done(self) -> None:
        """Call once the runs are safe elsewhere. Until then they are read again, with equal hashes."""
        for path, offset in self._progress:
            if offset is None:
                path.unlink(missing_ok=True)
            else:
                with path.open("r+b") as file:
                    file.write(frames.HEADER.pack(frames.MAGIC, offset))


class SpoolReader:
    def __init__(self, folder: Path, key: SigningKey) -> None:
        """`key` signs what dead writers left unsigned."""
        self._folder = folder
        self._key = key

    def _segments(self) -> list[Path]:
        return sorted(self._folder.glob("*" + frames.SUFFIX))

    @contextmanager
    def _turn(self, wait: float) -> Iterator[bool]:
        """Whether it came in time. An agent takes one after each call, which `filelock` would outweigh."""
        give_up = time.monotonic() + wait
        path = private_folder(self._folder) / "reader.lock"
        with _opening:
            lock = os.fdopen(os.open(path, os.O_CREAT | os.O_RDWR, 0o600), "rb", 0)
            _locks.add(lock)
        with lock:
            while not (taken := _try_lock(lock, fcntl.LOCK_EX)) and time.monotonic() < give_up:
                time.sleep(_RETRY_SECONDS)
            yield taken

    def backlog(self) -> int:
        """Bytes that no reader has finished with. A finished segment counts until it is removed."""
        total = 0
        for path in self._segments():
            try:
                with path.open("rb") as file:
                    finished = _writer_is_gone(file)
                    total += os.fstat(file.fileno()).st_size - (0 if finished else _cursor(path, file))
            except FileNotFoundError:
                continue
        return total

    def batches(self, wait: float = 0) -> Iterator[Batch]:
        """One pass over the spool. It is empty if another reader keeps its turn for `wait` seconds."""
        with self._turn(wait) as taken:
            batch = Batch()
            for path in self._segments() if taken else ():
                self._read(path, batch)
                if batch.size >= BATCH_BYTES:
                    yield batch
                    batch = Batch()
            if batch._progress or batch.runs:
                yield batch

    def scrub(self) -> None:
        """Overwrite what was already read in the segments of living writers, for an erasure."""
        with self._turn(wait=60) as taken:
            if not taken:
                raise Unavailable("another process is holding the spool; run: execproof erase --resume")
            for path in self._segments():
                with path.open("r+b") as file:
                    file.write(bytes(_cursor(path, file) - frames.HEADER.size))
                    file.flush()
                    os.fsync(file.fileno())

    def _read(self, path: Path, batch: Batch) -> None:
        with path.open("rb") as file:
            finished = _writer_is_gone(file)  # asked first: a writer may add more and then exit
            cursor = _cursor(path, file)
            file.seek(cursor)
            data = file.read()
        unsigned: dict[tuple[bytes, int], tuple[int, Event]] = {}
        reached = 0
        for kind, start, reached, payload in frames.split(data, finished):  # noqa: B007
            if kind == frames.EVENT:
                event = frames.read_event(payload)
                unsigned[event.writer, event.position] = start, event
            elif kind == frames.SIGNATURES:
                for signed in frames.read_signatures(payload):
                    batch.runs += self._assemble(signed, unsigned)
            elif kind == frames.RUNS:
                batch.runs += frames.read_runs(payload)
            else:
                origin = f"{path.name}@{cursor + start}"
                batch.damage.append(Rejection.of("the spool is damaged here", origin, bytes(payload)))
        batch.size += len(data)
        if finished:
            batch.runs += sign_runs((event for _, event in unsigned.values()), self._key, recovered=True)
            batch._progress.append((path, None))
        elif advance := next((start for start, _ in unsigned.values()), reached):
            batch._progress.append((path, cursor + advance))

    def _assemble(
        self, signed: frames.Signature, unsigned: dict[tuple[bytes, int], tuple[int, Event]]
    ) -> list[Run]:
        places = ((signed.writer, position) for position in range(signed.first, signed.first + signed.count))
        events = [unsigned.pop(place)[1] for place in places if place in unsigned]
        if len(events) == signed.count:
            return [Run(events, signed.key_id, False, signed.signature)]
        # None are left if an earlier pass took them. If damage took some, the rest show it as a gap.
        return sign_runs(events, self._key, recovered=True)


def _try_lock(file: BinaryIO, mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _writer_is_gone(file: BinaryIO) -> bool:
    return _try_lock(file, fcntl.LOCK_SH)


def _cursor(path: Path, file: BinaryIO) -> int:
    header = file.read(frames.HEADER.size).ljust(frames.HEADER.size, b"\0")
    magic, cursor = frames.HEADER.unpack(header)
    if magic != frames.MAGIC and magic.startswith(frames.MAGIC[:6]) and magic[6:].isdigit():
        raise InputError(f"{path}: spool format {magic[6:].decode()} needs a newer release")
    # With a damaged header, reading from the top repeats events at worst.
    intact = magic == frames.MAGIC and frames.HEADER.size <= cursor <= os.fstat(file.fileno()).st_size
    return int(cursor) if intact else frames.HEADER.size
