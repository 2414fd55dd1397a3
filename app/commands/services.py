"""What runs in the background of `worker`, and of `serve` where there is no Kafka."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from execproof.audit.erasure import Retention
from execproof.streams.access import StoreAccess
from execproof.streams.alerts import Alerts
from execproof.streams.anchorer import Anchorer
from execproof.streams.exporter import Exporter
from execproof.streams.pruner import Pruner


@contextmanager
def duties(access: StoreAccess) -> Iterator[Callable[[], None]]:
    """What one process does for the whole log: in a cluster, the worker that holds the seals partition."""
    settings, anchorer = access.settings, Anchorer(access.settings, access.use)
    services = anchorer, Retention(settings), Alerts(settings), Exporter(settings), Pruner(settings)
    with ExitStack() as running:
        for service in services:
            service.start()
            running.callback(service.stop)
        yield anchorer.hurry


@contextmanager
def embedded_services(access: StoreAccess) -> Iterator[threading.Thread | None]:
    """Follow the spool and do the duties. Yields the following thread; with Kafka, workers do all this."""
    if access.settings.kafka:
        yield None
        return
    stop = threading.Event()
    with duties(access) as access.on_critical:
        follower = threading.Thread(target=access.keep_up, args=[stop], name="spool", daemon=True)
        follower.start()
        try:
            yield follower
        finally:
            stop.set()
            follower.join()
