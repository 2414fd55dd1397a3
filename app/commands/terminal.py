"""Output that the commands share. rich is slow to import, so only what draws with it loads it."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from execproof.audit.text import printable

if TYPE_CHECKING:
    from rich.console import Console

    from execproof.schemas.settings import Settings
    from execproof.sinks.store import Store

Styled = str | tuple[str, str]  # text, alone or with its style

_SLOW_BYTES = 4 << 20


def _console() -> "Console":
    """Into a pipe nothing is wrapped, so that each row stays on one line."""
    from rich.console import Console

    return Console(width=None if sys.stdout.isatty() else 1_000_000)


def print_styled(*parts: Styled, wrap: bool = True) -> None:
    from rich.text import Text

    _console().print(Text.assemble(*parts), soft_wrap=not wrap)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    from rich import box
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in columns:
        table.add_column(Text(printable(name)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable("NULL" if value is None else str(value))) for value in row))
    _console().print(table)


def write_out(out: Path | None, data: bytes, summary: str) -> None:
    """To the file, saying what it holds, or else to standard output."""
    if out:
        out.write_bytes(data)
        print(f"Wrote {out}: {summary}")
    else:
        sys.stdout.buffer.write(data)


@contextmanager
def progress(title: str, wanted: bool = True) -> Iterator[Callable[[int, int], None]]:
    """Yields a function of how much is done and how much there is. Only a terminal shows the bar."""
    if not (wanted and sys.stderr.isatty()):
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(title, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


@contextmanager
def current_store(settings: "Settings | None" = None) -> Iterator["Store"]:
    """The store, caught up with the spool; with a progress bar where that takes a while."""
    from execproof.schemas.settings import load_settings
    from execproof.streams.access import StoreAccess

    with StoreAccess.shared(settings or load_settings()) as access, access.use() as store:
        backlog, stored = access.backlog(), 0
        with progress("Storing new events", backlog >= _SLOW_BYTES) as show:

            def advance(size: int) -> None:
                nonlocal stored
                stored += size
                show(stored, backlog)

            access.catch_up(advance)
        yield store
