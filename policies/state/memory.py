"""Scratch state for imports, backtests and policy tests, which must not touch live counters."""

import os
import threading
from bisect import insort
from collections import deque
from collections.abc import Sequence

from execproof.policies.state.base import Change, Reading, State


class _Series:
    def __init__(self, owner: str) -> None:
        self.owner, self.ordinal, self.total = owner, 0, "0"
        self.entries: dict[str, str] = {}
        self.times: deque[tuple[int, str]] = deque()  # of a rolling window's additions, oldest first

    def lapsed(self, since: int | None) -> list[str]:
        found = []
        for time, action_id in self.times:
            if since is None or time > since:
                break
            found.append(action_id)
        return found


class MemoryState(State):
    def __init__(self) -> None:
        self._series: dict[str, _Series] = {}
        self._approvals: dict[str, tuple[bytes, str]] = {}
        self._lock = threading.Lock()
        self._secret = os.urandom(32)

    def secret(self) -> bytes:
        return self._secret

    def read(self, key: str, action_id: str = "", since: int | None = None) -> Reading:
        with self._lock:
            series = self._series.get(key)
            if series is None:
                return Reading()
            lapsed = [series.entries[name] for name in series.lapsed(since)]
            return Reading.parse(series.ordinal, series.total, series.entries.get(action_id), lapsed)

    def commit(self, changes: Sequence[Change], action_id: str, now: int) -> bool:
        with self._lock:
            for change in changes:
                stored = self._series.get(change.key)
                if (stored.ordinal if stored else 0) != change.read.ordinal:
                    return False
            for change in changes:
                if change.amount is not None:
                    self._apply(change, action_id, now)
            return True

    def _apply(self, change: Change, action_id: str, now: int) -> None:
        series = self._series.get(change.key) or self._series.setdefault(change.key, _Series(change.owner))
        series.ordinal, series.total = series.ordinal + 1, change.total()
        for _ in series.lapsed(change.since):
            del series.entries[series.times.popleft()[1]]
        if entry := change.entry():
            series.entries[action_id] = entry
            if change.since is not None:
                insort(series.times, (now, action_id))
        else:
            del series.entries[action_id]
            series.times = deque(item for item in series.times if item[1] != action_id)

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
