"""Typed reads and writes of the store's tables."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, compress, count, repeat
from time import time_ns
from typing import Any

import msgspec

from execproof.schemas.entries import Entry, Seal
from execproof.schemas.errors import EvidenceError
from execproof.schemas.events import Event, to_json
from execproof.schemas.findings import Finding, Rejection, Violation, to_micros
from execproof.schemas.settings import Settings
from execproof.schemas.stored import (
    LogRow,
    RunSignature,
    StoredCheckpoint,
    StoredEvent,
    StoredReceipt,
    TraceSummary,
)
from execproof.sinks.database import Database
from execproof.sinks.tables import migrate

IDS_A_QUERY = 2000  # keeps a parameter under ClickHouse's limit of 128 KiB for an HTTP field
PAGE_ROWS = 16_000
PAGE_BYTES = 16 << 20  # of large values in a page, unless it holds a single row

_EVENT = (
    "started", "trace_id", "seq", "writer", "position", "time", "kind", "agent", "tool", "verdict", "flags",
    "salt", "detail", "content", "previous", "commitment", "user_id", "session",
    "run_first", "key_id", "recovered", "signature", "findings",
)  # fmt: skip
_EVENT_ORDER = "started, trace_id, seq"
_AT = "fromUnixTimestamp64Micro({_at:Int64}, 'UTC')"
_AFTER = f"started >= {_AT} AND ({_EVENT_ORDER}) > ({_AT}, {{_id:String}}, {{_seq:UInt64}})"
_TRACE = ("trace_id", "started", "agent", "user_id", "session", "events", "partition")
_LOG = ("idx", "topic_offset", "logged", "statement", "key_id", "signature", "nodes")
_TRACE_ID = re.compile("[0-9a-f]{32}")
_UNSIGNED = RunSignature(0, "", False, b"")
_findings = msgspec.json.Decoder(tuple[Finding, ...]).decode


def _query(table: str, columns: Iterable[str], where: str, order: str, limit: int | None) -> str:
    times = ("started", "time", "logged")
    selection = ", ".join(f"toUnixTimestamp64Micro({name})" if name in times else name for name in columns)
    return f"SELECT {selection} FROM {table} FINAL WHERE {where} ORDER BY {order}" + (
        f" LIMIT {limit:d}" if limit else ""
    )


def _fields(items: Iterable[msgspec.Struct]) -> Iterator[Any]:
    """The fields of structs in order, with times as microseconds."""
    for item in items:
        for name, value in msgspec.structs.asdict(item).items():
            yield to_micros(value) if name == "time" and not isinstance(value, int) else value


def in_pages(ids: Collection[str]) -> Iterator[list[str]]:
    listed = list(ids)
    return (listed[at : at + IDS_A_QUERY] for at in range(0, len(listed), IDS_A_QUERY))


def page_lengths(sizes: Iterable[int]) -> list[int]:
    """Weighing rows costs nearly as much as reading them, so one weighing serves all the pages in it."""
    lengths, weight = [0], 0
    for size in sizes:
        weight += size
        if weight > PAGE_BYTES and lengths[-1]:
            lengths.append(0)
            weight = size
        lengths[-1] += 1
    return lengths


class Store(Database):
    """Arguments named `where` are SQL written in this code base; values go in as parameters."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        try:
            migrate(self)
        except BaseException:
            self.close()
            raise

    def _rows(
        self,
        table: str,
        columns: Iterable[str],
        where: str,
        order: str,
        limit: int | None,
        parameters: dict[str, Any],
    ) -> Sequence[Sequence[Any]]:
        return self.select(_query(table, columns, where, order, limit), **parameters)

    def add_events(self, rows: Iterable[StoredEvent]) -> None:
        self.insert("event_rows", _EVENT, chain.from_iterable(map(_event_values, rows)))

    def events(self, where: str, limit: int | None = None, **parameters: Any) -> list[StoredEvent]:
        """In the table's order, `(started, trace_id, seq)`, so each trace's events are together."""
        sql = _query("event_rows", _EVENT, where, _EVENT_ORDER, limit)
        return _stored_events(self.columns(sql, **parameters))

    def event_pages(self, where: str = "1", **parameters: Any) -> Iterator[list[StoredEvent]]:
        """The same, in pages of bounded size. None is empty."""
        rest = where
        # More threads only add work to a read in order. A server's reader may be unable to set them.
        threads = "" if self.settings.clickhouse else " SETTINGS max_threads = 1, max_final_threads = 1"

        def read(columns: Iterable[str], limit: int) -> Sequence[Sequence[Any]]:
            return self.columns(
                _query("event_rows", columns, rest, _EVENT_ORDER, limit) + threads, **parameters
            )

        while sizes := read(["length(content) + length(detail)"], PAGE_ROWS):
            lengths = page_lengths(sizes[0])
            # One row more than was weighed shows whether any has come since, without another query.
            lengths[-1] += len(sizes[0]) < PAGE_ROWS
            for length in lengths:
                if page := _stored_events(read(_EVENT, length)):
                    rest, last = f"({where}) AND {_AFTER}", page[-1]
                    parameters |= {"_at": last.started, "_id": last.event.trace_id.hex(), "_seq": last.seq}
                    yield page
                if len(page) < length:
                    return
                del page

    def events_of(self, traces: Sequence[TraceSummary]) -> Iterator[StoredEvent]:
        by_id = {trace.trace_id: trace.started for trace in traces}
        for ids in in_pages(by_id):
            yield from chain.from_iterable(
                self.event_pages(
                    "started IN (SELECT fromUnixTimestamp64Micro(arrayJoin({starts:Array(Int64)}), 'UTC'))"
                    " AND trace_id IN {ids:Array(String)}",
                    starts=[by_id[trace_id] for trace_id in ids],
                    ids=ids,
                )
            )

    def add_traces(self, traces: Iterable[TraceSummary]) -> None:
        self.insert("trace_rows", _TRACE, (getattr(trace, name) for trace in traces for name in _TRACE))

    def mark_sealed(self, seals: Iterable[tuple[int, Seal]]) -> None:
        """Show `(log index, seal)` pairs in the `traces` view."""
        rows = (
            (seal.trace_id, (seal.size, index, seal.root, ",".join(seal.faults))) for index, seal in seals
        )
        self.insert("trace_rows", ("trace_id", "seal"), chain.from_iterable(rows))

    def traces(self, where: str, limit: int | None = None, **parameters: Any) -> list[TraceSummary]:
        """In the order of their ids."""
        rows = self._rows("trace_rows", (*_TRACE, "seal.1", "seal.2"), where, "trace_id", limit, parameters)
        return [TraceSummary(*row) for row in rows]

    def traces_by_id(self, trace_ids: Collection[str]) -> list[TraceSummary]:
        pages = (self.traces("trace_id IN {ids:Array(String)}", ids=ids) for ids in in_pages(trace_ids))
        return list(chain.from_iterable(pages))

    def add_violations(self, violations: Iterable[Violation]) -> None:
        self.insert("violation_rows", Violation.__struct_fields__, _fields(violations))

    def add_rejections(self, rejections: Iterable[Rejection]) -> None:
        self.insert("rejected_rows", Rejection.__struct_fields__, _fields(rejections))

    def add_policies(self, texts: dict[str, str]) -> None:
        self.insert("policy_rows", ("digest", "text"), chain.from_iterable(texts.items()))

    def policy_text(self, digest: str) -> str | None:
        """As stored: a verifier must hash it again."""
        text: str | None = self.value(
            "SELECT text FROM policy_rows FINAL WHERE digest = {d:String}", d=digest
        )
        return text

    def add_log_rows(self, rows: Iterable[LogRow]) -> None:
        values = ((r.index, r.offset, r.logged, *msgspec.structs.astuple(r.entry), r.nodes) for r in rows)
        self.insert("log_rows", _LOG, chain.from_iterable(values))

    def log_rows(self, where: str, limit: int | None = None, **parameters: Any) -> list[LogRow]:
        """In the log's order. `where` may use `idx`, `logged`, `kind` and `trace_id`."""
        rows = self._rows("log_rows", _LOG, where, "idx", limit, parameters)
        return [LogRow(row[0], row[1], row[2], Entry(*row[3:6]), row[6]) for row in rows]

    def log_size(self) -> int:
        return int(self.value("SELECT idx + 1 FROM log_rows ORDER BY idx DESC LIMIT 1") or 0)

    def owes_seals_or_checkpoint(self) -> bool:
        return bool(
            self.value(
                "SELECT 1 FROM trace_rows FINAL WHERE events > seal.1 LIMIT 1 UNION ALL"
                " SELECT 1 FROM log_rows WHERE idx >= (SELECT max(size) FROM checkpoint_rows) LIMIT 1"
            )
        )

    def read_nodes(self, nodes: Sequence[tuple[int, int]]) -> list[bytes]:
        """Hashes of the log's `(level, index)` subtrees. Each is kept with the last leaf under it."""
        if not nodes:
            return []
        leaves = [((index + 1) << level) - 1 for level, index in nodes]
        sql = "SELECT idx, nodes FROM log_rows FINAL WHERE idx IN {leaves:Array(UInt64)}"
        stored = {row[0]: row[1] for row in self.select(sql, leaves=leaves)}
        hashes = []
        for leaf, (level, _) in zip(leaves, nodes, strict=True):
            hashes.append(stored.get(leaf, b"")[32 * level : 32 * level + 32])
            if len(hashes[-1]) != 32:
                raise EvidenceError(f"the log's entry {leaf} is missing or cut short")
        return hashes

    def add_checkpoint(self, size: int, note: str) -> None:
        self.insert("checkpoint_rows", ("size", "note", "time"), (size, note, time_ns() // 1000))

    def checkpoints(
        self, where: str = "1", limit: int | None = None, **parameters: Any
    ) -> list[StoredCheckpoint]:
        """Largest first."""
        rows = self._rows(
            "checkpoint_rows", StoredCheckpoint.__struct_fields__, where, "size DESC", limit, parameters
        )
        return [StoredCheckpoint(*row) for row in rows]

    def latest_checkpoint(self) -> StoredCheckpoint | None:
        return next(iter(self.checkpoints(limit=1)), None)

    def add_receipt(self, receipt: StoredReceipt) -> None:
        self.insert("receipt_rows", StoredReceipt.__struct_fields__, _fields([receipt]))

    def receipts(self, where: str = "1", limit: int | None = None, **parameters: Any) -> list[StoredReceipt]:
        """Largest checkpoint first."""
        rows = self._rows(
            "receipt_rows", StoredReceipt.__struct_fields__, where, "size DESC, anchor", limit, parameters
        )
        return [StoredReceipt(*row) for row in rows]


def _event_values(row: StoredEvent) -> tuple[Any, ...]:
    e, signed = row.event, row.signed or _UNSIGNED
    return (
        row.started, e.trace_id.hex(), row.seq, e.writer, e.position, e.time, e.kind, e.agent, e.tool,
        e.verdict, e.flags, e.salt, e.detail, e.content, e.previous, e.commitment, row.user_id, row.session,
        signed.first, signed.key_id, signed.recovered, signed.signature,
        to_json(row.findings) if row.findings else b"",
    )  # fmt: skip


def _stored_events(columns: Sequence[Sequence[Any]]) -> list[StoredEvent]:
    if not columns:
        return []
    started, trace_ids, seqs, *own, user_ids, sessions, firsts, key_ids, recovered, signatures, found = (
        columns
    )

    def unreadable(at: int, problem: object) -> EvidenceError:
        return EvidenceError(f"trace {trace_ids[at]!r}, event {seqs[at]}: the row cannot be read: {problem}")

    raw_ids = {}
    for trace_id in dict.fromkeys(trace_ids):
        if not _TRACE_ID.fullmatch(trace_id):
            raise unreadable(trace_ids.index(trace_id), "its trace id is not 32 lower-case hex digits")
        raw_ids[trace_id] = bytes.fromhex(trace_id)
    events = map(Event, map(raw_ids.__getitem__, trace_ids), *own)
    rows = list(map(StoredEvent, events, started, seqs, user_ids, sessions, repeat(None), repeat(())))
    for at in compress(count(), signatures):
        rows[at].signed = RunSignature(firsts[at], key_ids[at], bool(recovered[at]), signatures[at])
    for at in compress(count(), found):
        try:
            rows[at].findings = _findings(found[at])
        except (ValueError, msgspec.DecodeError) as error:
            raise unreadable(at, error) from None
    return rows
