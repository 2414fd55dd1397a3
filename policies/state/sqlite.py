"""State in one SQLite file, shared by the threads and processes of one host."""

import fcntl
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from execproof.policies.forking import pause_threads, resume_threads
from execproof.policies.state.base import VERSION, Change, Reading, State
from execproof.policies.values import EXACT
from execproof.schemas.errors import Unavailable
from execproof.schemas.files import private_folder

BUSY_SECONDS = 10
_SWEEP_EVERY = 500  # commits
_SWEEP_KEYS = 1000
_REMEMBERED_KEYS = 10_000

_SCHEMA = f"""
BEGIN;
CREATE TABLE secret (value BLOB NOT NULL);
CREATE TABLE totals (
    key TEXT PRIMARY KEY, ordinal INTEGER NOT NULL, total TEXT NOT NULL, owner TEXT NOT NULL,
    expires INTEGER NOT NULL) WITHOUT ROWID;
CREATE TABLE additions (
    key TEXT, action TEXT, entry TEXT NOT NULL, time INTEGER, PRIMARY KEY (key, action)) WITHOUT ROWID;
CREATE INDEX rolling ON additions (key, time) WHERE time IS NOT NULL;
CREATE TABLE approvals (
    id TEXT PRIMARY KEY, value BLOB NOT NULL, owner TEXT NOT NULL, expires INTEGER NOT NULL);
CREATE TRIGGER dropped AFTER DELETE ON totals BEGIN DELETE FROM additions WHERE key = old.key; END;
INSERT INTO secret VALUES (randomblob(32));
PRAGMA user_version = {VERSION};
COMMIT;
"""
_READ = """SELECT ordinal, total, (SELECT entry FROM additions WHERE key = ?1 AND action = ?2), {}
FROM totals WHERE key = ?1"""
_READ_FIXED = _READ.format("NULL")
_READ_ROLLING = _READ.format(
    "(SELECT group_concat(entry) FROM additions INDEXED BY rolling WHERE key = ?1 AND time <= ?3)"
)
# The total is compared too, since a key that was erased and used again repeats its ordinals.
_UPDATE = """UPDATE totals SET ordinal = ordinal + 1, total = ?, expires = max(expires, ?)
WHERE key = ? AND ordinal = ? AND total = ifnull(?, total)"""

Result = TypeVar("Result")


