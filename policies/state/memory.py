"""Scratch state for imports, backtests and policy tests, which must not touch live counters."""

import os
import threading
from collections.abc import Sequence

from execproof.policies.state.base import Change, Reading, State
from execproof.policies.state.series import Series


class MemoryState(State):
    def __init__(self) -> None:
        self._series: dict[str, Series] = {}
        self._approvals: dict[str, tuple[bytes, str]] = {}
        self._lock = threading.Lock()
        self._secret = os.urandom(32)

    def secret(self) -> bytes:
        return self._secret

    def read(self, key: str, action_id: str = "", since: int | None = None) -> Reading:
        with self._lock:
            return (self._series.get(key) or Series()).read(action_id, since)

    def commit(self, changes: Sequence[Change], action_id: str, now: int) -> bool:
        with self._lock:
            if not all((self._series.get(change.key) or Series()).admits(change) for change in changes):
                return False
            for change in changes:
                if change.total:
                    self._series.setdefault(change.key, Series()).apply(change, action_id, now)
            return True

    def approval(self, approval_id: str) -> bytes | None:
        return self._approvals.get(approval_id, (None, ""))[0]

    def approvals(self) -> list[bytes]:
        return [value for value, _ in list(self._approvals.values())]

    def swap_approval(
        self, approval_id: str, old: bytes | None, new: bytes, owner: str, expires: int
    ) -> bool:
        with self._lock:
            if self.approval(approval_id) != old:
                return False
            self._approvals[approval_id] = new, owner
            return True

    def forget(self, user_id: str) -> int:
        owner = self.owner(user_id) or None
        with self._lock:
            before = len(self._series) + len(self._approvals)
            self._series = {key: kept for key, kept in self._series.items() if kept.owner != owner}
            self._approvals = {key: kept for key, kept in self._approvals.items() if kept[1] != owner}
            return before - len(self._series) - len(self._approvals)

    def close(self) -> None:
        """There is nothing to release."""
