"""A temporary file in which a whole-store check joins rows by trace, so that memory stays bounded."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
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
    """Add everything, call `index`, then `take` each trace."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("")  # SQLite unlinks the file as soon as it opens it
        self._db.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA cache_size = -32768;"
            "CREATE TABLE items (trace TEXT, kind INTEGER, value BLOB);"
            "CREATE TABLE taken (trace TEXT PRIMARY KEY) WITHOUT ROWID;"
        )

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

    def take(self, trace_id: str) -> tuple[list[tuple[int, Seal]], Copies] | None:
        """None if this trace was taken before."""
        if not self._db.execute("INSERT OR IGNORE INTO taken VALUES (?)", (trace_id,)).rowcount:
            return None
        return self.read(trace_id)

    def read(self, trace_id: str) -> tuple[list[tuple[int, Seal]], Copies]:
        summary, seals, violations = None, [], []
        for kind, value in self._db.execute("SELECT kind, value FROM items WHERE trace = ?", (trace_id,)):
            if kind == _SUMMARY:
                summary = _summary(value)
            elif kind == _SEAL:
                seals.append(_seal(value))
            else:
                violations.append(_violation(value))
        return seals, Copies(summary, violations)

    def untaken(self) -> Iterator[str]:
        query = "SELECT DISTINCT trace FROM items WHERE trace NOT IN (SELECT trace FROM taken)"
        return (row[0] for row in self._db.execute(query))
