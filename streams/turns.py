"""Processes take turns at the embedded store, because the engine allows one process a folder."""

import logging
from pathlib import Path

from filelock import FileLock, Timeout

from execproof.schemas.errors import Unavailable
from execproof.schemas.files import private_folder

WAIT_SECONDS = 600

log = logging.getLogger("execproof")


class Turn:
    """The next in line holds the queue lock while it waits, which is how the holder sees it."""

    def __init__(self, home: Path) -> None:
        self._home = private_folder(home)
        self._queue = FileLock(home / "store-queue.lock", mode=0o600, thread_local=False)
        self._store = FileLock(home / "store.lock", mode=0o600, thread_local=False)

    def take(self) -> None:
        try:
            with self._queue.acquire(WAIT_SECONDS, poll_interval=0.01):
                try:
                    self._store.acquire(5, poll_interval=0.01)
                except Timeout:
                    log.warning("waiting for another command to finish with the store in %s", self._home)
                    self._store.acquire(WAIT_SECONDS)
        except Timeout:
            raise Unavailable(f"another command has held the store in {self._home} for too long") from None

    def wanted(self) -> bool:
        try:
            with self._queue.acquire(0):
                return False
        except Timeout:
            return True

    def give_up(self) -> None:
        self._store.release()
