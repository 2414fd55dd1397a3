"""Erasing a user's bodies, or old ones, from the store, the spool and the state store.

The tombstone is logged first, and everything else follows from the log. So an erasure that is
interrupted leaves valid evidence, and `finish_erasures` completes it.
"""

import logging
import threading
import time
from contextlib import closing
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

from execproof.audit import pages
from execproof.policies.state import open_state
from execproof.producers.importers.span_inbox import erase_spans
from execproof.schemas.entries import Erasure, Tombstones
from execproof.schemas.errors import ExecproofError, InputError, Unavailable
from execproof.schemas.events import START, identity_of, to_json
from execproof.schemas.keys import Keyring
from execproof.schemas.settings import Settings
from execproof.schemas.wire import decode_run
from execproof.sinks.store import Store, in_pages
from execproof.spool.reader import SpoolReader
from execproof.streams.access import StoreAccess
from execproof.streams.log import read_erasures
from execproof.streams.logged import GRACE_SECONDS, log_and_wait, wait_until
from execproof.streams.pipeline import REFRESH_SECONDS

DAY_SECONDS = 86_400
VISIT_SECONDS = 3600
MUTATION_SECONDS = 3600
OLD_PARTS_SECONDS = 600  # a running query keeps the files that it reads

_BEFORE = "fromUnixTimestamp64Micro({before:Int64}, 'UTC')"
_PAST_EVERY_ID = "g"
_NAMED = "(user_id != '' OR session != '')"
_FORGET = "user_id = '', session = ''"
_IN_THE_LOG = (
    "SELECT arrayJoin(JSONExtract(statement, 'trace_ids', 'Array(String)')) FROM log_rows"
    " WHERE kind = 'erasure'"
)

log = logging.getLogger("execproof")


class _Copy(NamedTuple):
    table: str
    blanking: str
    present: str  # true of a row that still holds it
    age: str  # the column that says how old a row is


# Bodies go last: at every moment, a copied column is blank or can be checked against its body.
_COPIES = (
    _Copy("rejected_rows", "record = ''", "record != ''", "time"),
    _Copy("trace_rows", _FORGET, _NAMED, "started"),
    _Copy("violation_rows", _FORGET, _NAMED, "time"),
    _Copy("event_rows", _FORGET, _NAMED, "time"),
    _Copy("event_rows", "salt = '', detail = '', content = ''", "salt != ''", "time"),
)


class _Rows(NamedTuple):
    where: str
    parameters: dict[str, Any]
    rows: int


class Erased(NamedTuple):
    traces: int
    state_items: int  # counters, history and approvals


def traces_of_user(store: Store, user_id: str) -> set[str]:
    """Stored or rejected. The id is kept out of the server's query log."""
    query = (
        "SELECT DISTINCT trace_id FROM event_rows WHERE user_id = {user:String} AND user_id != ''"
        " SETTINGS log_queries = 0"
    )
    return {row[0] for row in store.select(query, user=user_id)} | _rejected_of_user(store, user_id)[0]


