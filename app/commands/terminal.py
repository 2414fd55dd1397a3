"""Output that the commands share."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from execproof.audit.text import printable

if TYPE_CHECKING:
    from execproof.schemas.settings import Settings
    from execproof.sinks.store import Store

_SLOW_BYTES = 4 << 20


def console() -> Console:
    """For results. Into a pipe nothing is wrapped, so that each row stays on one line."""
    return Console(
        markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 1_000_000
    )


def print_table(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in columns:
        table.add_column(Text(printable(name)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable("NULL" if value is None else str(value))) for value in row))
    console().print(table)


@contextmanager
def current_store(settings: "Settings | None" = None) -> Iterator["Store"]:
    """The store, caught up with the spool; with a progress bar where that takes a while."""
    from rich.progress import Progress

    from execproof.schemas.settings import load_settings
    from execproof.streams.access import StoreAccess

    with StoreAccess.shared(settings or load_settings()) as access, access.use() as store:
        backlog = access.backlog()
        quiet = backlog < _SLOW_BYTES or not sys.stderr.isatty()
        with Progress(console=Console(stderr=True), transient=True, disable=quiet) as progress:
            task = progress.add_task("Storing new events", total=backlog)
            access.catch_up(lambda size: progress.advance(task, size))
        yield store
