"""Moving a home's spool to Kafka from a background thread, whichever process wrote it.

Nothing leaves the spool until Kafka has it. While Kafka is away the spool is not even read, so an outage
costs the agent one connection attempt every few seconds.
"""

import ctypes
import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any
from weakref import WeakSet

from execproof.schemas.errors import ExecproofError
from execproof.schemas.keys import SigningKey
from execproof.schemas.publisher import Publisher
from execproof.schemas.settings import Settings
from execproof.spool.reader import SpoolReader

SWEEP_SECONDS = 5  # how often the spool is searched for what other processes left
LONGEST_BACKOFF_SECONDS = 10
EXIT_SECONDS = 10
FIRST_CONTACT_SECONDS = 2  # the wait at exit for a Kafka that has not been answering
_TURN_SECONDS = 0.25

_logger = logging.getLogger(__name__)
_shippers: "WeakSet[Shipper]" = WeakSet()


def ship_spool(reader: SpoolReader, publisher: Publisher, progress: Callable[[int], object] = int) -> bool:
    """One pass, telling `progress` of events shipped. False if another process kept the turn to read."""
    publisher.connect("events")
    began, had_turn = time.monotonic(), False
    batches: Any = reader.batches(wait=_TURN_SECONDS)
    with closing(batches):
        for batch in batches:
            had_turn = True
            publisher.runs(batch.runs)
            publisher.damage(batch.damage)
            batch.done()
            progress(sum(len(run.events) for run in batch.runs))
    return had_turn or time.monotonic() - began < _TURN_SECONDS


class Shipper:
    """In a forked child it starts afresh when next used. `error` says why the last pass failed."""

    def __init__(self, settings: Settings, key: SigningKey) -> None:
        self._settings = settings
        self._reader = SpoolReader(settings.home / "spool", key)
        self._reset()
        _shippers.add(self)

    def _reset(self) -> None:
        self.error: Exception | None = None
        self._publisher = Publisher(self._settings)
        self._thread: threading.Thread | None = None
        self._changed = threading.Condition()
        self._woken = self._closed = False
        self._flushing = 0
        self._begun = self._succeeded = self._failed = 0  # passes are numbered from 1

    def start(self) -> None:
        with self._changed:
            if self._thread is None and not self._closed:
                self._thread = threading.Thread(target=self._run, name="execproof shipper", daemon=True)
                self._thread.start()

    def wake(self) -> None:
        """Call when the spool has newly signed events."""
        with self._changed:
            self.start()
            self._woken = True
            self._changed.notify_all()

    def flush(self, timeout: float | None) -> bool:
        """True once Kafka has all that is signed in the spool. False as soon as Kafka refuses twice."""
        with self._changed:
            first = self._begun + 1
            self._flushing += 1
            try:
                self.wake()
                self._changed.wait_for(
                    lambda: self._succeeded >= first or self._failed > first or self._closed, timeout
                )
            finally:
                self._flushing -= 1
            return self._succeeded >= first

    def close(self) -> None:
        """For the process's exit: what Kafka does not take promptly stays in the spool."""
        if not self.flush(FIRST_CONTACT_SECONDS) and self._publisher.answered:
            self.flush(EXIT_SECONDS - FIRST_CONTACT_SECONDS)
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _run(self) -> None:
        pause = 0.0
        while self._begin_pass(pause):
            try:
                finished, error = ship_spool(self._reader, self._publisher), None
            except Exception as caught:  # the thread must outlive any fault, or the spool would only grow
                finished, error = False, caught.with_traceback(None)
            pause = min(2 * pause + 0.25, LONGEST_BACKOFF_SECONDS) if error else 0
            self._end_pass(finished, error)
        self._publisher.close()

    def _begin_pass(self, pause: float) -> bool:
        with self._changed:
            # After a failure only a flush cuts the pause short.
            self._changed.wait_for(
                lambda: self._closed or (self._woken and (self._flushing or not pause)) or not self._begun,
                pause or SWEEP_SECONDS,
            )
            self._woken = False
            self._begun += 1
            return not self._closed

    def _end_pass(self, finished: bool, error: Exception | None) -> None:
        if error and not self.error and not self._closed:
            cause = error if isinstance(error, ExecproofError) else repr(error)
            _logger.warning("execproof keeps events in its spool until it can ship them: %s", cause)
        with self._changed:
            self.error = error
            if finished:
                self._succeeded = self._begun
            else:
                self._woken = True
                self._failed = self._begun if error else self._failed
            self._changed.notify_all()


def _after_fork() -> None:
    for shipper in _shippers:
        # The parent's client must never be freed here: that waits for threads which only the parent has.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(shipper._publisher))
        shipper._reset()


os.register_at_fork(after_in_child=_after_fork)