class SqliteState(State):
    def __init__(self, path: Path) -> None:
        self.path = path
        self._connection: sqlite3.Connection | None = None
        self._secret = b""
        self._busy = False
        self._commits = 0
        self._written: dict[str, Reading | None] = {}  # by key; None once another process has written it
        self._swept = os.urandom(16).hex()  # the key after which the next sweep starts
        with _lock:
            _open_states.add(self)

    def _use(self, work: Callable[..., Result], *arguments: Any) -> Result:
        with _lock:
            if self._busy:  # a signal handler or finalizer would end the transaction that it interrupted
                raise Unavailable("this thread is already using the state store")
            try:
                self._busy = True
                connection = self._connection or self._connect()
                try:
                    return work(connection, *arguments)
                finally:
                    if connection.in_transaction:
                        connection.rollback()
            except (sqlite3.Error, OSError) as error:
                self.close()
                raise Unavailable(f"the state store {self.path} cannot be used: {error}") from None
            finally:
                self._busy = False

    def _connect(self) -> sqlite3.Connection:
        # SQLite does not wait for a lock while it changes the journal mode, so openers take turns.
        turn = os.open(private_folder(self.path.parent) / f"{self.path.name}.lock", os.O_CREAT, 0o600)
        try:
            fcntl.flock(turn, fcntl.LOCK_EX)
            if not self.path.exists():
                self.path.touch(0o600)
            connection = self._connection = sqlite3.connect(
                self.path, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False
            )
            (version,) = connection.execute("PRAGMA user_version").fetchone()
            if version not in (0, VERSION):
                raise sqlite3.DatabaseError(f"it has format version {version}; this release reads {VERSION}")
            connection.executescript(
                "PRAGMA page_size = 1024; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
                "PRAGMA secure_delete = ON; PRAGMA wal_autocheckpoint = 4000;" + ("" if version else _SCHEMA)
            )
            (self._secret,) = connection.execute("SELECT value FROM secret").fetchone()
            return connection
        finally:
            os.close(turn)

    def secret(self) -> bytes:
        return self._secret or self._use(lambda _: self._secret)

    def read(self, key: str, action_id: str = "", since: int | None = None) -> Reading:
        if since is None:
            rows = self._use(_select, _READ_FIXED, (key, action_id))
        else:
            rows = self._use(_select, _READ_ROLLING, (key, action_id, since))
        if not rows:
            return Reading()
        ordinal, total, earlier, lapsed = rows[0]
        return Reading.parse(ordinal, total, earlier, lapsed.split(",") if lapsed else ())

    def guess(self, key: str) -> Reading | None:
        return self._written.get(key)

    def commit(self, changes: Sequence[Change], action_id: str, now: int) -> bool:
        return self._use(self._commit, changes, action_id, now)

    def _commit(self, db: sqlite3.Connection, changes: Sequence[Change], action_id: str, now: int) -> bool:
        db.execute("BEGIN IMMEDIATE")
        for change in changes:
            if not self._apply(db, change, action_id, now):
                self._written[change.key] = None
                return False
        if self._commits % _SWEEP_EVERY == 0:
            self._sweep(db, now)
        self._commits += 1
        db.execute("COMMIT")  # unlike commit(), it stays prepared
        return True

    def _apply(self, db: sqlite3.Connection, change: Change, action_id: str, now: int) -> bool:
        key, seen, since = change.key, change.read.ordinal, change.since
        if change.amount is None:
            return _select(db, "SELECT ordinal FROM totals WHERE key = ?", (key,)) == (
                [(seen,)] if seen else []
            )
        total = EXACT.add(change.read.total, change.amount)
        if seen:
            before = str(change.read.total) if since is None else None
            changed = db.execute(_UPDATE, (str(total), change.expires, key, seen, before))
        else:
            row = (key, str(total), change.owner, change.expires)
            changed = db.execute("INSERT OR IGNORE INTO totals VALUES (?, 1, ?, ?, ?)", row)
        if not changed.rowcount:
            return False
        if self._written.get(key, True):
            self._written[key] = Reading(seen + 1, total)
        if since is not None:
            db.execute("DELETE FROM additions INDEXED BY rolling WHERE key = ? AND time <= ?", (key, since))
        if entry := change.entry():
            addition = (key, action_id, entry, None if since is None else now)
            return db.execute("INSERT OR IGNORE INTO additions VALUES (?, ?, ?, ?)", addition).rowcount == 1
        db.execute("DELETE FROM additions WHERE key = ? AND action = ?", (key, action_id))
        return True

    def _sweep(self, db: sqlite3.Connection, now: int) -> None:
        """Drop the expired among the next few keys, so that no call pays for a scan of them all."""
        rows = _select(
            db, "SELECT key, expires FROM totals WHERE key > ? LIMIT ?", (self._swept, _SWEEP_KEYS)
        )
        db.executemany("DELETE FROM totals WHERE key = ?", [(key,) for key, end in rows if end < now])
        if len(self._written) > _REMEMBERED_KEYS:
            self._written.clear()
        self._swept = rows[-1][0] if len(rows) == _SWEEP_KEYS else ""

    def approval(self, approval_id: str) -> bytes | None:
        rows = self._use(_select, "SELECT value FROM approvals WHERE id = ?", (approval_id,))
        return rows[0][0] if rows else None

    def approvals(self) -> list[bytes]:
        query = "SELECT value FROM approvals WHERE expires >= ?"
        return [value for (value,) in self._use(_select, query, (time.time_ns() // 1000,))]

    def swap_approval(
        self, approval_id: str, old: bytes | None, new: bytes, owner: str, expires: int
    ) -> bool:
        def swap(db: sqlite3.Connection) -> bool:
            db.execute("PRAGMA synchronous = FULL")  # a used approval stays used after a power cut
            try:
                if old is not None:
                    update = "UPDATE approvals SET value = ?, expires = ? WHERE id = ? AND value = ?"
                    return db.execute(update, (new, expires, approval_id, old)).rowcount == 1
                db.execute("DELETE FROM approvals WHERE expires < ?", (time.time_ns() // 1000,))
                insert = "INSERT OR IGNORE INTO approvals VALUES (?, ?, ?, ?)"
                return db.execute(insert, (approval_id, new, owner, expires)).rowcount == 1
            finally:
                db.execute("PRAGMA synchronous = NORMAL")

        return self._use(swap)

    def forget(self, user_id: str) -> int:
        def remove(db: sqlite3.Connection, owner: str) -> int:
            removed = sum(
                db.execute(f"DELETE FROM {table} WHERE owner = ?", (owner,)).rowcount
                for table in ("totals", "approvals")
            )
            # secure_delete has zeroed the pages; their older copies are in the write-ahead log.
            if db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                raise sqlite3.OperationalError("another process is holding its log; erase again")
            return removed

        return self._use(remove, self.owner(user_id)) if user_id and self.path.exists() else 0

    def close(self) -> None:
        with _lock:
            if self._connection is not None:
                self._connection.close()
            self._connection, self._secret = None, b""


def _select(db: sqlite3.Connection, query: str, values: tuple[Any, ...]) -> list[Any]:
    return db.execute(query, values).fetchall()


# A connection must not cross a fork (sqlite.org/howtocorrupt.html, 2.6): the child would believe
# that it holds its parent's file locks. So all are closed first, and reopen when next used.
_lock = threading.RLock()
_open_states: weakref.WeakSet[SqliteState] = weakref.WeakSet()


def _before_fork() -> None:
    pause_threads()  # first, since a thread that is at work may need the lock to finish
    _lock.acquire()
    for state in _open_states:
        state.close()


def _after_fork() -> None:
    _lock.release()
    resume_threads()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
