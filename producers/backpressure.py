"""Keeping events in the spool, where they cannot expire, while the workers are far behind.

A thread asks Kafka now and then. Two empty files share the answer among a home's processes, so that
short-lived ones rarely ask at all.
"""

import logging
import threading
import time
from contextlib import suppress
from pathlib import Path

from execproof.schemas.errors import Unavailable
from execproof.schemas.group import Group, GroupHidden
from execproof.schemas.settings import Settings

ASK_SECONDS = 30
ASK_WHILE_HELD_SECONDS = 5
PATIENCE_SECONDS = 10
ANSWER_SECONDS = 600  # or processes that always exit before Kafka answers would hold for ever
HELD = "the workers are more than max_lag_seconds behind, and events could expire in Kafka unread"

_logger = logging.getLogger(__name__)


def _is_younger(file: Path, seconds: float) -> bool:
    try:
        return abs(time.time() - file.stat().st_mtime) < seconds
    except OSError:
        return False


class Backpressure:
    """While Kafka does not answer, its last answer stands for a while."""

    def __init__(self, settings: Settings, wait: float) -> None:
        """`wait` is how long after asking `holds` may wait for the answer."""
        self._settings, self._wait = settings, wait
        self._asked, self._held = settings.home / "lag.asked.v1", settings.home / "lag.held.v1"
        self._answered = threading.Event()
        self._began: float | None = None
        self._wait_until = 0.0
        self._warned = False

    def ask(self, anew: bool = False) -> None:
        """Returns at once. Unless `anew`, it does nothing if this home has asked lately."""
        held, now = self._held.exists(), time.monotonic()
        period = ASK_WHILE_HELD_SECONDS if held else ASK_SECONDS
        if self._began is not None and (now < self._began + period or not self._answered.is_set()):
            return
        if not anew and _is_younger(self._asked, period):
            return
        with suppress(OSError):  # on a full disk, shipping matters most
            self._asked.touch(0o600)
        answered = threading.Event()
        with suppress(RuntimeError):  # the interpreter is exiting
            threading.Thread(
                target=self._find_out, args=[answered], name="execproof lag", daemon=True
            ).start()
            self._wait_until = now + self._wait if held or self._began is None else 0
            self._answered, self._began = answered, now

    def holds(self) -> bool:
        self._answered.wait(max(self._wait_until - time.monotonic(), 0))
        return _is_younger(self._held, ANSWER_SECONDS)

    def _find_out(self, answered: threading.Event) -> None:
        try:
            with suppress(Unavailable, OSError):
                if self._is_behind():
                    self._held.touch(0o600)
                else:
                    self._held.unlink(missing_ok=True)
        finally:
            answered.set()

    def _is_behind(self) -> bool:
        try:
            return Group(self._settings, PATIENCE_SECONDS).is_behind()
        except GroupHidden as error:
            if not self._warned:
                _logger.warning("execproof ships events however far behind the workers are: %s", error)
            self._warned = True
            return False
