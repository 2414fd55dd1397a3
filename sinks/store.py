"""Typed reads and writes of the store's tables."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain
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

_EVENT = (
    "started", "trace_id", "seq", "writer", "position", "time", "kind", "agent", "tool", "verdict", "flags",
    "salt", "detail", "content", "previous", "commitment", "user_id", "session",
    "run_first", "key_id", "recovered", "signature", "findings",
)  # fmt: skip
_TRACE = ("trace_id", "started", "agent", "user_id", "session", "events", "partition")
_LOG = ("idx", "topic_offset", "logged", "statement", "key_id", "signature", "nodes")
_UNSIGNED = RunSignature(0, "", False, b"")
_findings = msgspec.json.Decoder(tuple[Finding, ...]).decode


def _selection(columns: Iterable[str]) -> str:
    times = ("started", "time", "logged")
    return ", ".join(f"toUnixTimestamp64Micro({name})" if name in times else name for name in columns)


def _fields(items: Iterable[msgspec.Struct]) -> Iterator[Any]:
    """The fields of structs in order, with times as microseconds."""
    for item in items:
        for name, value in msgspec.structs.asdict(item).items():
            yield to_micros(value) if name == "time" and not isinstance(value, int) else value


def in_pages(ids: Collection[str]) -> Iterator[list[str]]:
    listed = list(ids)
    return (listed[at : at + IDS_A_QUERY] for at in range(0, len(listed), IDS_A_QUERY))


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
        sql = f"SELECT {_selection(columns)} FROM {table} FINAL WHERE {where} ORDER BY {order}"
        return self.select(sql + (f" LIMIT {limit:d}" if limit else ""), **parameters)

    def add_events(self, rows: Iterable[StoredEvent]) -> None:
        self.insert("event_rows", _EVENT, chain.from_iterable(map(_event_values, rows)))

    def events(self, where: str, limit: int | None = None, **parameters: Any) -> list[StoredEvent]:
        """In the table's order, `(started, trace_id, seq)`, so each trace's events are together."""
        rows = self._rows("event_rows", _EVENT, where, "started, trace_id, seq", limit, parameters)
        return list(map(_stored_event, rows))

    def events_of(self, traces: Sequence[TraceSummary]) -> Iterator[StoredEvent]:
        by_id = {trace.trace_id: trace.started for trace in traces}
        for ids in in_pages(by_id):
            yield from self.events(
                "started IN (SELECT fromUnixTimestamp64Micro(arrayJoin({starts:Array(Int64)}), 'UTC'))"
                " AND trace_id IN {ids:Array(String)}",
                starts=[by_id[trace_id] for trace_id in ids],
                ids=ids,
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


def _stored_event(row: Sequence[Any]) -> StoredEvent:
    try:
        event = Event(bytes.fromhex(row[1]), *row[3:16])
        findings = _findings(row[22]) if row[22] else ()
        if len(event.trace_id) != 16 or event.trace_id.hex() != row[1]:
            raise ValueError("its trace id is not 32 lower-case hex digits")
    except (ValueError, msgspec.DecodeError) as error:
        raise EvidenceError(f"trace {row[1]!r}, event {row[2]}: the row cannot be read: {error}") from None
    signed = RunSignature(row[18], row[19], bool(row[20]), row[21]) if row[21] else None
    return StoredEvent(event, row[0], row[2], row[16], row[17], signed, findings)
