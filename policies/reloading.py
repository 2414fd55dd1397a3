"""Picking up edits to policy files without a restart."""

import logging
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from execproof.policies.sets import policy_files
from execproof.schemas.errors import InputError

RELOAD_FAILED = "execproof.policy_reload_failed"
CHECK_SECONDS = 0.5
SETTLE_SECONDS = 0.25  # half of a file can be a valid set that lacks its DENY policies

log = logging.getLogger("execproof")
Loaded = TypeVar("Loaded")


class Reloader(Generic[Loaded]):
    """Holds what `load` last made of a file or folder. Only the first load can raise.

    It starts no thread: the call that finds a change loads it, while other threads use the old set.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        load: Callable[[Path], Loaded],
        on_error: Callable[[str], None] = lambda message: None,
    ) -> None:
        """`on_error` hears once of each edit that `load` refuses with an InputError."""
        self._path, self._load, self._on_error = Path(path).absolute(), load, on_error
        self._seen = self._stamps()
        self._loaded = load(self._path)
        self._next_check = time.monotonic() + CHECK_SECONDS

    def current(self) -> Loaded:
        if time.monotonic() >= self._next_check:
            self._next_check = time.monotonic() + CHECK_SECONDS
            self._refresh()
        return self._loaded

    def _refresh(self) -> None:
        stamps = self._stamps()
        if stamps == self._seen:
            return
        if any(abs(time.time() - changed) < SETTLE_SECONDS for changed, *_ in stamps):
            self._next_check = 0
            return
        self._seen = stamps
        try:
            loaded = self._load(self._path)
        except InputError as error:
            log.error("%s; the last good policies stay in force", error)
            self._on_error(str(error))
        else:
            if self._stamps() == stamps:  # else it was edited meanwhile, and the next check loads it
                self._loaded = loaded

    def _stamps(self) -> list[tuple[float, int, int]]:
        try:
            found = [file.stat() for file in policy_files(self._path)]
        except (OSError, InputError):
            return []
        return [(file.st_ctime, file.st_size, file.st_ino) for file in found]
