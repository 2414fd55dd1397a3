"""`execproof ship`."""

from contextlib import closing

import click

from execproof.schemas.errors import Unavailable


@click.command()
@click.option("--follow", is_flag=True, help="Keep shipping, as a sidecar, until stopped.")
@click.option("--force", is_flag=True, hidden=True)  # accepted; nothing is held back
def ship(follow: bool, force: bool) -> None:
    """Send this home's spool to Kafka, including what dead processes left.

    \b
    Example: EXECPROOF_HOME=/var/lib/agent execproof ship
    """
    import time

    from execproof.commands.signals import stop_on_signal
    from execproof.producers.shipper import Shipper, ship_spool
    from execproof.schemas.keys import Keyring
    from execproof.schemas.publisher import Publisher
    from execproof.schemas.settings import load_settings
    from execproof.spool.reader import SpoolReader

    settings = load_settings()
    key = Keyring(settings.home).writer_key()
    if follow:
        with closing(Shipper(settings, key)) as shipper:
            shipper.start()
            stop_on_signal().wait()
        return
    counts: list[int] = []
    reader, deadline = SpoolReader(settings.home / "spool", key), time.monotonic() + 60
    with closing(Publisher(settings)) as publisher:
        while not ship_spool(reader, publisher, counts.append):
            if time.monotonic() > deadline:
                raise Unavailable("another process has been shipping this spool for a minute")
    print(f"Shipped {sum(counts):,} events; {reader.backlog():,} bytes are left in the spool.")
