"""Spans between their acknowledgement and their place in the evidence (format version 3).

They wait on disk, because a trace arrives in pieces. Credentials and card numbers are masked first; their
real values, which policies judge, stay in memory. The rest is encrypted, since a policy may yet ask for
personal data in it to be masked. Once one has, the trace's spans stay only in memory.
"""

import os
import sqlite3
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from hashlib import sha256
from pathlib import Path
from typing import Final, Literal, NamedTuple

import msgspec
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from execproof.producers.importers.span_masking import MaskedSpan
from execproof.producers.importers.spans import Span
from execproof.schemas.entries import Tombstones
from execproof.schemas.errors import InputError, Unavailable
from execproof.schemas.events import Event, to_json
from execproof.schemas.files import private_folder, write_whole
from execproof.schemas.keys import Keyring

VERSION: Final = 3  # 2 had no span that is only in memory
ROOTED_SECONDS: Final = 2  # of quiet before a trace is recorded, once its root span is here
ROOTLESS_SECONDS: Final = 30
KEEP_SECONDS: Final = 3600  # spans stay after a trace's last, to make sense of late ones
REMEMBER_SECONDS: Final = 86_400  # their ids stay, to know a retry
OUTBOX_SECONDS: Final = 120  # by then the system has put the spool on the disk
MAX_TRACE_BYTES: Final = 128 << 20
MAX_AGENT_BYTES: Final = 4096 << 20
MAX_MEMORY_BYTES: Final = 256 << 20  # past it, the oldest are judged as after a restart

WITHHELD: Final = "withheld"  # among a trace's marks, once the evidence has masked personal data in it

_IN_MEMORY: Final = b""  # in place of a sealed span
_SCHEMA: Final = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS traces (
    id TEXT PRIMARY KEY, agent TEXT NOT NULL, trusted INTEGER NOT NULL, touched REAL NOT NULL, due REAL,
    rooted INTEGER NOT NULL, bytes INTEGER NOT NULL, marks BLOB,
    evidence_id TEXT NOT NULL, subject TEXT NOT NULL);
CREATE INDEX IF NOT EXISTS traces_due ON traces (due) WHERE due IS NOT NULL;
CREATE TABLE IF NOT EXISTS spans (trace TEXT, id TEXT, sealed BLOB, PRIMARY KEY (trace, id));
CREATE TABLE IF NOT EXISTS outbox (trace TEXT NOT NULL, written REAL NOT NULL, sealed BLOB NOT NULL);
PRAGMA user_version = {VERSION};
COMMIT;
"""
_TOUCH: Final = f"""
INSERT INTO traces VALUES (:id, :agent, :trusted, :now,
    :now + iif(:rooted, {ROOTED_SECONDS}, {ROOTLESS_SECONDS}), :rooted, :bytes, NULL, :evidence_id, :subject)
ON CONFLICT DO UPDATE SET touched = :now, rooted = rooted OR :rooted, bytes = bytes + :bytes,
    subject = iif(subject = '', :subject, subject),
    due = :now + iif(rooted OR :rooted, {ROOTED_SECONDS}, {ROOTLESS_SECONDS})
