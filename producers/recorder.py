"""A process's link to one home: its spool writer, the thread that signs, and the shipper."""

import atexit
import logging
import os
import sys
import threading
import time
from queue import SimpleQueue
from typing import TYPE_CHECKING

from execproof.policies.forking import unforked
from execproof.schemas.events import POLICY
from execproof.schemas.files import private_folder
from execproof.schemas.keys import Keyring
from execproof.schemas.settings import Settings
from execproof.spool.chain import Chain
from execproof.spool.writer import SpoolWriter

if TYPE_CHECKING:
    from execproof.producers.shipper import Shipper

SIGN_SECONDS = 0.05  # events wait this long, so that one signature covers many
LOW_DISK_BYTES = 1 << 30
_HOUSEKEEPING_SECONDS = 1.0
_WARN_SECONDS = 300.0

log = logging.getLogger("execproof")
_recorders: dict[tuple[object, ...], "Recorder"] = {}
_recorders_lock = threading.Lock()


def recorder_for(settings: Settings) -> "Recorder":
    """All the Guards of a process that record to one place share one."""
    place = (settings.home, settings.kafka, settings.topic_prefix)
    with _recorders_lock:
        if place not in _recorders:
            _recorders[place] = Recorder(settings)
        return _recorders[place]


class Recorder:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._keyring = Keyring(private_folder(settings.home))
        self._key = self._keyring.writer_key()
        self._reset()

    def _reset(self) -> None:
        self.writer = SpoolWriter(self._settings.home / "spool", self._key, self._wake)
        self.announced: set[str] = set()
        self._wakes: SimpleQueue[bool] = SimpleQueue()  # unlike an Event, safe in a signal handler
        self._starting = threading.RLock()
        self._signer: threading.Thread | None = None
        self._shipper: Shipper | None = None
        self._exiting = False
        self._next_warning = 0.0

    def announce(self, digest: str, text: str) -> None:
        """Record a policy set's text, ahead of the first decision that names it."""
        chain = Chain(bytes.fromhex(digest[:32]), "")
        event = chain.extend(time.time_ns() // 1000, POLICY, "", "", 0, b"", text.encode())
        self.writer.append_whole([event], repeat=True)
        self.announced.add(digest)

    def flush(self, timeout: float) -> bool:
        """Sign all events. With Kafka, wait until it has them, and say whether it does."""
        with unforked.lock:
            if not self.writer.sign():
                return False
            shipper = self._started_shipper()
        return shipper.flush(timeout) if shipper else True

    def close(self) -> None:
        """At exit. What Kafka does not take at once stays in the spool for the next process."""
        if self._exiting:
            return
        self._exiting = True
        try:
            self.writer.sign(close=True)
        except OSError as error:
            log.error("the last events stay unsigned in the spool until they are recovered: %s", error)
        if self._signer and (shipper := self._started_shipper()):
            shipper.close()

    def _wake(self) -> None:
        if self._wakes.empty():
            self._wakes.put(True)
        if self._signer is None and not self._exiting:
            self._signer = threading.Thread(target=self._sign_forever, name="execproof-signer", daemon=True)
            try:
                self._signer.start()
            except RuntimeError:  # the interpreter is exiting, or out of threads; `close` still signs
                log.warning("no thread could be started, so events are signed at exit")
            if "multiprocessing.util" in sys.modules:
                # Its children leave through os._exit, past atexit.
                sys.modules["multiprocessing.util"].Finalize(None, self.close, exitpriority=-100)

    def _started_shipper(self) -> "Shipper | None":
        with self._starting:
            if self._shipper is None and self._settings.kafka:
                from execproof.producers.shipper import Shipper

                self._shipper = Shipper(self._settings, self._key)
                self._shipper.start()
        return self._shipper

    def _sign_forever(self) -> None:
        next_housekeeping = 0.0
        while self._wakes.get() and not self._exiting:
            time.sleep(SIGN_SECONDS)
            while not self._wakes.empty():
                self._wakes.get()
            try:
                with unforked.lock:
                    if time.monotonic() >= next_housekeeping:
                        next_housekeeping = time.monotonic() + _HOUSEKEEPING_SECONDS
                        self._keep_house()
                    self.writer.sign()
                    if shipper := self._started_shipper():
                        shipper.wake()
            except Exception as error:
                self._warn(f"cannot sign or ship events, which stay in the spool: {error}")
                self._wakes.put(True)

    def _keep_house(self) -> None:
        self.writer.key = self._key = self._keyring.writer_key()  # it may have been rotated
        disk = os.statvfs(self._settings.home)
        free = disk.f_bavail * disk.f_frsize
        if free < LOW_DISK_BYTES:
            self._warn(
                f"{free >> 20} MiB are free for {self._settings.home}; at 0, guarded calls are refused"
            )

    def _warn(self, message: str) -> None:
        if time.monotonic() >= self._next_warning:
            self._next_warning = time.monotonic() + _WARN_SECONDS
            log.warning("%s", message)


def _close_all() -> None:
    for recorder in list(_recorders.values()):
        recorder.close()


def _leave_parents_segments() -> None:
    global _recorders_lock
    _recorders_lock = threading.Lock()
    for recorder in _recorders.values():
        recorder.writer.abandon()
        recorder._reset()


atexit.register(_close_all)
os.register_at_fork(after_in_child=_leave_parents_segments)
