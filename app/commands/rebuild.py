"""`execproof rebuild`."""

import click

from execproof.commands.terminal import progress
from execproof.schemas.errors import InputError, Unavailable


@click.command()
def rebuild() -> None:
    """Fill the database, empty or restored from a backup, from Kafka's topics. Stop the workers first.

    Exits with 3 if some sealed traces could not be restored because their records have expired.

    \b
    Example: EXECPROOF_DATABASE=execproof_new execproof rebuild
    """
    from execproof.schemas.admin import Admin
    from execproof.schemas.reader import Reader
    from execproof.schemas.settings import load_settings
    from execproof.streams.access import StoreAccess
    from execproof.streams.rebuild import Rebuilder

    settings = load_settings()
    if workers := Admin(settings).members():
        raise InputError(f"stop the workers first: {workers} of them would write elsewhere meanwhile")
    with (
        Reader(settings) as reader,
        StoreAccess.shared(settings) as access,
        access.use() as store,
        progress("Rebuilding") as advance,
    ):
        rebuilt = Rebuilder(settings, store, reader).run(advance)
    print(f"Read {rebuilt.records:,} records into {store.name}; its log has {rebuilt.log_entries:,} entries.")
    for origin, count in rebuilt.expired.items():
        print(f"Expired: the first {count:,} records of {origin}.")
    if not rebuilt.expired:
        print("Nothing has expired.")
    if rebuilt.left_to_workers:
        print(f"{rebuilt.left_to_workers:,} newer records are left to the workers.")
    if rebuilt.incomplete_traces:
        print(f"{rebuilt.incomplete_traces:,} sealed traces lack events; `execproof verify` names them.")
        if rebuilt.expired:
            raise Unavailable("the topics no longer hold everything: restore a backup, then rebuild again")
