"""The driver that needs no servers: the spool is the transport, and the log is sequenced in place."""

import time
from collections.abc import Callable, Sequence

from execproof.schemas.entries import Entry
from execproof.schemas.findings import Rejection, Violation
from execproof.schemas.keys import Keyring
from execproof.schemas.settings import Settings
from execproof.sinks.store import Store
from execproof.spool.reader import SpoolReader
from execproof.streams.log import Sequencer
from execproof.streams.pipeline import Pipeline


class EmbeddedDriver:
    """Valid for one turn at the store: another process may do its work in between."""

    def __init__(self, settings: Settings, store: Store, on_critical: Callable[[], None]) -> None:
        self._settings = settings
        self._store = store
        self._on_critical = on_critical
        self._reader = SpoolReader(settings.home / "spool", Keyring(settings.home).writer_key())
        self._sequencer: Sequencer | None = None
        self.pipeline = Pipeline(settings, store, self)
        self.pipeline.resume()

    def catch_up(self, progress: Callable[[int], None] | None = None) -> None:
        """Store all that the spool holds. `progress` gets the bytes of each batch."""
        for batch in self._reader.batches(wait=60):
            self.pipeline.process([*batch.runs, *batch.damage])
            batch.done()
            if progress:
                progress(batch.size)

    def finish_log(self) -> None:
        """Sign the checkpoint that a killed process owed."""
        latest = self._store.latest_checkpoint()
        if self._store.log_size() > (latest.size if latest else 0):
            self.entries([])

    def entries(self, entries: Sequence[Entry]) -> None:
        sequencer = self._sequencer or Sequencer(self._settings, self._store, self._on_critical)
        self._sequencer = None  # until it has succeeded
        now = time.time_ns() // 1000
        records = [(offset, now, entry) for offset, entry in enumerate(entries, sequencer.next_offset)]
        sequencer.append(records)
        self._sequencer = sequencer

    def violations(self, violations: Sequence[Violation]) -> None:
        """Subscribers read the store. This file's time tells them when that is worth a turn."""
        (self._settings.home / "violations.changed").touch(0o600)

    def rejections(self, rejections: Sequence[Rejection]) -> None:
        """The store has them, and there is no topic."""
