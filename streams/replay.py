"""Giving rejected records another try."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

from execproof.schemas.errors import EvidenceError, InputError
from execproof.schemas.events import POLICY, Run
from execproof.schemas.keys import Keyring
from execproof.schemas.publisher import Publisher
from execproof.schemas.wire import decode_run
from execproof.sinks.store import IDS_A_QUERY, Store, in_pages
from execproof.streams.core import check_run
from execproof.streams.embedded import EmbeddedDriver

PAGE_BYTES = 16 << 20


class _Listed(NamedTuple):
    order: tuple[bool, int, int]
    id: str
    size: int


def replay_rejected(store: Store, ids: Sequence[str] | None) -> tuple[int, Counter[str]]:
    """How many were sent, and why the others were not. A record refused again is listed again."""
    keys = Keyring(store.settings.home).accepted_writers()
    chosen, newest = _choose(store, ids)
    kept: Counter[str] = Counter()
    good = []
    for page in _pages(chosen):
        for name, record in _records(store, page).items():
            try:
                check_run(run := decode_run(record), keys)
            except (InputError, EvidenceError) as error:
                kept[str(error) if record else "its content was erased"] += 1
            else:
                # Policies go first and each writer's runs in order, or the worker would report gaps.
                first = run.events[0]
                good.append(_Listed((first.kind != POLICY, first.position, first.time), name, len(record)))
    for page in _pages(sorted(good)):
        records = _records(store, page)
        _submit(store, [decode_run(records[name]) for name in page if name in records])
        _delete(store, page, newest)
    return len(good), kept


def drop_rejected(store: Store, ids: Sequence[str] | None) -> int:
    chosen, newest = _choose(store, ids)
    for page in in_pages([listed.id for listed in chosen]):
        _delete(store, page, newest)
    return len(chosen)


def _choose(store: Store, ids: Sequence[str] | None) -> tuple[list[_Listed], int]:
    rows = store.select("SELECT id, length(record), toUnixTimestamp64Micro(time) FROM rejected_rows FINAL")
    listed = {name: _Listed((False, 0, 0), name, size) for name, size, _ in rows}
    wanted = list(dict.fromkeys(name.lower() for name in ids or listed))
    if unknown := [name for name in wanted if name not in listed]:
        raise InputError(f"no rejected record has the id {unknown[0]!r}; see `execproof rejected list`")
    return [listed[name] for name in wanted], max((row[2] for row in rows), default=0)


def _pages(listed: Sequence[_Listed]) -> Iterator[list[str]]:
    page: list[str] = []
    size = 0
    for each in listed:
        page.append(each.id)
        size += each.size
        if size >= PAGE_BYTES or len(page) == IDS_A_QUERY:
            yield page
            page, size = [], 0
    if page:
        yield page


def _records(store: Store, ids: list[str]) -> dict[str, bytes]:
    rows = store.select("SELECT id, record FROM rejected_rows FINAL WHERE id IN {ids:Array(String)}", ids=ids)
    return {row[0]: row[1] for row in rows}


def _submit(store: Store, runs: list[Run]) -> None:
    if store.settings.kafka:
        with closing(Publisher(store.settings)) as publisher:
            publisher.runs(runs)
    else:
        EmbeddedDriver(store.settings, store, lambda: None).pipeline.process(runs)


def _delete(store: Store, ids: list[str], newest: int) -> None:
    store.command(
        "ALTER TABLE rejected_rows DELETE WHERE id IN {ids:Array(String)}"
        " AND toUnixTimestamp64Micro(time) <= {newest:Int64} SETTINGS mutations_sync = 2",
        ids=ids,
        newest=newest,
    )
