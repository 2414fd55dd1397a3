"""`execproof rejected`: records that a worker refused."""

import json

import click

from execproof.audit.text import printable
from execproof.commands import options
from execproof.commands.terminal import current_store, print_table
from execproof.schemas.errors import InputError

app = options.Commands("rejected", help="List and replay the records that workers refused.")


@app.command("list")
@click.option(
    "--limit", type=click.IntRange(min=1), metavar="N", default=100, help="How many of the newest to show."
)
@options.form("table", "json")
def list_(limit: int, form: str) -> None:
    """Show why each was refused, newest first.

    \b
    Example: execproof rejected list --format json
    """
    columns = ("id", "time", "reason", "origin", "trace_id", "bytes")
    with current_store() as store:
        total = store.value("SELECT count() FROM rejected_rows FINAL")
        rows = store.select(
            "SELECT id, toString(time), reason, origin, trace_id, length(record)"
            " FROM rejected_rows FINAL ORDER BY time DESC, id LIMIT {limit:UInt64}",
            limit=limit,
        )
    if form == "json":
        print(json.dumps([dict(zip(columns, row, strict=True)) for row in rows]))
    elif rows:
        print_table(columns, rows)
    else:
        print("No record has been rejected.")
    if total > len(rows):
        click.echo(f"Showing {len(rows):,} of {total:,}; raise --limit for more.", err=True)


@app.command()
@click.argument("ids", nargs=-1)
def replay(ids: tuple[str, ...]) -> None:
    """Send again those that would now be accepted, as after enrolling a key. The others stay listed.

    Without IDS, it tries them all.

    \b
    Example: execproof rejected replay
    """
    from execproof.streams.replay import replay_rejected

    with current_store() as store:
        sent, kept = replay_rejected(store, list(ids) or None)
    print(f"Replayed {sent:,} records.")
    for reason, count in kept.most_common():
        print(f"Still refused, {count:,}: {printable(reason)}")


@app.command()
@click.argument("ids", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="Drop every one.")
def drop(ids: tuple[str, ...], everything: bool) -> None:
    """Remove records from the list for good, once they have been looked into.

    \b
    Example: execproof rejected drop 5d41402abc4b2a76b9719d911017c592
    """
    from execproof.streams.replay import drop_rejected

    if bool(ids) == everything:
        raise InputError("name the records to drop, or pass --all")
    with current_store() as store:
        print(f"Dropped {drop_rejected(store, list(ids) or None):,} records.")