"""
_KNOWN: Final = "SELECT 1 FROM spans WHERE trace = ? AND id = ?"
_DUE: Final = """
SELECT id, evidence_id, agent, trusted, touched, marks FROM traces WHERE due <= ? ORDER BY due LIMIT 1
"""
_HELD: Final = "SELECT id, evidence_id, subject, touched FROM traces"


_Place = tuple[str, str, Literal["real", "sealed"]]  # a trace, a span, and which form of it


class InboxFull(Exception):
    """The agent holds its share of the inbox."""


class Waiting(NamedTuple):
    trace_id: str  # in the evidence
    agent: str
    trusted: bool
    touched: float
    spans: list[Span]
    marks: Counter[str]  # of the steps that are already recorded


class Recorded(NamedTuple):
    events: list[Event]
    marks: Counter[str]
    due: float | None  # when to look again, though no span arrives


class SpanInbox:
    """Threads and processes may share one."""

    def __init__(self, home: Path) -> None:
        folder, self._keyring = private_folder(home / "gateway"), Keyring(home)
        self._path, key = folder / "spans.db", folder / "spans.key"
        write_whole(key, AESGCM.generate_key(256), replace=False)
        self._cipher = AESGCM(key.read_bytes())
        self._path.touch(0o600)
        self._lock = threading.Lock()
        self._held: Counter[str] = Counter()
        self._memory: OrderedDict[_Place, bytes] = OrderedDict()  # what must not be on the disk
        self._memory_bytes = 0
        self._db = sqlite3.connect(self._path, timeout=30, isolation_level=None, check_same_thread=False)
        try:
            (version,) = self._db.execute("PRAGMA user_version").fetchone()
            if version not in (0, 2, VERSION):
                raise InputError(f"{self._path} has version {version}, which this release cannot read")
            self._db.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON;" + _SCHEMA
            )
        except sqlite3.Error as error:
            raise Unavailable(f"{self._path} cannot be used: {error}") from None

    def add(self, agent: str, trusted: bool, traces: dict[str, list[Span]], now: float) -> int:
        """On return the spans are on the disk, but for the number returned, whose traces are full."""
        refused = 0
        masked = {span: MaskedSpan.of(span) for spans in traces.values() for span in spans}
        with self._transaction() as db:
            if self._held[agent] > MAX_AGENT_BYTES:
                raise InboxFull(f"this agent has sent {MAX_AGENT_BYTES >> 20} MiB of spans within an hour")
            for trace_id, spans in traces.items():
                key = sha256(to_json(["execproof/otlp/v1", agent, trace_id])).hexdigest()[:32]
                (held,) = db.execute("SELECT total(bytes) FROM traces WHERE id = ?", (key,)).fetchone()
                added = 0
                for span in spans:
                    if db.execute(_KNOWN, (key, span.id)).fetchone():
                        continue
                    sealed = self._seal(to_json(masked[span]))
                    if held + added + len(sealed) > MAX_TRACE_BYTES:
                        refused += 1
                        continue
                    db.execute("INSERT INTO spans VALUES (?, ?, ?)", (key, span.id, sealed))
                    added += len(sealed)
                    if masked[span].hidden:
                        self._remember((key, span.id, "real"), to_json(span))
                if added:
                    user = _user_in(spans)
                    row = {
                        "id": key,
                        "agent": agent,
                        "trusted": trusted,
                        "now": now,
                        "rooted": any(not span.parent for span in spans),
                        "bytes": added,
                        # Under the id that it chose, an agent could add to the trace of another.
                        "evidence_id": trace_id if trusted else key,
                        "subject": user and self._keyring.pseudonym(user),
                    }
                    db.execute(_TOUCH, row)
                    self._held[agent] += added
        return refused

    def record_next(self, now: float, record: Callable[[Waiting], Recorded]) -> Recorded | None:
        """Pass on one trace that is due. Its events enter the outbox in the act that marks them recorded."""
        with self._transaction() as db:
            if not (row := db.execute(_DUE, (now,)).fetchone()):
                return None
            key, trace_id, agent, trusted, touched, marks = row
            known = Counter[str](msgspec.json.decode(self._open(marks)) if marks else {})
            if self._has_forgotten(key):  # as after an hour: the marks would take a new step for an old one
                db.execute("UPDATE spans SET sealed = NULL WHERE trace = ? AND sealed = ?", (key, _IN_MEMORY))
                known.clear()
            done = record(Waiting(trace_id, agent, bool(trusted), touched, self._spans(key), known))
            marks = self._seal(to_json(dict(done.marks)))
            db.execute("UPDATE traces SET due = ?, marks = ? WHERE id = ?", (done.due, marks, key))
            if done.events:
                sealed = self._seal(msgspec.msgpack.encode(done.events))
                db.execute("INSERT INTO outbox VALUES (?, ?, ?)", (key, now, sealed))
            if leaves_disk := done.marks[WITHHELD] and done.due is None:
                for span_id, sealed in self._sealed(key).items():
                    self._remember((key, span_id, "sealed"), sealed)
                db.execute(
                    "UPDATE spans SET sealed = ? WHERE trace = ? AND sealed NOT NULL", (_IN_MEMORY, key)
                )
        if leaves_disk:
            self._empty_journal()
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
            self._blank(stale)
            kept = {key for (key,) in db.execute("SELECT id FROM traces WHERE bytes")}
            for place in [place for place in self._memory if place[0] not in kept]:
                self._memory_bytes -= len(self._memory.pop(place))
            old = db.execute(done, (now - REMEMBER_SECONDS,)).fetchall()
            db.executemany("DELETE FROM spans WHERE trace = ?", old)
            db.executemany("DELETE FROM traces WHERE id = ?", old)
            self._held = Counter(dict(db.execute("SELECT agent, sum(bytes) FROM traces GROUP BY agent")))

    def erase(self, tombstones: Tombstones) -> None:
        """On return no file of the inbox holds what they cover."""
        with self._transaction() as db:
            covered = [
                (key,)
                for key, trace_id, subject, touched in db.execute(_HELD)
                if bytes.fromhex(trace_id) in tombstones.trace_ids
                or touched * 1e6 < max(tombstones.before, tombstones.subjects.get(subject, 0))
            ]
            self._blank(covered)
            db.executemany("DELETE FROM outbox WHERE trace = ?", covered)
        if not self._empty_journal():
            raise Unavailable(f"another process holds {self._path}; run: execproof erase --resume")

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def _empty_journal(self) -> bool:
        """Whether that worked. Until then it holds earlier versions of the rows."""
        with self._lock:
            return not self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]

    def _remember(self, place: _Place, data: bytes) -> None:
        self._memory_bytes += len(data) - len(self._memory.get(place, b""))
        self._memory[place] = data
        while self._memory_bytes > MAX_MEMORY_BYTES:
            self._memory_bytes -= len(self._memory.popitem(last=False)[1])

    def _has_forgotten(self, key: str) -> bool:
        rows = self._db.execute("SELECT id FROM spans WHERE trace = ? AND sealed = ?", (key, _IN_MEMORY))
        return any((key, span_id, "sealed") not in self._memory for (span_id,) in rows.fetchall())

    def _sealed(self, key: str) -> dict[str, bytes]:
        rows = self._db.execute("SELECT id, sealed FROM spans WHERE trace = ? AND sealed NOT NULL", (key,))
        return {span_id: sealed or self._memory[key, span_id, "sealed"] for span_id, sealed in rows}

    def _spans(self, key: str) -> list[Span]:
        """All real or all with stand-ins, so that a turn that two spans repeat is the same in both."""
        stored = [
            msgspec.json.decode(self._open(each), type=MaskedSpan) for each in self._sealed(key).values()
        ]
        real = {each.span.id: self._memory.get((key, each.span.id, "real")) for each in stored if each.hidden}
        if None in real.values():
            return [each.with_stand_ins() for each in stored]
        return [
            msgspec.json.decode(data, type=Span) if (data := real.get(each.span.id)) else each.span
            for each in stored
        ]

    def _blank(self, keys: list[tuple[str]]) -> None:
        """The spans' ids stay, so that a retry does not bring them back."""
        self._db.executemany("UPDATE spans SET sealed = NULL WHERE trace = ?", keys)
        self._db.executemany(
            "UPDATE traces SET bytes = 0, marks = NULL, due = NULL, subject = '' WHERE id = ?", keys
        )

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


def erase_spans(home: Path, tombstones: Tombstones) -> None:
    """Whether or not a gateway is running in that home."""
    if (home / "gateway" / "spans.db").exists():
        with closing(SpanInbox(home)) as inbox:
            inbox.erase(tombstones)


def _user_in(spans: list[Span]) -> str:
    found = (span.attributes.get(name) for name in ("user.id", "enduser.id") for span in spans)
    return str(next(filter(None, found), ""))
