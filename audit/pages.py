"""Reading whole tables a page at a time, each in the order of its key."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from execproof.audit.columns import Summary, read_summaries, read_violations
from execproof.schemas.stored import StoredEvent
from execproof.sinks.store import Store

ROWS = 16_000
BYTES = 16 << 20  # of large values in a page, unless it holds a single row
_AT = "fromUnixTimestamp64Micro({at:Int64}, 'UTC')"


def summaries(store: Store) -> Iterator[list[Summary]]:
    page = read_summaries(store, "1", ROWS)
    while page:
        yield page
        page = read_summaries(store, "trace_id > {after:String}", ROWS, after=page[-1].trace_id)


def violations(store: Store) -> Iterator[Sequence[Sequence[Any]]]:
    page = read_violations(store, "1", ROWS)
    while page:
        yield page
        where = f"time >= {_AT} AND (time, id) > ({_AT}, {{id:String}})"
        page = read_violations(store, where, ROWS, at=page[-1][3], id=page[-1][0])


def policies(store: Store) -> Iterator[tuple[str, str]]:
    return _large_values(store, "policy_rows", "digest", "text")


def rejected(store: Store) -> Iterator[tuple[str, bytes]]:
    return _large_values(store, "rejected_rows", "id", "record")


def _large_values(store: Store, table: str, key: str, value: str) -> Iterator[tuple[str, Any]]:
    rest, after = f"FROM {table} FINAL WHERE {key} > {{after:String}} ORDER BY {key}", ""
    while sizes := store.select(f"SELECT length({value}) {rest} LIMIT {ROWS}", after=after):
        for length in _page_lengths(sizes):
            page = store.select(f"SELECT {key}, {value} {rest} LIMIT {length}", after=after)
            yield from ((row[0], row[1]) for row in page)
            after = page[-1][0] if page else after


def events(store: Store, on_page: Callable[[int], None]) -> Iterator[StoredEvent]:
    where, after = "1", dict[str, Any]()
    weights = "SELECT length(content) + length(detail) FROM event_rows FINAL"
    while sizes := store.select(
        f"{weights} WHERE {where} ORDER BY started, trace_id, seq LIMIT {ROWS}", **after
    ):
        for length in _page_lengths(sizes):
            page = store.events(where, length, **after)
            if not page:
                return
            where = f"started >= {_AT} AND (started, trace_id, seq) > ({_AT}, {{id:String}}, {{seq:UInt64}})"
            after = {"at": page[-1].started, "id": page[-1].event.trace_id.hex(), "seq": page[-1].seq}
            yield from page
            on_page(len(page))
            del page


def _page_lengths(sizes: Sequence[Sequence[int]]) -> Iterator[int]:
    """Weighing rows costs nearly as much as reading them, so one weighing serves all the pages in it."""
    rows = weight = 0
    for (size,) in sizes:
        if rows and weight + size > BYTES:
            yield rows
            rows = weight = 0
        rows, weight = rows + 1, weight + size
    yield rows
