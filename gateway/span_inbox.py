"""Spans between their acknowledgement and their place in the evidence (format version 1).

They wait on disk, because a trace arrives in pieces. They are encrypted, because policies must still see
the real values and so nothing is masked yet.
"""

import os
import sqlite3
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from typing import Final, NamedTuple

import msgspec
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from execproof.gateway.desk import Client
from execproof.gateway.limits import MIB, Refusal
from execproof.producers.importers.spans import Span
from execproof.schemas.errors import InputError, Unavailable
from execproof.schemas.events import Event, to_json
from execproof.schemas.files import write_whole

VERSION: Final = 1
ROOTED_SECONDS: Final = 2  # of quiet before a trace is recorded, once its root span is here
ROOTLESS_SECONDS: Final = 30
KEEP_SECONDS: Final = 3600  # spans stay after a trace's last, to make sense of late ones
REMEMBER_SECONDS: Final = 86_400  # their ids stay, to know a retry
OUTBOX_SECONDS: Final = 120  # by then the system has put the spool on the disk
MAX_TRACE_BYTES: Final = 128 * MIB
MAX_AGENT_BYTES: Final = 4096 * MIB

_SCHEMA: Final = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS traces (
    id TEXT PRIMARY KEY, agent TEXT NOT NULL, trusted INTEGER NOT NULL, touched REAL NOT NULL, due REAL,
    rooted INTEGER NOT NULL, bytes INTEGER NOT NULL, marks BLOB);
CREATE INDEX IF NOT EXISTS traces_due ON traces (due) WHERE due IS NOT NULL;
CREATE TABLE IF NOT EXISTS spans (trace TEXT, id TEXT, sealed BLOB, PRIMARY KEY (trace, id));
CREATE TABLE IF NOT EXISTS outbox (written REAL NOT NULL, sealed BLOB NOT NULL);
PRAGMA user_version = {VERSION};
COMMIT;
"""
_TOUCH: Final = f"""
INSERT INTO traces VALUES (:id, :agent, :trusted, :now,
    :now + iif(:rooted, {ROOTED_SECONDS}, {ROOTLESS_SECONDS}), :rooted, :bytes, NULL)
ON CONFLICT DO UPDATE SET touched = :now, rooted = rooted OR :rooted, bytes = bytes + :bytes,
    due = :now + iif(rooted OR :rooted, {ROOTED_SECONDS}, {ROOTLESS_SECONDS})
