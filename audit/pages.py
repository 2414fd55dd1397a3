"""Reading whole tables a page at a time, each in the order of its key."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any

from execproof.audit.columns import Summary, read_summaries, read_violations
from execproof.schemas.stored import StoredEvent
from execproof.sinks.store import Store

ROWS = 30_000
BYTES = 32 << 20  # of bodies in a page of events, unless it holds a single one
_POLICIES = 16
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
    query = (
        f"SELECT digest, text FROM policy_rows FINAL WHERE digest > {{d:String}} ORDER BY 1 LIMIT {_POLICIES}"
    )
    after = ""
    while page := store.select(query, d=after):
        yield from ((digest, text) for digest, text in page)
        after = page[-1][0]


def events(store: Store, on_page: Callable[[int], None]) -> Iterator[StoredEvent]:
    where, after = "1", dict[str, Any]()
    weights = "SELECT length(content) + length(detail) FROM event_rows FINAL"
    while sizes := store.select(
        f"{weights} WHERE {where} ORDER BY started, trace_id, seq LIMIT {ROWS}", **after
    ):
        fitting = bisect_right(list(accumulate(row[0] for row in sizes)), BYTES)
        page = store.events(where, max(fitting, 1), **after)
        if not page:
            return
        where = f"started >= {_AT} AND (started, trace_id, seq) > ({_AT}, {{id:String}}, {{seq:UInt64}})"
        after = {"at": page[-1].started, "id": page[-1].event.trace_id.hex(), "seq": page[-1].seq}
        yield from page
        on_page(len(page))
        del page
