"""One assigned partition: its records go, in order and with none left out, to a pipeline or the sequencer.

A lane knows which offset comes next. It drops what is older, and reads for itself whatever a delivery
skips, so nothing depends on how the consumer behaves around a rebalance.
"""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass

from execproof.schemas import wire
from execproof.schemas.entries import Entry
from execproof.schemas.errors import EvidenceError, InputError, Unavailable
from execproof.schemas.events import Run
from execproof.schemas.findings import Rejection, Violation
from execproof.schemas.publisher import DAMAGED_KEY, Publisher
from execproof.schemas.reader import Reader, Record
from execproof.schemas.settings import Settings
from execproof.sinks.store import Store
from execproof.streams import metrics
from execproof.streams.log import Sequencer
from execproof.streams.pipeline import CACHED_EVENTS, Pipeline

BATCH_BYTES = 4 << 20
TRANSIENT = (Unavailable, OSError)

# Runs what one worker of the group should run, and yields what to call after a critical checkpoint.
Duties = Callable[[], AbstractContextManager[Callable[[], None]]]

log = logging.getLogger("execproof")


class CountingPublisher(Publisher):
    def violations(self, violations: Sequence[Violation]) -> None:
        super().violations(violations)
        for violation in violations:
            metrics.VIOLATIONS.labels(violation.effect).inc()

    def entries(self, entries: Sequence[Entry]) -> None:
        super().entries(entries)
        metrics.ENTRIES.inc(len(entries))

    def rejections(self, rejections: Sequence[Rejection]) -> None:
        super().rejections(rejections)
        metrics.REJECTIONS.inc(len(rejections))
        log.warning("rejected %d records; the first: %s", len(rejections), rejections[0].reason)


@dataclass
class Clients:
    settings: Settings
    store: Store
    reader: Reader
    publisher: Publisher


def read_runs(
    reader: Reader, records: Sequence[Record], origin: str
) -> Iterator[list[tuple[Record, Run | Rejection]]]:
    """Records of the events topic with what they hold, in batches that fit in memory."""
    batch: list[tuple[Record, Run | Rejection]] = []
    size = 0
    for record in records:
        value, place = b"", f"{origin}@{record.offset}"
        try:
            value = reader.whole_value(record.value, record.headers)
            batch.append((record, _read_run(record.key or b"", value, place)))
        except InputError as error:
            batch.append((record, Rejection.of(str(error), place, value or place.encode())))
        size += len(value)
        if size >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _read_run(key: bytes, value: bytes, place: str) -> Run | Rejection:
    label = key[:200].decode(errors="replace")
    if label.startswith(DAMAGED_KEY):
        return Rejection.of(f"an agent's spool is damaged at {label.removeprefix(DAMAGED_KEY)}", place, value)
    run = wire.decode_run(value)
    if run.events and label != (trace_id := run.events[0].trace_id.hex()):
        # Under another key a trace would reach a second worker, and both would number its events.
        return Rejection.of("the record's key is not its trace id", place, value, trace_id[:32])
    return run


def read_entries(records: Sequence[Record]) -> list[tuple[int, int, Entry]]:
    """Every record gets a leaf. One that cannot be read becomes an entry that no key has signed."""
    entries = []
    for record in records:
        try:
            entry = wire.decode_entry(record.value or b"")
        except InputError:
            entry = Entry(b"", "", b"")
        entries.append((record.offset, record.timestamp * 1000, entry))
    return entries