"""


class Waiting(NamedTuple):
    id: str  # of the trace for this agent alone
    client: Client
    touched: float
    spans: list[Span]
    marks: Counter[str]  # of the steps that are already recorded


class Recorded(NamedTuple):
    events: list[Event]
    marks: Counter[str]
    due: float | None  # when to look again, though no span arrives


class SpanInbox:
    """Threads and processes may share one."""

    def __init__(self, folder: Path) -> None:
        self._path, key = folder / "spans.db", folder / "spans.key"
        write_whole(key, AESGCM.generate_key(256), replace=False)
        self._cipher = AESGCM(key.read_bytes())
        self._path.touch(0o600)
        self._lock = threading.Lock()
        self._held: Counter[str] = Counter()
        self._db = sqlite3.connect(self._path, 30, isolation_level=None, check_same_thread=False)
        try:
            (version,) = self._db.execute("PRAGMA user_version").fetchone()
            if version not in (0, VERSION):
                raise InputError(f"{self._path} has version {version}, which this release cannot read")
            self._db.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON;" + _SCHEMA
            )
        except sqlite3.Error as error:
            raise Unavailable(f"{self._path} cannot be used: {error}") from None

    def add(self, client: Client, traces: dict[str, list[Span]], now: float) -> int:
        """On return the spans are on the disk, but for the number returned, whose traces are full."""
        refused = 0
        with self._transaction() as db:
            if self._held[client.agent] > MAX_AGENT_BYTES:
                raise Refusal(
                    429, f"this agent has sent {MAX_AGENT_BYTES // MIB} MiB of spans within an hour"
                )
            for trace_id, spans in traces.items():
                key = sha256(to_json(["execproof/otlp/v1", client.agent, trace_id])).hexdigest()[:32]
                (held,) = db.execute("SELECT total(bytes) FROM traces WHERE id = ?", (key,)).fetchone()
                added = 0
                for span in spans:
                    if db.execute(
                        "SELECT 1 FROM spans WHERE trace = ? AND id = ?", (key, span.id)
                    ).fetchone():
                        continue
                    sealed = self._seal(to_json(span))
                    if held + added + len(sealed) > MAX_TRACE_BYTES:
                        refused += 1
                    else:
                        db.execute("INSERT INTO spans VALUES (?, ?, ?)", (key, span.id, sealed))
                        added += len(sealed)
                if added:
                    rooted = any(not span.parent for span in spans)
                    row = {"id": key, "now": now, "rooted": rooted, "bytes": added}
                    db.execute(_TOUCH, row | client._asdict())
                    self._held[client.agent] += added
        return refused

    def record_next(self, now: float, record: Callable[[Waiting], Recorded]) -> Recorded | None:
        """Pass on one trace that is due. Its events enter the outbox in the act that marks them recorded."""
        with self._transaction() as db:
            query = (
                "SELECT id, agent, trusted, touched, marks FROM traces WHERE due <= ? ORDER BY due LIMIT 1"
            )
            if not (row := db.execute(query, (now,)).fetchone()):
                return None
            key, agent, trusted, touched, marks = row
            stored = db.execute("SELECT sealed FROM spans WHERE trace = ? AND sealed NOT NULL", (key,))
            spans = [msgspec.json.decode(self._open(sealed), type=Span) for (sealed,) in stored]
            known = Counter[str](msgspec.json.decode(self._open(marks)) if marks else {})
            done = record(Waiting(key, Client(agent, bool(trusted)), touched, spans, known))
            marks = self._seal(to_json(dict(done.marks)))
            db.execute("UPDATE traces SET due = ?, marks = ? WHERE id = ?", (done.due, marks, key))
            if done.events:
                sealed = self._seal(msgspec.msgpack.encode(done.events))
                db.execute("INSERT INTO outbox VALUES (?, ?)", (now, sealed))
        return done

    def outbox(self) -> list[list[Event]]:
        """Events that may not have reached the spool. Workers know a second copy by its hash."""
        with self._transaction() as db:
            rows = db.execute("SELECT sealed FROM outbox ORDER BY rowid").fetchall()
        return [msgspec.msgpack.decode(self._open(sealed), type=list[Event]) for (sealed,) in rows]

    def tidy(self, now: float) -> None:
        """Call it only once the outbox has been written to the spool."""
        done = "SELECT id FROM traces WHERE due IS NULL AND touched < ?"
        with self._transaction() as db:
            db.execute("DELETE FROM outbox WHERE written < ?", (now - OUTBOX_SECONDS,))
            stale = db.execute(f"{done} AND bytes", (now - KEEP_SECONDS,)).fetchall()
            db.executemany("UPDATE spans SET sealed = NULL WHERE trace = ?", stale)
            db.executemany("UPDATE traces SET bytes = 0, marks = NULL WHERE id = ?", stale)
            old = db.execute(done, (now - REMEMBER_SECONDS,)).fetchall()
            db.executemany("DELETE FROM spans WHERE trace = ?", old)
            db.executemany("DELETE FROM traces WHERE id = ?", old)
            self._held = Counter(dict(db.execute("SELECT agent, sum(bytes) FROM traces GROUP BY agent")))

    def close(self) -> None:
        with self._lock:
            self._db.close()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock:
            try:
                with self._db:
                    self._db.execute("BEGIN IMMEDIATE")
                    yield self._db
            except sqlite3.Error as error:
                raise Unavailable(f"{self._path} cannot be used: {error}") from None

    def _seal(self, data: bytes) -> bytes:
        nonce = os.urandom(12)
        return nonce + self._cipher.encrypt(nonce, data, None)

    def _open(self, sealed: bytes) -> bytes:
        return self._cipher.decrypt(sealed[:12], sealed[12:], None)
