"""A temporary file in which a whole-store check joins rows by trace, so that memory stays bounded."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

import msgspec

from execproof.audit.columns import Copies, Summary
from execproof.schemas.entries import Seal

_SUMMARY, _SEAL, _VIOLATION = range(3)
_pack = msgspec.msgpack.Encoder().encode
_summary = msgspec.msgpack.Decoder(Summary).decode
_seal = msgspec.msgpack.Decoder(tuple[int, Seal]).decode
_violation = msgspec.msgpack.Decoder(list[Any]).decode


class Scratch:
    """Add everything, call `index`, then `fetch` and `take` each trace."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("")  # SQLite unlinks the file as soon as it opens it
        self._db.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA cache_size = -32768;"
            "CREATE TABLE items (trace TEXT, kind INTEGER, value BLOB);"
            "CREATE TABLE taken (trace TEXT UNIQUE);"
        )
        self._ready: dict[str, tuple[list[tuple[int, Seal]], Copies]] = {}

    def close(self) -> None:
        self._db.close()

    def _add(self, items: Iterable[tuple[str, int, bytes]]) -> None:
        self._db.executemany("INSERT INTO items VALUES (?, ?, ?)", items)

    def add_summaries(self, summaries: Iterable[Summary]) -> None:
        self._add((summary.trace_id, _SUMMARY, _pack(summary)) for summary in summaries)

    def add_seals(self, seals: Iterable[tuple[int, Seal]]) -> None:
        self._add((pair[1].trace_id, _SEAL, _pack(pair)) for pair in seals)

    def add_violations(self, rows: Iterable[Sequence[Any]]) -> None:
        self._add((row[1], _VIOLATION, _pack(row)) for row in rows)

    def index(self) -> None:
        self._db.execute("CREATE INDEX by_trace ON items (trace)")

    def fetch(self, trace_ids: Iterable[str]) -> None:
        """Get these traces ready for `take`, but for those that were fetched before."""
        (last,) = self._db.execute("SELECT coalesce(max(rowid), 0) FROM taken").fetchone()
        self._db.executemany("INSERT OR IGNORE INTO taken VALUES (?)", zip(trace_ids))
        query = "SELECT trace, kind, value FROM taken LEFT JOIN items USING (trace) WHERE taken.rowid > ?"
        for trace_id, items in groupby(
            self._db.execute(f"{query} ORDER BY taken.rowid", (last,)), itemgetter(0)
        ):
            self._ready[trace_id] = _unpack(items)

    def take(self, trace_id: str) -> tuple[list[tuple[int, Seal]], Copies] | None:
        """None if this trace was taken before."""
        return self._ready.pop(trace_id, None)

    def untaken(self) -> Iterator[tuple[str, list[tuple[int, Seal]]]]:
        """Traces that were never fetched, with their seals."""
        query = "SELECT trace, kind, value FROM items WHERE trace NOT IN taken ORDER BY trace, rowid"
        for trace_id, items in groupby(self._db.execute(query), itemgetter(0)):
            yield trace_id, _unpack(items)[0]


def _unpack(items: Iterable[tuple[str, int | None, bytes]]) -> tuple[list[tuple[int, Seal]], Copies]:
    summary, seals, violations = None, [], []
    for _, kind, value in items:
        if kind == _SUMMARY:
            summary = _summary(value)
        elif kind == _SEAL:
            seals.append(_seal(value))
        elif kind == _VIOLATION:
            violations.append(_violation(value))
    return seals, Copies(summary, violations)
