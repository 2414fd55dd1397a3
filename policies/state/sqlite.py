"""State in a SQLite file, shared by the threads and processes of one host.

A SQLite transaction costs more than a whole guarded call. So a change is appended to a journal, under
that file's lock, and a full journal is folded into the database in one transaction. The state is the
database with the journal's changes on top, and each process follows the journal to keep it in memory.
"""

import os
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from execproof.policies.forking import pause_threads, resume_threads
from execproof.policies.state.base import Change, Reading, State
from execproof.policies.state.journal import Journal, lock_file
from execproof.policies.state.series import NEVER, Series
from execproof.schemas.errors import Unavailable
from execproof.schemas.files import private_folder

if TYPE_CHECKING:
    from execproof.policies.state.database import Database

_REMEMBERED_KEYS = 20_000
_FOLD_KEYS = 500  # each lies on its own page of a large file, and one call waits while they are written
_FOLD_AFTER = 3600 * 1_000_000  # so that expired totals are dropped where calls are few, too
_ON_DISK_AFTER = 5 * 1_000_000  # the system may have written a journal of this age to the disk

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(tuple[list[Change], str, int]).decode

Result = TypeVar("Result")


class SqliteState(State):
    _db: "Database"
    _journal: Journal

    def __init__(self, path: Path) -> None:
        self.path = path
        self._opened = ExitStack()
        self._busy = False
        self._series: dict[str, Series] = {}
        self._changed: dict[str, Series] = {}  # those of them that the journal has changes for
        self._fold_at = NEVER
        with _lock:
            _open_states.add(self)

    def _use(self, work: Callable[..., Result], *arguments: Any) -> Result:
        with _lock:
            if self._busy:  # a signal handler or finalizer would upset the work that it interrupted
                raise Unavailable("this thread is already using the state store")
            try:
                self._busy = True
                if not self._secret:  # it is empty while the files are closed
                    self._open()
                return work(*arguments)
            except BaseException as error:
                self.close()  # which frees every lock, and forgets what may be half done
                import sqlite3

                if isinstance(error, sqlite3.Error | OSError | ValueError):
                    raise Unavailable(f"the state store {self.path} cannot be used: {error}") from None
                raise
            finally:
                self._busy = False

    def _open(self) -> None:
        from execproof.policies.state.database import VERSION, Database  # many agents never need SQLite

        private_folder(self.path.parent)
        path = Path(os.path.realpath(self.path))  # as SQLite does, so that all names lead to one journal
        journal = path.with_name(f"{path.name}-counts")
        turn = os.open(f"{path}.lock", os.O_CREAT, 0o600)
        try:
            lock_file(turn)
            self._db = Database(path)
            self._opened.callback(self._db.close)
            if not (version := self._db.version()):
                journal.unlink(missing_ok=True)  # it may still serve users of a database that was deleted
            elif version == VERSION and not journal.exists() and self._db.is_open_elsewhere():
                # With a second journal, each would allow the whole limit.
                raise OSError(f"{journal.name} was deleted while in use; restart the processes that use it")
            self._journal = Journal(journal, path.stat())
            self._opened.callback(self._journal.close)
            self._db.prepare(version)
            self._secret = self._db.secret()
        finally:
            os.close(turn)

    def secret(self) -> bytes:
        return self._secret or self._use(lambda: self._secret)

    def read(self, key: str, action_id: str = "", since: int | None = None) -> Reading:
        with _lock:
            series = None if action_id or self._busy else self._series.get(key)
            if (
                series is None
                or self._journal.is_behind()
                or (since is not None and since > series.loaded_to)
            ):
                return self._use(self._read, key, action_id, since)
            return series.head if since is None else series.read("", since)

    def _read(self, key: str, action_id: str, since: int | None) -> Reading:
        journal = self._journal
        while True:
            if journal.is_behind() or journal.was_folded():
                journal.lock()
                self._follow()
                journal.unlock()
            series = self._series.get(key) or self._load(key)
            if since is not None and since > series.loaded_to:
                self._db.load_window(key, series, since)
            reading = series.read(action_id, since)
            if action_id and reading.ordinal and not reading.earlier:
                reading = msgspec.structs.replace(reading, earlier=self._db.entry(key, series, action_id))
            if not journal.was_folded():
                return reading

    def _load(self, key: str) -> Series:
        if len(self._series) > _REMEMBERED_KEYS:
            self._series = self._changed.copy()
        series = self._series[key] = self._db.load(key)
        return series

    def _follow(self) -> None:
        """Apply what other processes have appended. It needs the journal's lock."""
        journal = self._journal
        # If what was announced is not there, its writer died or the file was overwritten.
        if journal.was_folded() or not (records := journal.unread()):
            self._series, self._changed, self._fold_at = {}, {}, NEVER
            journal.rewind(self._db.generation())
            records = journal.unread()
        for record in records:
            self._apply(*_decode(record))

    def commit(self, changes: Sequence[Change], action_id: str, now: int) -> bool:
        return self._use(self._commit, changes, action_id, now)

    def _commit(self, changes: Sequence[Change], action_id: str, now: int) -> bool:
        journal = self._journal
        record = _encode((changes, action_id, now))
        journal.lock()
        if journal.is_behind():
            self._follow()
        for change in changes:
            if not (self._series.get(change.key) or self._load(change.key)).admits(change):
                journal.unlock()
                return False
        self._apply(changes, action_id, now)
        if now > self._fold_at or len(self._changed) > _FOLD_KEYS or not journal.append(record):
            self._fold(now)
        journal.unlock()
        return True

    def _apply(self, changes: Sequence[Change], action_id: str, now: int) -> None:
        if not self._changed:
            self._fold_at = now + _FOLD_AFTER
        for change in changes:
            if change.total:
                series = self._series.get(change.key) or self._series.setdefault(change.key, Series())
                self._changed[change.key] = series
                series.apply(change, action_id, now)

    def _fold(self, now: int) -> None:
        self._journal.announce_fold()
        # The cleared journal may reach the disk first, and a power cut must not then take old additions.
        age = now - (self._fold_at - _FOLD_AFTER)
        with self._db.synced(not 0 <= age < _ON_DISK_AFTER):
            expired = self._db.fold(self._changed, now)
        self._journal.clear(self._db.generation())
        for key, series in self._changed.items():  # all but the head is on disk now
            oldest = series.window[0][0] if series.window else NEVER
            self._series[key] = Series(series.head, loaded_to=min(series.loaded_to, oldest - 1))
        for key in expired:
            self._series.pop(key, None)
        self._changed, self._fold_at = {}, NEVER

    def approval(self, approval_id: str) -> bytes | None:
        return self._use(lambda: self._db.approval(approval_id))

    def approvals(self) -> list[bytes]:
        return self._use(lambda: self._db.approvals())

    def swap_approval(
        self, approval_id: str, old: bytes | None, new: bytes, owner: str, expires: int
    ) -> bool:
        return self._use(lambda: self._db.swap_approval(approval_id, old, new, owner, expires))

    def forget(self, user_id: str) -> int:
        return self._use(self._forget, self.owner(user_id)) if user_id and self.path.exists() else 0

    def _forget(self, owner: str) -> int:
        self._journal.lock()
        self._follow()
        self._fold(-NEVER)
        self._series = {}
        removed = self._db.remove(owner)
        self._journal.unlock()
        self._db.empty_log()
        self._journal.sync()
        return removed

    def close(self) -> None:
        with _lock:
            self._secret, self._series = b"", {}
            self._opened.close()


# A connection must not cross a fork (sqlite.org/howtocorrupt.html, 2.6): the child would believe
# that it holds its parent's file locks. It would also share the journal's lock.
# So all are closed first, and reopen when next used.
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
