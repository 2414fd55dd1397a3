"""Appending to the spool. When `append` returns, the event survives the death of the process."""

import errno
import fcntl
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from execproof.schemas.events import CRITICAL, Event, Run, hash_event, run_message
from execproof.schemas.files import private_folder, sync_folder
from execproof.schemas.keys import SigningKey
from execproof.spool import frames
from execproof.spool.chain import Chain, Parts, into_runs, sign_runs

SEGMENT_BYTES = 16 << 20

_Span = tuple[bytes, int, int]  # of a run: its writer, first position and length


class SpoolWriter:
    """One process's segments. A lock on the open segment tells readers that its writer lives."""

    def __init__(self, folder: Path, key: SigningKey, on_first_unsigned: Callable[[], None]) -> None:
        self._folder = folder
        self.key = key
        self._on_first_unsigned = on_first_unsigned
        self.lock: Any = threading.RLock()
        self._signing: Any = threading.RLock()
        self._appending = False
        self._file: int | None = None
        self._size = 0
        self._name_synced = False
        self._last_stamp = 0
        self._unsigned: list[Event] = []
        self._ahead: dict[_Span, frames.Signature] = {}
        self._preamble: list[Run] = []
        self._deferred: deque[tuple[Chain, Parts]] = deque()

    def append(self, chain: Chain, parts: Parts) -> int:
        """Return the event's position. If it raises, the chain and the file are as before."""
        with self.lock:
            if self._appending:  # a finalizer or signal handler has interrupted this very method
                raise BlockingIOError(errno.EAGAIN, "this thread is already writing an event")
            if self._deferred:
                self._write_deferred()
            if self._file is None:
                self._open()
            if not self._unsigned:
                self._on_first_unsigned()
            # A signal handler, as for Ctrl-C or a timeout, can raise between any two of these lines.
            before = None
            try:
                self._appending = True
                before = chain.head, chain.position, self._size, len(self._unsigned)
                event = chain.extend(*parts)
                self._write(frames.frame(frames.EVENT, event), event.flags & CRITICAL)
                self._unsigned.append(event)
            except BaseException:
                if before:
                    chain.head, chain.position, size, count = before
                    del self._unsigned[count:]
                    self._cut(size)
                raise
            finally:
                self._appending = False
        return event.position

    def defer(self, chain: Chain, parts: Parts) -> None:
        """Keep the arguments of a failed `append` that reports what has already happened, to try again."""
        self._deferred.append((chain, parts))
        self._on_first_unsigned()

    def _write_deferred(self) -> None:
        waiting, self._deferred = self._deferred, deque()
        try:
            while waiting:
                self.append(*waiting[0])
                waiting.popleft()
        finally:
            self._deferred.extendleft(reversed(waiting))

    def append_whole(self, events: list[Event], *, repeat: bool = False) -> None:
        """Sign and write events that arrive together or not at all. `repeat` heads later segments too."""
        runs = sign_runs(events, self.key)
        with self.lock:
            self._write(frames.frame(frames.RUNS, runs))
            if repeat:
                self._preamble += runs
        self._on_first_unsigned()

    def sign_ahead(self, chain: Chain) -> None:
        """Prepare the signature of a chain that has ended, if `sign` is likely to find it all unsigned.

        In the signing thread it costs twice as much: that hands the interpreter back and forth for each.
        """
        if chain.position <= len(self._unsigned):
            span = chain.writer, 0, chain.position
            self._ahead[span] = self._signature(span, chain.head)

    def _signature(self, span: _Span, last_hash: bytes) -> frames.Signature:
        key = self.key
        return frames.Signature(*span, key.id, key.sign(run_message(last_hash, span[1], False)))

    def sign(self, *, close: bool = False) -> bool:
        """Sign all that was appended. A full segment is closed, so no run spans two of them.

        False in a signal handler or finalizer that has interrupted this writer: waiting would never end.
        """
        if self.lock._is_owned() or self._signing._is_owned():
            return False
        with self._signing:
            self._sign_unsigned()
            if close or self._size > SEGMENT_BYTES:
                with self.lock:
                    self._sign_unsigned()
                    if not self._unsigned:
                        self.abandon()
        return True

    def abandon(self) -> None:
        """Let go of the segment. A forked child calls this, since the segment is its parent's."""
        file, self._file, self._size = self._file, None, 0
        if file is not None:
            os.close(file)

    def _sign_unsigned(self) -> None:
        with self.lock:
            self._write_deferred()
            events = self._unsigned[:]
            ahead, self._ahead = self._ahead, {}
        if not events:
            return
        signatures = []
        for run in into_runs(events):
            span = run[0].writer, run[0].position, len(run)
            signatures.append(ahead.get(span) or self._signature(span, hash_event(run[-1])))
        data = frames.frame(frames.SIGNATURES, signatures)
        with self.lock:
            self._write(data)
            del self._unsigned[: len(events)]
            if self._unsigned:
                self._on_first_unsigned()

    def _write(self, data: bytes, sync: int = 0) -> None:
        file = self._open() if self._file is None else self._file
        before = self._size
        try:
            self._size += len(data)
            written = os.write(file, data)
            while written < len(data):
                written += os.write(file, data[written:])
            if sync:
                self._sync(file)
        except BaseException:
            self._cut(before)
            raise

    def _cut(self, size: int) -> None:
        self._size = size
        if self._file is not None:
            os.ftruncate(self._file, size)

    def _sync(self, file: int) -> None:
        os.fsync(file)
        if not self._name_synced:
            sync_folder(self._folder)
            self._name_synced = True

    def _open(self) -> int:
        # Readers take segments in the order of their names, even if the clock steps back.
        self._last_stamp = max(time.time_ns(), self._last_stamp + 1)
        name = f"{self._last_stamp:016x}-{os.getpid()}-{os.urandom(4).hex()}"
        draft = private_folder(self._folder) / f".{name}"
        start = frames.HEADER.pack(frames.MAGIC, frames.HEADER.size)
        if self._preamble:
            start += frames.frame(frames.RUNS, self._preamble)
        file = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
            if os.write(file, start) < len(start):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(draft))
            # Named only once it is locked, or a reader would take it for a dead writer's.
            draft.rename(self._folder / (name + frames.SUFFIX))
        except BaseException:
            os.close(file)
            draft.unlink(missing_ok=True)
            raise
        self._file, self._size, self._name_synced = file, len(start), False
        return file