def erase_user(store: Store, user_id: str) -> Erased:
    """On return, no file of this home's spool or of the store holds a body of the user's traces."""
    settings = store.settings
    if not user_id:
        raise InputError("the user's id is empty")
    _empty_spool(settings)
    state_items = _forget(settings, user_id)  # before the log: it needs the id, which `finish_erasures` lacks
    if (audited := settings.home / "gateway" / "counters.db").exists():  # the OTLP receiver's own
        state_items += _forget(replace(settings, state=str(audited)), user_id)
    logged = set[str]()
    # Until workers have read the pseudonym they can store more of the user's traces, so there is a second
    # round. After that they erase on arrival, and a third would never end for a user who is still active.
    for subject in (Keyring(settings.home).pseudonym(user_id), ""):
        found = traces_of_user(store, user_id) - logged
        if found or subject:
            for number, ids in enumerate(list(in_pages(sorted(found))) or [[]]):
                log_and_wait(store, Erasure(tuple(ids), "" if number else subject, 0, time.time_ns() // 1000))
            logged |= found
            _let_workers_read(settings)
    for ids in in_pages(_rejected_of_user(store, user_id)[1]):
        _mutate(store, _COPIES[0], "id IN {ids:Array(String)}", ids=ids)
    finish_erasures(store)
    return Erased(len(logged), state_items)


def erase_older(store: Store, days: float) -> int:
    """Erase the bodies of events that are more than `days` old, and return their number."""
    if not 0 < days < 36_500:
        raise InputError(f"{days} is not a number of days")
    now = time.time_ns() // 1000
    before = max(now - int(days * DAY_SECONDS * 1e6), 0)
    _empty_spool(store.settings)
    bodies = sum(part.rows for part in _expired(store, _COPIES[-1], before))
    if bodies or _expired(store, _COPIES[0], before):
        log_and_wait(store, Erasure((), "", before, now))
        _let_workers_read(store.settings)
    finish_erasures(store)
    return bodies


def finish_erasures(store: Store) -> None:
    """Remove whatever a logged erasure covers and is still there."""
    tombstones = _tombstones(store)
    erased = {name.hex() for name in tombstones.trace_ids}
    _empty_spool(store.settings)
    for copy in _COPIES:
        query = (
            f"SELECT DISTINCT trace_id FROM {copy.table} WHERE trace_id IN ({_IN_THE_LOG}) AND {copy.present}"
        )
        left = {row[0] for row in store.select(query)} & erased
        for ids in in_pages(left):
            _mutate(store, copy, "trace_id IN {ids:Array(String)}", ids=ids)
        for part in _expired(store, copy, tombstones.before) if tombstones.before else ():
            _mutate(store, copy, part.where, **part.parameters)
    erase_spans(store.settings.home, tombstones)
    for prompt in (store.settings.home / "hooks").glob("*.prompt"):  # a Claude Code session's latest
        if prompt.stem in erased:
            prompt.unlink(missing_ok=True)
    _spool(store.settings).scrub()
    _wait_for_old_parts(store)


class Retention:
    """Applies the `retention_days` setting, and completes erasures, from a background thread."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="retention", daemon=True)
        days = self._settings.retention_days
        # Each pass rewrites parts of the table, so bodies are let go in batches.
        self._batch_seconds = min(DAY_SECONDS, days * DAY_SECONDS / 10) if days else DAY_SECONDS

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """A pass that is under way may be cut short; the next one completes it."""
        self._stopped.set()
        self._thread.join(5)

    def run_once(self) -> None:
        days = self._settings.retention_days
        with StoreAccess.shared(self._settings) as access, access.use() as store:
            tombstones = _tombstones(store)
            if days and time.time() - tombstones.before / 1e6 >= days * DAY_SECONDS + self._batch_seconds:
                erase_older(store, days)
            elif tombstones.trace_ids or tombstones.before:
                finish_erasures(store)

    def _keep(self) -> None:
        pause = 1.0
        while not self._stopped.wait(pause):
            pause = max(min(VISIT_SECONDS, self._batch_seconds), 1)
            try:
                self.run_once()
            except (ExecproofError, OSError) as error:
                log.error("retention: %s", error)
                pause = min(pause, 60)


def _forget(settings: Settings, user_id: str) -> int:
    with closing(open_state(settings)) as state:
        return state.forget(user_id)


def _tombstones(store: Store) -> Tombstones:
    tombstones = Tombstones()
    for _, erasure in read_erasures(store, Keyring(store.settings.home)):
        tombstones.add(erasure)
    return tombstones


def _spool(settings: Settings) -> SpoolReader:
    return SpoolReader(settings.home / "spool", Keyring(settings.home).writer_key())


def _empty_spool(settings: Settings) -> None:
    if not settings.kafka:
        with StoreAccess.shared(settings) as access:
            access.catch_up()
    elif _spool(settings).backlog():
        from execproof.producers.shipper import ship_spool
        from execproof.schemas.publisher import Publisher

        with closing(Publisher(settings)) as publisher:
            if not wait_until(lambda: ship_spool(_spool(settings), publisher), GRACE_SECONDS):
                raise Unavailable("another process is holding the spool; erase again")


def _let_workers_read(settings: Settings) -> None:
    if settings.kafka:
        time.sleep(2 * REFRESH_SECONDS)  # once to notice the tombstone, once for the batch then under way


def _rejected_of_user(store: Store, user_id: str) -> tuple[set[str], set[str]]:
    """The traces that rejected runs open for the user, and the ids of unreadable records that name them."""
    traces, unreadable = set(), set()
    quoted = to_json(user_id)
    for name, record in pages.rejected(store):
        try:
            events = decode_run(record).events
        except InputError:
            if quoted in record or b'"id":' + quoted[1:-1] in record:
                unreadable.add(name)
            continue
        for event in events:
            if event.kind == START and len(event.trace_id) == 16 and identity_of(event)[0] == user_id:
                traces.add(event.trace_id.hex())
    return traces, unreadable


def _expired(store: Store, copy: _Copy, before: int) -> list[_Rows]:
    """The old rows that still hold this copy, in as many parts as the size of a statement demands."""
    where, living = f"{copy.age} < {_BEFORE}", list[str]()
    if copy.table == "event_rows":
        # A `start` names the user. It stays while later events do, or erasure by user would miss those.
        # The ids are listed, because the embedded engine cannot run a subquery in a mutation.
        query = f"SELECT DISTINCT trace_id FROM event_rows WHERE started < {_BEFORE} AND time >= {_BEFORE}"
        living = sorted(row[0] for row in store.select(query, before=before))
        where += " AND NOT (kind = 'start' AND trace_id IN {living:Array(String)})"
    where += " AND trace_id >= {low:String} AND trace_id < {high:String}"
    groups = list(in_pages(living)) or [[]]
    bounds = ["", *(group[0] for group in groups[1:]), _PAST_EVERY_ID]
    parts = []
    for group, (low, high) in zip(groups, pairwise(bounds), strict=True):
        values = {"before": before, "living": group, "low": low, "high": high}
        if rows := store.value(
            f"SELECT count() FROM {copy.table} WHERE {where} AND {copy.present}", **values
        ):
            parts.append(_Rows(where, values, rows))
    return parts


def _mutate(store: Store, copy: _Copy, where: str, **parameters: Any) -> None:
    """The engine keeps each statement in a file, so none may name a user."""
    statement = f"ALTER TABLE {copy.table} UPDATE {copy.blanking} WHERE {where} AND {copy.present}"
    store.command(statement, **parameters)
    waiting = (
        "SELECT latest_fail_reason FROM system.mutations"
        " WHERE database = {database:String} AND table = {table:String} AND NOT is_done"
    )
    reasons: list[str] = []

    def settled() -> bool:
        reasons[:] = [row[0] for row in store.select(waiting, database=store.name, table=copy.table)]
        return not reasons or any(reasons)

    if not wait_until(settled, MUTATION_SECONDS) or reasons:
        cause = max(reasons)[:300] or "it is still being rewritten"
        raise Unavailable(f"the erasure is logged, but {copy.table}: {cause}; run: execproof erase --resume")


def _wait_for_old_parts(store: Store) -> None:
    """A rewritten part's old files stay until the engine's cleaner removes them."""
    query = (
        "SELECT table, name, _state FROM system.parts"
        " WHERE database = {database:String} AND table IN {tables:Array(String)} AND NOT active"
    )

    def old_parts() -> set[tuple[str, str]]:
        tables = [copy.table for copy in _COPIES]
        return {(row[0], row[1]) for row in store.select(query, database=store.name, tables=tables)}

    replaced = old_parts()
    if not wait_until(lambda: not replaced & old_parts(), OLD_PARTS_SECONDS):
        raise Unavailable("ClickHouse has not yet deleted its old files; run: execproof erase --resume")
