"""Deleting from Kafka the events and chunks that the store has held for `retention_days`.

Kafka's own retention goes by a record's age, whether or not a worker has stored it, so these two topics
have one of 3,000 years. Days count from storing: after an outage, a backup still has all of them to catch up.
"""

import logging
import time
from collections.abc import Callable
from contextlib import closing

from execproof.schemas.admin import Admin
from execproof.schemas.errors import Unavailable
from execproof.schemas.kafka import Cluster
from execproof.schemas.publisher import CHUNKS_WAIT_SECONDS, Publisher
from execproof.schemas.reader import Reader
from execproof.schemas.settings import Settings
from execproof.schemas.topics import KEPT, PRUNED, expiring_config, how_to_set
from execproof.sinks.store import Store
from execproof.streams.access import StoreAccess
from execproof.streams.background import Deliveries
from execproof.streams.progress import Note, Progress

LOOK_SECONDS = 3600
RETRY_SECONDS = 300
PATIENCE_SECONDS = 10
_CHUNKS_LEAD = (CHUNKS_WAIT_SECONDS + 600) * 1_000_000  # with a margin for the workers' clocks

log = logging.getLogger("execproof")


class Pruner(Deliveries):
    """Does nothing without Kafka."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        super().__init__({"Kafka's retention": self._serve} if settings.kafka else {})

    def _serve(self) -> None:
        pause = min(max(Cluster.of(self._settings).retention_ms / 100_000, 1), LOOK_SECONDS)
        with StoreAccess.shared(self._settings) as access, access.use() as store:
            trouble = prune(store, time.time_ns() // 1000)
        if trouble:
            log.warning("%s", trouble)
        self.stopping.wait(min(pause, RETRY_SECONDS) if trouble else pause)


def prune(store: Store, now: int) -> str:
    """Note how far the workers are, and delete what is due. Returns what an operator should put right."""
    admin = Admin(store.settings, PATIENCE_SECONDS)
    if admin.is_mock:
        return ""
    with Reader(store.settings, PATIENCE_SECONDS) as reader:
        return _Look(store, admin, reader, now).take()


class _Look:
    def __init__(self, store: Store, admin: Admin, reader: Reader, now: int) -> None:
        self._settings, self._cluster = store.settings, Cluster.of(store.settings)
        self._admin, self._reader, self._progress = admin, reader, Progress(store, admin)
        self._cutoff = now - self._cluster.retention_ms * 1000
        ends = [held.stop for held in reader.extents("events")]
        committed = zip(reader.committed("events", len(ends)), ends, strict=True)
        stored = [offset if offset <= end else 0 for offset, end in committed]  # as a lane takes them
        self._note = Note(now, stored, ends, reader.extents("chunks")[0].stop)

    def take(self) -> str:
        troubles = [self._prune("events", self._due_events), self._prune("chunks", self._due_chunks)]
        trouble = "; ".join(filter(None, troubles))
        self._progress.add(self._note._replace(trouble=trouble))
        return trouble

    def _due_events(self) -> list[int]:
        """A group that was set back keeps what it has yet to read again."""
        then = self._progress.as_of(self._cutoff)
        return list(map(min, then.stored, self._note.stored)) if then else [0]

    def _due_chunks(self) -> list[int]:
        """Chunks precede the record that lists them, so they go after every record that could."""
        gone = self._progress.latest_within([held.start for held in self._reader.extents("events")])
        then = gone and self._progress.as_of(min(gone.time - _CHUNKS_LEAD, self._cutoff))
        return [min(then.chunks_end, self._note.chunks_end) if then else 0]

    def _prune(self, name: str, due: Callable[[], list[int]]) -> str:
        topic = self._settings.topic(name)
        try:
            unmet = self._admin.unmet(name, PRUNED)
            if unmet and not self._admin.unmet(name, KEPT):
                return ""  # its operator keeps it for ever
            if unmet and not self._take_over(name):
                return (
                    f"topic {topic} can lose records that no worker has stored; give the workers Delete"
                    f" on it, then {how_to_set(topic, unmet)}"
                )
            self._admin.delete_before(name, due())  # with nothing due, it still shows a missing right
            self._close_files(name)
        except Unavailable as error:
            return f"the workers cannot delete old records of {topic}: {error}"
        return ""

    def _take_over(self, name: str) -> bool:
        """Only a topic that execproof itself set to expire after these same days, and only if allowed."""
        if self._admin.unmet(name, expiring_config(self._cluster)):
            return False
        try:
            self._admin.delete_before(name, [0])
            self._admin.alter(name, PRUNED)
        except Unavailable:
            return False
        log.info("topic %s now keeps its records until the workers delete them", self._settings.topic(name))
        return True

    def _close_files(self, name: str) -> None:
        """A broker keeps a partition's last file, deleted records and all, until a write starts the next."""
        emptied = [number for number, held in enumerate(self._reader.extents(name)) if held.stop and not held]
        with closing(Publisher(self._settings)) as publisher:
            publisher.fillers(name, emptied)
