"""`execproof rejected`: records that a worker refused."""

import json
from enum import StrEnum
from typing import Annotated

import typer

from execproof.audit.text import printable
from execproof.commands.terminal import current_store, print_table
from execproof.schemas.errors import InputError

app = typer.Typer(no_args_is_help=True, help="List and replay the records that workers refused.")


class Format(StrEnum):
    TABLE = "table"
    JSON = "json"


@app.command("list")
def list_(
    limit: Annotated[int, typer.Option(min=1, help="How many of the newest to show.")] = 100,
    form: Annotated[Format, typer.Option("--format", case_sensitive=False)] = Format.TABLE,
) -> None:
    """Show why each was refused, newest first.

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
    if form is Format.JSON:
        print(json.dumps([dict(zip(columns, row, strict=True)) for row in rows]))
    elif rows:
        print_table(columns, rows)
    else:
        print("No record has been rejected.")
    if total > len(rows):
        typer.echo(f"Showing {len(rows):,} of {total:,}; raise --limit for more.", err=True)


@app.command()
def replay(ids: Annotated[list[str] | None, typer.Argument(help="Default: all.")] = None) -> None:
    """Send again those that would now be accepted, as after enrolling a key. The others stay listed.

    Example: execproof rejected replay
    """
    from execproof.streams.replay import replay_rejected

    with current_store() as store:
        sent, kept = replay_rejected(store, ids)
    print(f"Replayed {sent:,} records.")
    for reason, count in kept.most_common():
        print(f"Still refused, {count:,}: {printable(reason)}")


@app.command()
def drop(
    ids: Annotated[list[str] | None, typer.Argument()] = None,
    everything: Annotated[bool, typer.Option("--all", help="Drop every one.")] = False,
) -> None:
    """Remove records from the list for good, once they have been looked into.

    Example: execproof rejected drop 5d41402abc4b2a76b9719d911017c592
    """
    from execproof.streams.replay import drop_rejected

    if bool(ids) == everything:
        raise InputError("name the records to drop, or pass --all")
    with current_store() as store:
        print(f"Dropped {drop_rejected(store, ids):,} records.")
