"""Stopping a long-running command in good order."""

import signal
import threading


def stop_on_signal() -> threading.Event:
    """An event that SIGTERM or Ctrl-C sets. A second signal ends the process at once."""
    stop = threading.Event()

    def handle(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        threading.Thread(target=stop.set).start()  # the interrupted code may hold the event's lock

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, handle)
    return stop
