"""Reading whole tables a page at a time, each in the order of its key."""

from collections.abc import Iterator, Sequence
from typing import Any

from execproof.audit.columns import Summary, read_summaries, read_violations
from execproof.sinks.store import PAGE_ROWS, Store, page_lengths

_AT = "fromUnixTimestamp64Micro({at:Int64}, 'UTC')"


def summaries(store: Store) -> Iterator[list[Summary]]:
    yield (page := read_summaries(store, "1", PAGE_ROWS))
    while len(page) == PAGE_ROWS:
        yield (page := read_summaries(store, "trace_id > {after:String}", PAGE_ROWS, after=page[-1].trace_id))


def violations(store: Store) -> Iterator[Sequence[Sequence[Any]]]:
    yield (page := read_violations(store, "1", PAGE_ROWS))
    where = f"time >= {_AT} AND (time, id) > ({_AT}, {{id:String}})"
    while len(page) == PAGE_ROWS:
        yield (page := read_violations(store, where, PAGE_ROWS, at=page[-1][3], id=page[-1][0]))


def policies(store: Store) -> Iterator[tuple[str, str]]:
    return _large_values(store, "policy_rows", "digest", "text")


def rejected(store: Store) -> Iterator[tuple[str, bytes]]:
    return _large_values(store, "rejected_rows", "id", "record")


def _large_values(store: Store, table: str, key: str, value: str) -> Iterator[tuple[str, Any]]:
    rest, after = f"FROM {table} FINAL WHERE {key} > {{after:String}} ORDER BY {key}", ""
    while sizes := store.columns(f"SELECT length({value}) {rest} LIMIT {PAGE_ROWS}", after=after):
        for length in page_lengths(sizes[0]):
            page = store.select(f"SELECT {key}, {value} {rest} LIMIT {length}", after=after)
            yield from ((row[0], row[1]) for row in page)
            after = page[-1][0] if page else after
