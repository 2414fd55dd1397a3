"""Violations read from the embedded store, in the order in which they were stored."""

import time
from contextlib import ExitStack
from typing import Any

import msgspec

from execproof.schemas.findings import Violation, to_datetime
from execproof.schemas.keys import Keyring
from execproof.schemas.settings import Settings
from execproof.spool.reader import SpoolReader
from execproof.streams.access import POLL_SECONDS, StoreAccess
from execproof.streams.bookmarks import Bookmark

BATCH = 2000
GRACE_SECONDS = 0.25  # for a worker to store the spool, which saves taking the store from it
RECHECK_SECONDS = 60  # in case a writer died between storing violations and signalling them
_CLOCK_MARGIN = 60_000_000

_COLUMNS = ", ".join(Violation.__struct_fields__).replace("time", "toUnixTimestamp64Micro(time)")
_NEXT = f"""
    SELECT {_COLUMNS}, toUnixTimestamp64Micro(stored) FROM violation_rows FINAL
    WHERE stored BETWEEN fromUnixTimestamp64Micro({{stored:Int64}}) AND now64(6)
      AND (toUnixTimestamp64Micro(stored), toUnixTimestamp64Micro(time), seq, id)
        > ({{stored:Int64}}, {{time:Int64}}, {{seq:UInt64}}, {{id:String}})
    ORDER BY stored, time, seq, id LIMIT {BATCH}"""


class Place(msgspec.Struct, frozen=True):
    stored: int
    time: int = -1
    seq: int = 0
    id: str = ""


class StoreFeed:
    """Takes a turn at the store only when there is news. One member of a group reads at a time."""

    def __init__(self, settings: Settings, group: str | None, since: int) -> None:
        self.caught_up = False
        self._spool = SpoolReader(settings.home / "spool", Keyring(settings.home).writer_key())
        self._signal = settings.home / "violations.changed"
        self._bookmark = Bookmark(settings.home, group, Place) if group else None
        self._place = Place(since)
        self._marked: Place | None = None
        self._signal_seen: int | None = None
        self._next_check = 0.0
        self._backlog, self._stalled_since = 0, 0.0
        self._held = ExitStack()
        self._access = self._held.enter_context(StoreAccess.shared(settings))

    def read(self, seconds: float) -> list[tuple[Violation, Any]]:
        self._save()
        deadline = time.monotonic() + seconds
        while True:
            if self._has_turn() and (batch := self._look()):
                return batch
            if time.monotonic() >= deadline:
                return []
            time.sleep(POLL_SECONDS)

    def mark(self, place: Place) -> None:
        self._marked = place

    def close(self) -> None:
        with self._held:
            self._save()

    def _has_turn(self) -> bool:
        if self._bookmark and not self._bookmark.held:
            if not self._bookmark.take():
                self.caught_up = True  # what is left is the other member's
                return False
            self._held.callback(self._bookmark.release)
            self._place = self._marked = self._bookmark.load() or self._place
        return True

    def _save(self) -> None:
        if self._bookmark and self._marked:
            self._bookmark.save(self._marked)
            self._marked = None

    def _look(self) -> list[tuple[Violation, Any]]:
        if self._spool_is_stalled() or (self._signal_seen is None and self._backlog):
            self._access.catch_up(seal=False)
            self._backlog = 0
        signal = self._signal.stat().st_mtime_ns if self._signal.exists() else 0
        if signal == self._signal_seen and time.monotonic() < self._next_check:
            return []
        now = time.time_ns() // 1000
        if self._place.stored > now:  # the clock was set back, so new rows would sort before old ones
            self._place = Place(now - _CLOCK_MARGIN)
        with self._access.use() as store:
            rows = store.select(_NEXT, **msgspec.structs.asdict(self._place))
        batch = [_violation(row) for row in rows]
        self.caught_up = len(batch) < BATCH
        self._signal_seen = signal
        self._next_check = time.monotonic() + (RECHECK_SECONDS if self.caught_up else 0)
        if batch:
            self._place = batch[-1][1]
        return batch

    def _spool_is_stalled(self) -> bool:
        before, self._backlog, now = self._backlog, self._spool.backlog(), time.monotonic()
        if not before or self._backlog < before:
            self._stalled_since = now
        return bool(self._backlog) and now - self._stalled_since >= GRACE_SECONDS


def _violation(row: Any) -> tuple[Violation, Place]:
    fields = dict(zip(Violation.__struct_fields__, row, strict=False))
    place = Place(row[-1], fields["time"], fields["seq"], fields["id"])
    fields.update(time=to_datetime(place.time), notify=tuple(fields["notify"]))
    return Violation(**fields), place
