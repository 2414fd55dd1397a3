"""Threads that deliver to the outside, and outlast its faults and the store's."""

import logging
import threading
from collections.abc import Callable, Mapping

from execproof.schemas.errors import ExecproofError
from execproof.sinks.posting import Stopped

RESTART_SECONDS = 5.0

log = logging.getLogger("execproof")


class Deliveries:
    """Runs each job until it is stopped, and starts it again after a failure."""

    def __init__(self, jobs: Mapping[str, Callable[[], None]]) -> None:
        self.stopping = threading.Event()
        self._threads = [
            threading.Thread(target=self._keep_running, args=job, name=job[0], daemon=True)
            for job in jobs.items()
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        """What is not delivered yet is left for the next start."""
        self.stopping.set()
        for thread in self._threads:
            if thread.is_alive():
                thread.join()

    def _keep_running(self, name: str, job: Callable[[], None]) -> None:
        while not self.stopping.is_set():
            try:
                job()
            except Stopped:
                return
            except Exception as error:
                log.error("%s: %s", name, error, exc_info=not isinstance(error, ExecproofError | OSError))
                self.stopping.wait(RESTART_SECONDS)
