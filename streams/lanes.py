"""A worker's share of one topic: its records go, in order and with none left out, to the core.

A lane knows which offset comes next in each partition. It drops what is older, and reads for itself
whatever a delivery skips, so nothing depends on how the consumer behaves around a rebalance.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass

from execproof.schemas import wire
from execproof.schemas.admin import Admin
from execproof.schemas.entries import Entry
from execproof.schemas.errors import EvidenceError, InputError, Unavailable
from execproof.schemas.events import Run
from execproof.schemas.findings import Rejection
from execproof.schemas.publisher import Publisher
from execproof.schemas.reader import Reader, Record
from execproof.schemas.settings import Settings
from execproof.sinks.store import Store
from execproof.streams import metrics
from execproof.streams.arrivals import Arrival, Fetched, feed, read_runs
from execproof.streams.log import Sequencer
from execproof.streams.pipeline import Pipeline
from execproof.streams.progress import Progress

TRANSIENT = (Unavailable, OSError)

# Runs what one worker of the group should run, and yields what to call after a critical checkpoint.
Duties = Callable[[], AbstractContextManager[Callable[[], None]]]


@dataclass
class Clients:
    settings: Settings
    store: Store
    reader: Reader
    publisher: Publisher


class Lane(ABC):
    """After a failure, any method may be called again."""

    name: str
    pause: float  # the least time between two batches, since ClickHouse prefers few and large inserts

    def __init__(self, clients: Clients, partitions: Collection[int]) -> None:
        self.clients, self.partitions = clients, partitions
        self.topic = clients.settings.topic(self.name)
        self.offsets: dict[int, int] = {}  # all before them is stored and published; empty until opened

    @abstractmethod
    def _find_offsets(self) -> dict[int, int]: ...

    @abstractmethod
    def _process(self, fetched: Fetched) -> None: ...

    @abstractmethod
    def _expired(self, partition: int, offsets: range) -> None: ...

    @abstractmethod
    def tick(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    def open(self) -> dict[int, int]:
        self.offsets = self.offsets or self._find_offsets()
        return self.offsets

    def take(self, fetches: Iterable[tuple[int, Sequence[Record]]]) -> None:
        """Process `(partition, consecutive records)` pairs, as one batch if none skips anything."""
        batch: dict[int, list[Record]] = {}
        for partition, records in fetches:
            expected = batch[partition][-1].offset + 1 if partition in batch else self.open()[partition]
            if records[0].offset > expected:
                self._advance(batch)
                batch = {}
                self.catch_up(partition, records[0].offset)
            if new := [record for record in records if record.offset >= expected]:
                batch.setdefault(partition, []).extend(new)
        self._advance(batch)

    def catch_up(self, partition: int, end: int | None = None) -> None:
        """Read and process all that comes before `end`, by default all there is."""
        start, held = self.open()[partition], self._held()[partition]
        if start < held.start:
            self._expired(partition, range(start, held.start))
        stop = held.stop if end is None else end
        for records in self.clients.reader.read(self.name, partition, range(max(start, held.start), stop)):
            self._advance({partition: records})
        self.offsets[partition] = max(start, stop)  # transaction markers take offsets too

    def _held(self) -> list[range]:
        extents = self.clients.reader.extents(self.name)
        if len(extents) <= max(self.partitions):
            raise Unavailable(f"Kafka has no partition {max(self.partitions)} of {self.topic}")
        return extents

    def _advance(self, fetched: Fetched) -> None:
        if fetched:
            began = time.monotonic()
            self._process(fetched)
            self.offsets = self.offsets | {number: each[-1].offset + 1 for number, each in fetched.items()}
            metrics.RECORDS.labels(self.name).inc(sum(map(len, fetched.values())))
            metrics.BATCH_SECONDS.labels(self.name).observe(time.monotonic() - began)


class EventsLane(Lane):
    name, pause = "events", 0.05

    def __init__(self, clients: Clients, partitions: Collection[int]) -> None:
        super().__init__(clients, partitions)
        self._pipeline = Pipeline(clients.settings, clients.store, clients.publisher, partitions)

    def tick(self) -> None:
        self._pipeline.tick()

    def close(self) -> None:
        """Open traces are left to the partitions' next owners."""

    def _find_offsets(self) -> dict[int, int]:
        held = self._held()
        committed = self.clients.reader.committed(self.name, len(held))
        self._pipeline.resume()
        # An offset past the end belongs to an earlier topic of this name.
        return {n: committed[n] if committed[n] <= held[n].stop else held[n].start for n in self.partitions}

    def _expired(self, partition: int, offsets: range) -> None:
        # Kafka forgets the offsets of a group that stays away, so the store may know better.
        first = max(
            offsets.start, Progress(self.clients.store, Admin(self.clients.settings)).stored(partition)
        )
        if first in offsets:
            origin = f"{self.topic}/{partition}"
            reason = f"offsets {first} to {offsets[-1]} left Kafka before the workers had committed them"
            self._pipeline.process([Rejection.of(reason, origin, f"{origin}: {reason}".encode())])

    def _process(self, fetched: Fetched) -> None:
        for batch in read_runs(self.clients.reader, self.topic, fetched):
            self._isolating(batch)
            metrics.EVENTS.inc(sum(len(each.item.events) for each in batch if isinstance(each.item, Run)))

    def _isolating(self, batch: list[Arrival]) -> None:
        """A record that breaks the pipeline is found by halving, and rejected, so that it blocks nothing."""
        try:
            feed(self._pipeline, batch)
        except (*TRANSIENT, MemoryError):
            raise
        except Exception as error:
            self._pipeline.process([])  # raises as well if no record is at fault
            partition, record, item = batch[0]
            if len(batch) > 1:
                self._isolating(batch[: len(batch) // 2])
                self._isolating(batch[len(batch) // 2 :])
            elif isinstance(item, Run) and item.events:
                cause = str(error) if isinstance(error, EvidenceError) else type(error).__name__
                reason = f"the worker could not process the run: {cause}"
                origin, trace_id = f"{self.topic}/{partition}@{record.offset}", item.events[0].trace_id.hex()
                self._pipeline.process([Rejection.of(reason, origin, wire.encode_run(item), trace_id)])
            else:
                raise


class SealsLane(Lane):
    """It resumes from the store, not from the group's offset, so a restored store gets its log back."""

    name, pause = "seals", 0.5

    def __init__(self, clients: Clients, duties: Duties) -> None:
        super().__init__(clients, [0])
        self._duties = ExitStack()
        self._on_critical = self._duties.enter_context(duties())

    def tick(self) -> None:
        """The log has nothing to do between records."""

    def close(self) -> None:
        self._duties.close()

    def _find_offsets(self) -> dict[int, int]:
        self._sequencer = Sequencer(self.clients.settings, self.clients.store, self._on_critical)
        reached = self._sequencer.next_offset
        if reached > self._held()[0].stop or self._last_entry_differs():
            raise EvidenceError(
                f"the store's log has come to offset {reached} of {self.topic}, which is shorter or holds"
                " other entries; restore the topic, or start a new log under another topic prefix"
                " and database"
            )
        return {0: reached}

    def _last_entry_differs(self) -> bool:
        """Whether the topic has another entry where the store's log ends, as when it was made again."""
        store, reader = self.clients.store, self.clients.reader
        return any(
            _entry(record).digest() != row.entry.digest()
            for row in store.log_rows("idx = {last:Int64}", last=store.log_size() - 1)
            for (record,) in list(reader.read(self.name, 0, range(row.offset, row.offset + 1)))
        )

    def _expired(self, partition: int, offsets: range) -> None:
        raise EvidenceError(
            f"offsets {offsets.start} to {offsets[-1]} of {self.topic}/{partition} are in neither Kafka nor"
            " the store, so the log cannot be continued; restore the store from a backup"
        )

    def _process(self, fetched: Fetched) -> None:
        self.offsets = {}  # after a failure, a new sequencer finds out how far this one came
        self._sequencer.append([(each.offset, each.timestamp * 1000, _entry(each)) for each in fetched[0]])


def _entry(record: Record) -> Entry:
    """Every record gets a leaf. One that cannot be read becomes an entry that no key has signed."""
    try:
        return wire.decode_entry(record.value or b"")
    except InputError:
        return Entry(b"", "", b"")
