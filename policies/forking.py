"""Keeps a fork from happening while another thread is inside our code.

That thread may hold a lock of CEL, RE2 or a half-imported module, which nobody would release in the
child. So each thread holds its own `unforked.lock` while it works, and a fork first takes them all.
"""

import logging  # noqa: F401 - its fork hook takes a lock, and hooks run in reverse, so it must register first
import os
import threading
import weakref
from typing import Any

WAIT_SECONDS = 15  # for each thread; longer than a state store may take

_joining = threading.RLock()
_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_taken: list[list[Any]] = []


class _Unforked(threading.local):
    def __init__(self) -> None:
        self.lock = threading.RLock()
        with _joining:
            _locks.add(self.lock)


unforked = _Unforked()


def pause_threads() -> None:
    _joining.acquire()
    _taken.append([lock for lock in list(_locks) if lock.acquire(timeout=WAIT_SECONDS)])


def resume_threads() -> None:
    for lock in _taken.pop():
        lock.release()
    _joining.release()


os.register_at_fork(before=pause_threads, after_in_parent=resume_threads, after_in_child=resume_threads)
