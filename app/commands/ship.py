"""`execproof ship`."""

from contextlib import closing
from typing import Annotated

import typer

from execproof.schemas.errors import InputError, Unavailable


def ship(
    follow: Annotated[
        bool, typer.Option("--follow", help="Keep shipping, as a sidecar, until stopped.")
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Ship once even if the workers are far behind, to retire a host.")
    ] = False,
) -> None:
    """Send this home's spool to Kafka, including what dead processes left.

    Example: EXECPROOF_HOME=/var/lib/agent execproof ship
    """
    import time

    from execproof.commands.signals import stop_on_signal
    from execproof.producers.backpressure import PATIENCE_SECONDS, Backpressure
    from execproof.producers.shipper import Shipper, ship_spool
    from execproof.schemas.keys import Keyring
    from execproof.schemas.publisher import Publisher
    from execproof.schemas.settings import load_settings
    from execproof.spool.reader import SpoolReader

    if follow and force:
        raise InputError("--force ships once; for --follow, raise max_lag_seconds in the kafka setting")
    settings = load_settings()
    key = Keyring(settings.home).writer_key()
    if follow:
        with closing(Shipper(settings, key)) as shipper:
            shipper.start()
            stop_on_signal().wait()
        return
    counts: list[int] = []
    reader, deadline = SpoolReader(settings.home / "spool", key), time.monotonic() + 60
    backpressure = None if force else Backpressure(settings, PATIENCE_SECONDS)
    if backpressure:
        backpressure.ask(anew=True)
    with closing(Publisher(settings)) as publisher:
        while not ship_spool(reader, publisher, counts.append, backpressure):
            if time.monotonic() > deadline:
                raise Unavailable("another process has been shipping this spool for a minute")
    print(f"Shipped {sum(counts):,} events; {reader.backlog():,} bytes are left in the spool.")