class Lane(ABC):
    """After a failure, any method may be called again."""

    name: str
    pause: float  # the least time between two batches, since ClickHouse prefers few and large inserts

    def __init__(self, clients: Clients, partition: int) -> None:
        self.clients, self.partition = clients, partition
        self.origin = f"{clients.settings.topic(self.name)}/{partition}"
        self.next_offset: int | None = None  # until opened

    @abstractmethod
    def open(self) -> int:
        """Find `next_offset`."""

    @abstractmethod
    def _process(self, records: Sequence[Record]) -> None: ...

    @abstractmethod
    def _expired(self, offsets: range) -> None: ...

    @abstractmethod
    def tick(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    def take(self, records: Sequence[Record]) -> None:
        """Process consecutive records, as fetched."""
        if records[0].offset > self.open():
            self.catch_up(records[0].offset)
        start = self.open()
        self._advance([record for record in records if record.offset >= start])

    def catch_up(self, end: int | None = None) -> None:
        """Read and process all that comes before `end`, by default all there is."""
        start, held = self.open(), self._held()
        if start < held.start:
            self._expired(range(start, held.start))
        stop = held.stop if end is None else end
        for records in self.clients.reader.read(
            self.name, self.partition, range(max(start, held.start), stop)
        ):
            self._advance(records)
        self.next_offset = max(self.open(), stop)  # transaction markers take offsets too

    def _held(self) -> range:
        extents = self.clients.reader.extents(self.name)
        if self.partition >= len(extents):
            raise Unavailable(f"Kafka has no partition {self.origin}")
        return extents[self.partition]

    def _advance(self, records: Sequence[Record]) -> None:
        if records:
            began = time.monotonic()
            self._process(records)
            self.next_offset = records[-1].offset + 1
            metrics.RECORDS.labels(self.name).inc(len(records))
            metrics.BATCH_SECONDS.labels(self.name).observe(time.monotonic() - began)


class EventsLane(Lane):
    name, pause = "events", 0.05

    def __init__(self, clients: Clients, partition: int, lanes: int) -> None:
        super().__init__(clients, partition)
        self._pipeline = Pipeline(clients.settings, clients.store, clients.publisher, partition)
        self._pipeline.capacity = CACHED_EVENTS // lanes

    def open(self) -> int:
        if self.next_offset is None:
            committed = self.clients.reader.committed(self.name, self.partition + 1)[self.partition]
            held = self._held()
            self.next_offset = committed if committed <= held.stop else held.start  # the topic was replaced
            self._pipeline.resume()
        return self.next_offset

    def tick(self) -> None:
        self._pipeline.tick()

    def close(self) -> None:
        """Open traces are left to the partition's next owner."""

    def _expired(self, offsets: range) -> None:
        reason = f"offsets {offsets.start} to {offsets[-1]} left Kafka before the workers had committed them"
        self._pipeline.process([Rejection.of(reason, self.origin, f"{self.origin}: {reason}".encode())])

    def _process(self, records: Sequence[Record]) -> None:
        for batch in read_runs(self.clients.reader, records, self.origin):
            self._isolating(batch)
            metrics.EVENTS.inc(sum(len(item.events) for _, item in batch if isinstance(item, Run)))

    def _isolating(self, batch: list[tuple[Record, Run | Rejection]]) -> None:
        """A record that breaks the pipeline is found by halving, and rejected, so that it blocks nothing."""
        try:
            self._pipeline.process([item for _, item in batch])
        except (*TRANSIENT, MemoryError):
            raise
        except Exception as error:
            self._pipeline.process([])  # raises as well if no record is at fault
            record, item = batch[0]
            if len(batch) > 1:
                self._isolating(batch[: len(batch) // 2])
                self._isolating(batch[len(batch) // 2 :])
            elif isinstance(item, Run) and item.events:
                cause = str(error) if isinstance(error, EvidenceError) else type(error).__name__
                origin, trace_id = f"{self.origin}@{record.offset}", item.events[0].trace_id.hex()
                reason = f"the worker could not process the run: {cause}"
                self._pipeline.process([Rejection.of(reason, origin, wire.encode_run(item), trace_id)])
            else:
                raise


class SealsLane(Lane):
    """It resumes from the store, not from the group's offset, so a restored store gets its log back."""

    name, pause = "seals", 0.25

    def __init__(self, clients: Clients, duties: Duties) -> None:
        super().__init__(clients, 0)
        self._duties = ExitStack()
        self._on_critical = self._duties.enter_context(duties())

    def open(self) -> int:
        if self.next_offset is None:
            self._sequencer = Sequencer(self.clients.settings, self.clients.store, self._on_critical)
            if (reached := self._sequencer.next_offset) > self._held().stop:
                raise EvidenceError(
                    f"the store's log has come to offset {reached} of {self.origin}, which is shorter;"
                    " restore the topic, or start a new log under another topic prefix and database"
                )
            self.next_offset = reached
        return self.next_offset

    def tick(self) -> None:
        """The log has nothing to do between records."""

    def close(self) -> None:
        self._duties.close()

    def _expired(self, offsets: range) -> None:
        raise EvidenceError(
            f"offsets {offsets.start} to {offsets[-1]} of {self.origin} are in neither Kafka nor the store,"
            " so the log cannot be continued; restore the store from a backup"
        )

    def _process(self, records: Sequence[Record]) -> None:
        self.next_offset = None  # after a failure, a new sequencer finds out how far this one came
        self._sequencer.append(read_entries(records))
