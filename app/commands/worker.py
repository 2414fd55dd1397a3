"""`execproof worker`."""

import logging
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from execproof.commands import options
from execproof.commands.signals import stop_on_signal
from execproof.schemas.errors import Unavailable

if TYPE_CHECKING:
    from execproof.streams.access import StoreAccess

Report = Callable[[str | None], None]


@click.command()
@click.option(
    "--policies", type=options.PATH, help="Policies to audit with. Default: the setting `policies`."
)
@click.option(
    "--listen",
    metavar="HOST:PORT",
    help="The address of /health, /ready and /metrics. Default: 127.0.0.1, from 9464 up.",
)
@click.option(
    "--log-format", type=options.choice("text", "json"), help="Default: text in a terminal, else json."
)
def worker(policies: Path | None, listen: str | None, log_format: str | None) -> None:
    """Check, audit, store, seal and anchor events as they arrive, until SIGTERM or Ctrl-C.

    With Kafka set, workers share its partitions. Without, it follows this home's spool.

    \b
    Example: execproof worker --policies shop.yaml
    """
    from execproof.commands.logs import log_to_stderr
    from execproof.schemas.settings import load_settings
    from execproof.streams.access import StoreAccess
    from execproof.streams.health import Health

    log_to_stderr(as_json=log_format == "json" if log_format else not sys.stderr.isatty())
    settings, stop = load_settings(policies=policies), stop_on_signal()
    health = Health(settings)
    with StoreAccess.shared(settings) as access, health.serving(listen):
        (_in_cluster if settings.kafka else _embedded)(access, stop, health.report)
    logging.getLogger("execproof").info("stopped")


def _embedded(access: "StoreAccess", stop: threading.Event, report: Report) -> None:
    from execproof.commands.services import embedded_services

    with embedded_services(access) as follower:
        while not stop.is_set():
            if not (follower and follower.is_alive()):
                raise Unavailable("the thread that follows the spool has ended; see the log")
            report(None)
            stop.wait(1)


def _in_cluster(access: "StoreAccess", stop: threading.Event, report: Report) -> None:
    import uvloop

    from execproof.commands.services import duties
    from execproof.streams.preflight import check_settings, check_store, prepare_topics
    from execproof.streams.worker import Worker

    settings = access.settings
    check_settings(settings)
    while not stop.is_set():
        with ExitStack() as held:
            try:
                prepare_topics(settings)
                check_store(store := held.enter_context(access.use()))
                running = Worker(settings, store, partial(duties, access), stop, report)
            except Unavailable as error:
                report(str(error))
                stop.wait(1)
            else:
                uvloop.run(running.run())
