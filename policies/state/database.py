"""The SQLite file: its format, and every statement that is run on it."""

import sqlite3
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from execproof.policies.state.base import Reading
from execproof.policies.state.journal import BUSY_SECONDS
from execproof.policies.state.series import NEVER, Series

_READ_AHEAD = 200  # additions that have yet to lapse
_SWEEP_KEYS = 1000  # in each fold, and two more for each key that it writes

# The script at each place makes the next version from that one.
_MIGRATIONS = [
    """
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
    """,
    # A running process of version 1 knows no journal. With its table gone it fails, and so denies.
    """
    ALTER TABLE totals RENAME TO series;
    CREATE TABLE folds AS SELECT random() & 0xffffffff AS generation, '' AS swept_to;
    """,
]
VERSION = len(_MIGRATIONS)

_LOAD = """SELECT ordinal, total, (SELECT min(time) FROM additions WHERE key = ?1 AND time IS NOT NULL)
FROM series WHERE key = ?1"""
_STORE = """INSERT INTO series VALUES (?, ?, ?, ?, ?) ON CONFLICT (key)
DO UPDATE SET ordinal = excluded.ordinal, total = excluded.total, expires = max(expires, excluded.expires)"""
_IN_WINDOW = "FROM additions INDEXED BY rolling WHERE key = ? AND time > ?"


class Database(sqlite3.Connection):
    """Openers must take turns: SQLite does not wait for a lock while it changes the journal mode."""

    def __init__(self, path: Path) -> None:
        if not path.exists():
            path.touch(0o600)
        super().__init__(path, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False)

    def version(self) -> int:
        found: int = self.execute("PRAGMA user_version").fetchone()[0]
        if not 0 <= found <= VERSION:
            raise sqlite3.DatabaseError(f"it has format version {found}; this release reads {VERSION}")
        return found

    def is_open_elsewhere(self) -> bool:
        """Only a lone connection can leave WAL mode. Call before `prepare`, which returns to it."""
        try:
            self.execute("PRAGMA journal_mode = DELETE")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                raise
            return True
        return False

    def prepare(self, version: int) -> None:
        self.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON;"
        )
        if steps := "".join(_MIGRATIONS[version:]):
            self.executescript(f"BEGIN IMMEDIATE; {steps} PRAGMA user_version = {VERSION}; COMMIT;")

    @contextmanager
    def synced(self, wanted: bool = True) -> Iterator[None]:
        """What is committed inside survives a power cut. After an error, close the connection."""
        self.execute(f"PRAGMA synchronous = {'FULL' if wanted else 'NORMAL'}")
        yield
        self.execute("PRAGMA synchronous = NORMAL")

    def secret(self) -> bytes:
        return bytes(self.execute("SELECT value FROM secret").fetchone()[0])

    def generation(self) -> int:
        """Names the journal whose changes come after those in here."""
        return int(self.execute("SELECT generation FROM folds").fetchone()[0])

    def load(self, key: str) -> Series:
        for ordinal, total, oldest in self.execute(_LOAD, (key,)).fetchall():
            return Series(
                Reading(ordinal, total, "", True), loaded_to=NEVER if oldest is None else oldest - 1
            )
        return Series(loaded_to=NEVER)

    def load_window(self, key: str, series: Series, since: int) -> None:
        """Bring in the additions that have lapsed at `since`, and the next few."""
        query = f"SELECT time {_IN_WINDOW} ORDER BY time LIMIT 1 OFFSET {_READ_AHEAD}"
        (until,) = self.execute(query, (key, since)).fetchone() or (NEVER,)
        after = max(series.loaded_to, series.lapsed_to)
        rows = self.execute(f"SELECT time, action, entry {_IN_WINDOW} AND time <= ?", (key, after, until))
        loaded = [row for row in rows if row[1] not in series.returned]
        series.window, series.loaded_to = deque(sorted([*loaded, *(series.window or ())])), until

    def entry(self, key: str, series: Series, action_id: str) -> str:
        """The action's addition, if it is in here and still stands."""
        query = "SELECT entry FROM additions WHERE key = ? AND action = ? AND ifnull(time > ?, 1)"
        rows = self.execute(query, (key, action_id, series.lapsed_to)).fetchall()
        return rows[0][0] if rows and action_id not in series.returned else ""

    def fold(self, changed: Mapping[str, Series], now: int) -> list[str]:
        """Take the journal's changes in and begin a new generation. Returns the keys that expired."""
        ordered = sorted(changed.items())
        self.execute("BEGIN IMMEDIATE")
        self.executemany(
            _STORE, [(key, one.head.ordinal, one.head.total, one.owner, one.expires) for key, one in ordered]
        )
        self.executemany(
            "DELETE FROM additions INDEXED BY rolling WHERE key = ? AND time <= ?",
            [(key, one.lapsed_to) for key, one in ordered if one.lapsed_to > -NEVER],
        )
        self.executemany(
            "DELETE FROM additions WHERE key = ? AND action = ?",
            [(key, action) for key, one in ordered for action in one.returned],
        )
        self.executemany(
            "INSERT OR REPLACE INTO additions VALUES (?, ?, ?, ?)",
            [(key, action, *added) for key, one in ordered for action, added in one.additions.items()],
        )
        expired = self._sweep(_SWEEP_KEYS + 2 * len(changed), now)
        self.execute("UPDATE folds SET generation = (generation + 1 + (random() & 0x7fffffff)) & 0xffffffff")
        self.execute("COMMIT")
        return expired

    def _sweep(self, count: int, now: int) -> list[str]:
        """Drop the expired among the next keys, so that no call pays for a scan of them all."""
        (after,) = self.execute("SELECT swept_to FROM folds").fetchone()
        query = "SELECT key FROM series WHERE key > ? ORDER BY key LIMIT 1 OFFSET ?"
        (last,) = self.execute(query, (after, count)).fetchone() or ("",)
        query = "SELECT key FROM series WHERE key > ? AND key <= ? AND expires < ?"
        expired = self.execute(query, (after, last or "~", now)).fetchall()
        self.executemany("DELETE FROM series WHERE key = ?", expired)
        self.execute("UPDATE folds SET swept_to = ?", (last,))
        return [key for (key,) in expired]

    def approval(self, approval_id: str) -> bytes | None:
        rows = self.execute("SELECT value FROM approvals WHERE id = ?", (approval_id,)).fetchall()
        return rows[0][0] if rows else None

    def approvals(self) -> list[bytes]:
        rows = self.execute("SELECT value FROM approvals WHERE expires >= ?", (time.time_ns() // 1000,))
        return [value for (value,) in rows]

    def swap_approval(
        self, approval_id: str, old: bytes | None, new: bytes, owner: str, expires: int
    ) -> bool:
        with self.synced():  # a used approval stays used
            if old is not None:
                update = "UPDATE approvals SET value = ?, expires = ? WHERE id = ? AND value = ?"
                return self.execute(update, (new, expires, approval_id, old)).rowcount == 1
            self.execute("DELETE FROM approvals WHERE expires < ?", (time.time_ns() // 1000,))
            insert = "INSERT OR IGNORE INTO approvals VALUES (?, ?, ?, ?)"
            return self.execute(insert, (approval_id, new, owner, expires)).rowcount == 1

    def remove(self, owner: str) -> int:
        return sum(
            self.execute(f"DELETE FROM {table} WHERE owner = ?", (owner,)).rowcount
            for table in ("series", "approvals")
        )

    def empty_log(self) -> None:
        """secure_delete zeroes what is removed, but older copies of its pages are in the write-ahead log."""
        if self.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
            raise sqlite3.OperationalError("another process is holding its log; erase again")
