"""The latest changes to a SQLite state, in a small file that every process maps into memory.

After two counters come records: a length, a checksum and the bytes. Each checksum starts from the one
before, and the first from the database's generation. So a record that is torn, or that the database
has already taken in, ends the journal. A counter is raised before the change that it announces, so a
process that is killed in between costs the others only a second reading.
"""

import fcntl
import mmap
import os
import struct
import time
import weakref
from contextlib import suppress
from functools import partial
from pathlib import Path
from zlib import crc32

SIZE = 1 << 18  # about 2,000 changes, which a new process reads in a few milliseconds
BUSY_SECONDS = 10

_APPENDS, _FOLDS = 0, 1
_START = 16
_FRAME = struct.Struct("<II")
_AT_ONCE = fcntl.LOCK_EX | fcntl.LOCK_NB


def lock_file(descriptor: int) -> None:
    waited = 0.0
    while True:
        try:
            return fcntl.flock(descriptor, _AT_ONCE)
        except BlockingIOError:  # a blocking flock has no timeout, and the holder may be suspended
            if waited > BUSY_SECONDS:
                raise TimeoutError("another process is holding its lock") from None
            pause = min(0.00005 + waited / 4, 0.005)
            time.sleep(pause)
            waited += pause


class Journal:
    """Only `is_behind` and `was_folded` may be called without the lock. Openers must take turns."""

    def __init__(self, path: Path, database: os.stat_result) -> None:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        self._release = weakref.finalize(self, os.close, descriptor)
        self._release.atexit = False
        self.lock = partial(lock_file, descriptor)
        self.unlock = partial(fcntl.flock, descriptor, fcntl.LOCK_UN)
        found = os.fstat(descriptor)
        if not found.st_size:  # like SQLite's own files, it is for the database's users
            os.fchmod(descriptor, database.st_mode & 0o777)
            if os.geteuid() == 0:
                with suppress(PermissionError):
                    os.fchown(descriptor, database.st_uid, database.st_gid)
        if min(found.st_size, found.st_blocks * 512) < SIZE:  # it is new, or a copy has left holes in it
            self._allocate(descriptor)
        self._map = mmap.mmap(descriptor, SIZE)
        self._counters = memoryview(self._map)[:_START].cast("Q")
        self._appends = self._folds = -1  # as last seen
        self._end, self._checksum = _START, 0

    def _allocate(self, descriptor: int) -> None:
        """Write every block, because on a full disk a hole in mapped memory would end the process."""
        try:
            self.lock()
            with open(descriptor, "r+b", closefd=False) as file:
                file.write(os.pread(descriptor, SIZE, 0).ljust(SIZE, b"\0"))
        finally:
            self.unlock()

    def is_behind(self) -> bool:
        return self._counters[_APPENDS] != self._appends

    def was_folded(self) -> bool:
        """Whether another process may have changed the database since `rewind`."""
        return self._counters[_FOLDS] != self._folds

    def rewind(self, generation: int) -> None:
        self._end, self._checksum, self._folds = _START, generation, self._counters[_FOLDS]

    def unread(self) -> list[bytes]:
        records = []
        while (start := self._end + _FRAME.size) < SIZE:
            length, checksum = _FRAME.unpack_from(self._map, self._end)
            record = self._map[start : start + length]
            if not length or crc32(record, self._checksum) != checksum:
                break
            self._end, self._checksum = start + length, checksum
            records.append(record)
        self._appends = self._counters[_APPENDS]
        return records

    def append(self, record: bytes) -> bool:
        """After all that was unread. False if there is no room."""
        checksum = crc32(record, self._checksum)
        framed = _FRAME.pack(len(record), checksum) + record
        if (end := self._end + len(framed)) > SIZE:
            return False
        self._counters[_APPENDS] = self._appends = self._appends + 1
        self._map[self._end : end] = framed
        self._end, self._checksum = end, checksum
        return True

    def announce_fold(self) -> None:
        """Call before changing the database: other processes then wait for the lock, and start over."""
        self._counters[_APPENDS] = self._appends = self._appends + 1
        self._counters[_FOLDS] += 1

    def clear(self, generation: int) -> None:
        self._map[_START:] = bytes(SIZE - _START)
        self.rewind(generation)

    def sync(self) -> None:
        self._map.flush()

    def close(self) -> None:
        """This also releases the lock."""
        self._counters.release()
        self._map.close()
        self._release()
