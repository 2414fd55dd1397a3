"""How commands and servers reach the store, embedded or in a cluster."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar

from execproof.schemas.entries import Entry, Statement
from execproof.schemas.errors import ExecproofError, InputError
from execproof.schemas.keys import Keyring
from execproof.schemas.settings import Settings
from execproof.sinks.store import Store
from execproof.spool.reader import SpoolReader
from execproof.streams.turns import Turn

if TYPE_CHECKING:
    from execproof.streams.embedded import EmbeddedDriver

POLL_SECONDS = 0.05

log = logging.getLogger("execproof")


class StoreAccess:
    """Get one from `shared`. Embedded, it gives the store up whenever another process waits for it."""

    _instances: ClassVar[list["StoreAccess"]] = []
    _instances_lock: ClassVar[threading.Lock] = threading.Lock()

    @classmethod
    @contextmanager
    def shared(cls, settings: Settings) -> Iterator["StoreAccess"]:
        """One for each process and settings, so that its threads do not wait for each other."""
        with cls._instances_lock:
            access = next((found for found in cls._instances if found.settings == settings), None)
            if access is None:
                cls._instances.append(access := cls(settings))
            access._owners += 1
        try:
            yield access
        finally:
            with cls._instances_lock:
                access._owners -= 1
                if not access._owners:
                    cls._instances.remove(access)
                    access._close()

    def __init__(self, settings: Settings) -> None:
        if settings.kafka and not settings.clickhouse:
            raise InputError("with Kafka, the store is a server: set EXECPROOF_CLICKHOUSE to its URL")
        self.settings = settings
        self.on_critical: Callable[[], None] = lambda: None
        self._turn = None if settings.kafka else Turn(settings.home)
        self._store: Store | None = None
        self._driver: EmbeddedDriver | None = None
        self._driving = threading.Lock()
        self._state = threading.Condition()
        self._owners = self._users = 0
        self._wanted = False
        self._closed = threading.Event()
        if self._turn:
            threading.Thread(
                target=self._yield_turns, args=[self._turn], name="execproof-turns", daemon=True
            ).start()

    @contextmanager
    def use(self) -> Iterator[Store]:
        """The store as it is. Keep the block short: embedded, other commands wait for it."""
        with self._state:
            # Bounded, since this thread may itself be the user that the other process waits for.
            self._state.wait_for(lambda: not self._wanted, timeout=1)
            store = self._store or self._open()
            self._users += 1
        try:
            yield store
        finally:
            with self._state:
                self._users -= 1
                if self._wanted and not self._users:
                    self._let_go()

    @contextmanager
    def _driven(self) -> Iterator["EmbeddedDriver"]:
        from execproof.streams.embedded import EmbeddedDriver  # slow, and most commands find nothing to do

        with self.use() as store, self._driving:
            if self._driver is None:
                driver = EmbeddedDriver(self.settings, store, lambda: self.on_critical())
                driver.finish_log()
                self._driver = driver
            yield self._driver

    def catch_up(self, progress: Callable[[int], None] | None = None, *, seal: bool = True) -> None:
        """Embedded: store the spool and seal every trace, or without `seal` the idle ones."""
        if self._turn and (self._driver or self._is_behind()):
            with self._driven() as driver:
                driver.catch_up(progress)
                driver.pipeline.seal_all() if seal else driver.pipeline.tick()

    def backlog(self) -> int:
        """Bytes of the spool that `catch_up` would store."""
        return self._spool.backlog() if self._turn else 0

    @cached_property
    def _spool(self) -> SpoolReader:
        return SpoolReader(self.settings.home / "spool", Keyring(self.settings.home).writer_key())

    def _is_behind(self) -> bool:
        with self.use() as store:
            return bool(self.backlog()) or store.owes_seals_or_checkpoint()

    def keep_up(self, stop: threading.Event) -> None:
        """Embedded: follow the spool and seal idle traces until `stop` is set."""
        if not self._turn:
            stop.wait()
            return
        next_visit = 0.0
        while not stop.wait(POLL_SECONDS):
            now = time.monotonic()
            try:
                if self.backlog() or now >= next_visit:
                    self.catch_up(seal=False)
                    next_visit = now + self.settings.idle_seconds
                elif self._driver:
                    with self._driven() as driver:
                        driver.pipeline.tick()
            except (ExecproofError, OSError) as error:
                log.error("cannot store the spool, which keeps its events: %s", error)
                stop.wait(5)

    def log(self, statement: Statement) -> Entry:
        """Sign a statement and append it. In a cluster it reaches the store soon after this returns."""
        entry = Entry.sign(statement, Keyring(self.settings.home).log_key())
        if self._turn:
            with self._driven() as driver:
                driver.entries([entry])
                self._driver = None  # the next one reads the entry before it stores anything
        else:
            from execproof.streams.outputs import publish_entries

            publish_entries(self.settings, [entry])
        return entry

    def _open(self) -> Store:
        if self._turn:
            self._turn.take()
        try:
            self._store = Store(self.settings)
        except BaseException:
            self._let_go()
            raise
        return self._store

    def _let_go(self) -> None:
        store, self._store, self._driver, self._wanted = self._store, None, None, False
        if store:
            store.close()
        if self._turn:
            self._turn.give_up()
        self._state.notify_all()

    def _yield_turns(self, turn: Turn) -> None:
        while not self._closed.wait(POLL_SECONDS):
            with self._state:
                self._wanted = self._store is not None and turn.wanted()
                if self._wanted and not self._users:
                    self._let_go()

    def _close(self) -> None:
        self._closed.set()
        with self._state:
            self._let_go()


@contextmanager
def open_store(settings: Settings, progress: Callable[[int], None] | None = None) -> Iterator[Store]:
    """For a command that reads once: the store, caught up with the spool."""
    with StoreAccess.shared(settings) as access, access.use() as store:
        access.catch_up(progress)
        yield store
