"""Sending the newest checkpoint to the home's anchors, on a schedule or at once.

Each anchor has its own thread and file lock, and the store is never held across a network call. So an
anchor that hangs delays nothing else, and processes that share a home do not submit twice.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress

from filelock import Timeout
from msgspec.structs import replace

from execproof.anchoring.anchors.base import Level, Log, Pin
from execproof.anchoring.anchors.history import Reading, read_back
from execproof.anchoring.anchors.kinds import READ_BACK
from execproof.anchoring.anchors.receipts import write_receipt
from execproof.anchoring.anchors.registry import Configured, Registry, Status
from execproof.anchoring.checkpoint import Checkpoint, parse_checkpoint, sign_checkpoint, verify_checkpoint
from execproof.anchoring.merkle import EMPTY_ROOT
from execproof.schemas.errors import EvidenceError, ExecproofError, Unavailable
from execproof.schemas.keys import Keyring
from execproof.schemas.settings import Settings
from execproof.schemas.stored import StoredReceipt
from execproof.sinks.store import Store
from execproof.streams.log import log_origin

OpenStore = Callable[[], AbstractContextManager[Store]]

TICK_SECONDS = 0.5
IDLE_SECONDS = 5  # how often a log with nothing new is looked at
LONGEST_BACKOFF_SECONDS = 300
EXPORT_SECONDS = 10

_logger = logging.getLogger(__name__)


class Anchorer:
    """`open_store` is entered briefly, from other threads, one at a time, and never after `stop`."""

    def __init__(self, settings: Settings, open_store: OpenStore) -> None:
        self._settings = settings
        self._registry = Registry(settings.home)
        self._open_store = open_store
        self._store_lock = threading.Lock()
        self._stopped = threading.Event()
        self._threads: dict[str, threading.Thread] = {}
        self._looked: dict[str, float] = {}
        self._hurried = 0.0
        self._complaints: dict[str, str] = {}

    def start(self) -> None:
        threading.Thread(target=self._schedule, name="anchorer", daemon=True).start()

    def stop(self) -> None:
        """A submission that is under way is abandoned; the next run repeats or resumes it."""
        self._stopped.set()
        with self._store_lock:
            pass

    def hurry(self) -> None:
        """Call once a checkpoint that covers a critical event is stored."""
        self._hurried = time.time()

    def run_once(self, anchors: Iterable[Configured], timeout: float | None = None) -> dict[str, Status]:
        """Anchor now, whatever the schedule says. A status with an `error` is a failure."""
        late = Status(failures=1, error=f"no answer in {timeout} s")
        results = {}

        def work(configured: Configured) -> None:
            try:
                with self._registry.lock(configured.name):
                    results[configured.name] = self._anchor(configured)
            except (ExecproofError, OSError) as error:
                results[configured.name] = Status(failures=1, error=str(error))

        threads = {configured.name: _spawn(work, configured) for configured in anchors}
        deadline = time.monotonic() + (timeout or 0)
        for thread in threads.values():
            thread.join(timeout and max(deadline - time.monotonic(), 0))
        return {name: results.get(name, late) for name in threads}

    def _schedule(self) -> None:
        while not self._stopped.is_set():
            for name in self._registry.names():
                if name in self._threads and self._threads[name].is_alive():
                    continue
                with self._reporting(name):
                    if self._is_due(configured := self._registry.get(name)):
                        self._threads[name] = _spawn(self._anchor_if_due, configured)
            self._stopped.wait(TICK_SECONDS)

    def _is_due(self, configured: Configured) -> bool:
        if configured.retired:
            return False
        now, status = time.time(), self._registry.status(configured.name)
        pause = configured.pause(self._settings.anchor_seconds)
        looked = self._looked.get(configured.name, 0)
        hurried = self._hurried > looked
        if not hurried and 0 <= now - looked < min(pause, IDLE_SECONDS) and looked > status.tried:
            return False
        least = min(configured.anchor.least_pause, pause)
        if status.failures:
            pause = max(least, min(2 ** min(status.failures - 1, 20), 5 * pause, LONGEST_BACKOFF_SECONDS))
        elif hurried:
            pause = least
        return not 0 <= now - status.tried < pause  # a clock set back must not stop anchoring

    def _anchor_if_due(self, configured: Configured) -> None:
        name = configured.name
        with self._reporting(name), suppress(Timeout), self._registry.lock(name).acquire(blocking=False):
            if self._is_due(configured):  # another process may have just done it
                self._looked[name] = time.time()
                self._report(name, self._anchor(configured).error)

    def _anchor(self, configured: Configured) -> Status:
        """The caller holds the anchor's lock."""
        anchor, status = configured.anchor, self._registry.status(configured.name)
        try:
            with self._store() as store:
                log = view_log(self._settings, self._store)
                note = _latest_note(self._settings, store)
                size = parse_checkpoint(note).size
                if size == _receipted_size(store, configured.name):
                    if status.error and not status.alarm:  # it was the store that had failed
                        status = replace(status, failures=0, error="")
                        self._registry.set_status(configured.name, status)
                    return replace(status, size=size)
            reply = anchor.submit(note, log)
            reference = anchor.pin.check(reply, note).reference
            receipt = write_receipt(anchor.pin, reply, note, Keyring(self._settings.home).log_key())
            with self._store() as store:
                store.add_receipt(
                    StoredReceipt(size, configured.name, anchor.kind, receipt, time.time_ns() // 1000)
                )
            status = Status(tried=time.time(), succeeded=time.time(), size=size, reference=reference)
        except Exception as error:  # whatever a client library raises, it must show and be retried
            known = isinstance(error, ExecproofError)
            text = str(error) if known else f"unexpected {type(error).__name__}"
            _logger.debug("anchor %s failed", configured.name, exc_info=not known)
            alarm = isinstance(error, EvidenceError)
            if status.alarm and not alarm:  # an outage does not clear a contradiction
                text, alarm = status.error, True
            status = replace(status, tried=time.time(), failures=status.failures + 1, error=text, alarm=alarm)
        if not self._stopped.is_set():
            self._registry.set_status(configured.name, status)
        return status

    @contextmanager
    def _store(self) -> Iterator[Store]:
        with self._store_lock:
            if self._stopped.is_set():
                raise Unavailable("anchoring was stopped")
            with self._open_store() as store:
                yield store

    @contextmanager
    def _reporting(self, name: str) -> Iterator[None]:
        try:
            yield
        except (ExecproofError, OSError) as error:
            self._report(name, str(error))

    def _report(self, name: str, complaint: str) -> None:
        if complaint and complaint != self._complaints.get(name) and not self._stopped.is_set():
            _logger.warning("anchor %s: %s", name, complaint)
        self._complaints[name] = complaint


def anchor_for_export(settings: Settings, open_store: OpenStore) -> dict[str, Status]:
    """Briefly try the anchors whose receipts count offline, so that an export needs no worker."""
    anchors = [one for one in Registry(settings.home).active() if one.anchor.pin.level > Level.SIGNED]
    anchorer = Anchorer(settings, open_store)
    try:
        return anchorer.run_once(anchors, EXPORT_SECONDS)
    finally:
        anchorer.stop()


def read_anchors_back(
    settings: Settings, open_store: OpenStore, pins: Iterable[Pin]
) -> tuple[list[Reading], list[str]]:
    """Ask each pinned anchor whether the log was rolled back or forked. Also names the retired ones.

    The home only says where an anchor is, since its operator could add one of their own or take one away.
    """
    registry, readings, retired = Registry(settings.home), [], []
    held = {name: registry.get(name) for name in registry.names()}
    for pin in (pin for pin in pins if pin.kind in READ_BACK):
        configured = held.get(pin.name)
        if configured is None or not pin.is_like(configured.anchor.pin):
            absent = Unavailable(f"anchor {pin.name}: the trust file pins it, and this home does not have it")
            readings.append(Reading(pin.name, pin.kind, Level.SIGNED, 0, 0, absent))
        elif configured.retired:
            retired.append(pin.name)
        else:
            with open_store() as store:
                receipted = _receipted_size(store, pin.name)
            anchor = replace(configured.anchor, pin=pin)
            if reading := read_back(anchor, view_log(settings, open_store), receipted):
                readings.append(reading)
    return readings, retired


def view_log(settings: Settings, open_store: OpenStore) -> Log:
    def latest() -> str:
        with open_store() as store:
            return _latest_note(settings, store)

    def read_nodes(nodes: Sequence[tuple[int, int]]) -> list[bytes]:
        with open_store() as store:
            return store.read_nodes(nodes)

    key = Keyring(settings.home).log_key().public
    return Log(log_origin(settings), key, latest, read_nodes, Registry(settings.home).folder)


def _latest_note(settings: Settings, store: Store) -> str:
    """Verified, because what is sent to an anchor cannot be taken back."""
    keyring, origin = Keyring(settings.home), log_origin(settings)
    stored = store.latest_checkpoint()
    if stored is None:
        return sign_checkpoint(Checkpoint(origin, 0, EMPTY_ROOT), keyring.log_key())
    verify_checkpoint(stored.note, origin, keyring.log_keys().values())
    return stored.note


def _receipted_size(store: Store, name: str) -> int:
    return max((row.size for row in store.receipts("anchor = {name:String}", 1, name=name)), default=0)


def _spawn(work: Callable[[Configured], None], configured: Configured) -> threading.Thread:
    thread = threading.Thread(target=work, args=(configured,), name=f"anchor {configured.name}", daemon=True)
    thread.start()
    return thread
