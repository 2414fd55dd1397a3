"""Writing to Kafka. Every method returns only once the in-sync replicas have all that it was given.

After `Unavailable`, a prefix of each partition's records may have arrived: send them all again.

A value too large for one record is cut into records of the chunks topic. Its own topic then gets a
record with no value, whose header says where the chunks lie. So a reader keeps no state between records,
and a writer that dies half way leaves nothing that anyone waits for.
"""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from hashlib import sha256
from typing import Annotated, Any, NamedTuple

import msgspec
from confluent_kafka import KafkaError, Message, Producer

from execproof.schemas import registry, wire
from execproof.schemas.connection import PATIENCE_SECONDS, Connection
from execproof.schemas.entries import Entry
from execproof.schemas.errors import InputError
from execproof.schemas.events import MAX_CONTENT_BYTES, POLICY, Run, to_json
from execproof.schemas.findings import Rejection, Violation
from execproof.schemas.kafka import Cluster
from execproof.schemas.settings import Settings
from execproof.schemas.topics import ensure_topics

CHUNKS_HEADER = "execproof.chunks.v1"
CHUNKS_WAIT_SECONDS = 5400  # for the record that lists them; more than the slowest send that succeeds
DAMAGED_KEY = "damaged:"
FILLER_KEY = "execproof.filler.v1"
MAX_RECORD_BYTES = 1_000_000
MAX_VALUE_BYTES = 2 * MAX_CONTENT_BYTES
_ANY_PARTITION = -1

Offset = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]


class Manifest(msgspec.Struct, forbid_unknown_fields=True):
    """Where a large value lies in partition 0 of the chunks topic."""

    offsets: Annotated[
        list[Offset], msgspec.Meta(min_length=1, max_length=MAX_VALUE_BYTES // MAX_RECORD_BYTES + 1)
    ]
    sha256: str


class Outgoing(NamedTuple):
    key: str | None
    value: bytes | None
    partition: int = _ANY_PARTITION


class Publisher:
    """Connects on first use. For one thread at a time."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._connection = Connection(Cluster.of(settings))
        self._producer: Producer | None = None
        self._schema_id = cache(partial(registry.schema_id, settings))
        self._known_topics: set[str] = set()
        self._failure: KafkaError | None = None
        self.answered = False  # since the last failure

    def connect(self, name: str) -> None:
        """Find out whether Kafka answers, before the work of preparing records for it."""
        with self._closing_on_failure():
            self._ready(name)

    def damage(self, damaged: Iterable[Rejection]) -> None:
        """Bytes from a damaged spool go to the workers, which keep them as rejections."""
        self.send("events", (Outgoing(DAMAGED_KEY + each.origin, each.record) for each in damaged))

    def fillers(self, name: str, partitions: Iterable[int]) -> None:
        """Records that mean nothing."""
        self.send(name, (Outgoing(FILLER_KEY, None, partition) for partition in partitions))

    def runs(self, runs: Iterable[Run]) -> None:
        """A policy's text goes to every partition, so that it is ahead of each event decided under it."""
        self.send("events", (record for run in runs for record in self._records_of(run)))

    def entries(self, entries: Sequence[Entry]) -> None:
        values = [wire.encode_entry(entry, self._schema_id("seals")) for entry in entries]
        if any(len(value) > MAX_RECORD_BYTES for value in values):  # chunks expire, and the log must not
            raise InputError(f"an entry of the log is limited to {MAX_RECORD_BYTES} bytes; split it")
        self.send("seals", (Outgoing(None, value, 0) for value in values))

    def violations(self, violations: Sequence[Violation]) -> None:
        encode, name = wire.encode_violation, "violations"
        self.send(name, (Outgoing(each.id, encode(each, self._schema_id(name))) for each in violations))

    def rejections(self, rejections: Sequence[Rejection]) -> None:
        encode, name = wire.encode_rejection, "rejected"
        self.send(name, (Outgoing(each.id, encode(each, self._schema_id(name))) for each in rejections))

    def send(self, name: str, records: Iterable[Outgoing]) -> None:
        topic = self._settings.topic(name)
        producer = None
        with self._closing_on_failure():
            for key, value, partition in records:
                if producer is None:
                    producer = self._ready(name)
                if value is None or len(value) <= MAX_RECORD_BYTES:
                    self._produce(producer, topic, value, key, partition)
                    continue
                began = time.time()  # unlike the monotonic clock, it runs while the host sleeps
                headers = {CHUNKS_HEADER: to_json(self._send_chunks(value))}
                self._produce(producer, topic, None, key, partition, headers=headers)
                self._drain(producer)
                if time.time() > began + CHUNKS_WAIT_SECONDS:
                    raise self._connection.unavailable(
                        "a large record took so long that its chunks may be gone"
                    )
            if producer is not None:
                self._drain(producer)

    @contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        try:
            with self._connection.translated():
                yield
        except BaseException:
            self.close()  # what is still queued must not overtake the retry
            raise

    def close(self) -> None:
        producer, self._producer = self._producer, None
        self._known_topics.clear()
        self.answered = False
        if producer is not None:
            producer.purge(blocking=False)
            producer.poll(0)
        self._failure = None

    def _records_of(self, run: Run) -> Iterable[Outgoing]:
        first = run.events[0]
        record = Outgoing(first.trace_id.hex(), wire.encode_run(run, self._schema_id("events")))
        if first.kind != POLICY:
            return (record,)
        count = self._connection.partitions(self._ready("events"), self._settings.topic("events"))
        if not count:
            raise self._connection.unavailable("the events topic is not known to every broker yet")
        return [record._replace(partition=partition) for partition in range(count)]

    def _ready(self, name: str) -> Producer:
        if self._producer is None:
            config = self._connection.config(
                enable_idempotence=True,  # implies acks=all, and keeps the order through retries
                message_timeout_ms=0,  # no record may expire while a later one goes through
                message_max_bytes=MAX_RECORD_BYTES + 10_000,
                partitioner="murmur2_random",  # as Java, aiokafka and Faust partition keys
                linger_ms=1000,  # fewer, larger requests; the flush that ends each send cuts it short
                compression_type="lz4",
                queue_buffering_max_kbytes=32 << 10,
            )
            self._producer = Producer(config)
        if self._known_topics:
            self._producer.poll(0)  # an outage between two calls says nothing about now
        self._connection.down = False
        if name not in self._known_topics:
            topic = self._settings.topic(name)
            exists = self._connection.partitions(self._producer, topic)
            self.answered = True
            if not exists:
                ensure_topics(self._settings, (name,))
            # Asking again replaces a cached "unknown topic". It also makes a new producer fetch its id now:
            # the first answer may come over a connection that it drops, and it would then wait half a second.
            self._connection.partitions(self._producer, topic)
            self._known_topics.add(name)
        return self._producer

    def _produce(
        self,
        producer: Producer,
        topic: str,
        value: bytes | None,
        key: str | None,
        partition: int,
        **more: Any,
    ) -> None:
        more.setdefault("on_delivery", self._on_delivery)
        try:
            producer.produce(topic, value, key, partition, **more)
        except BufferError:
            self._drain(producer)
            producer.produce(topic, value, key, partition, **more)

    def _on_delivery(self, error: KafkaError | None, _: Message) -> None:
        if error:
            self._failure = self._failure or error

    def _drain(self, producer: Producer) -> None:
        """Gives up when every broker refuses, or when nothing at all is delivered for a while."""
        waiting, deadline = len(producer), time.monotonic() + PATIENCE_SECONDS
        while left := producer.flush(0.1):
            if left < waiting:
                waiting, deadline = left, time.monotonic() + PATIENCE_SECONDS
            self._connection.check(deadline)
        if self._failure:
            raise self._connection.unavailable(self._failure.str())

    def _send_chunks(self, value: bytes) -> Manifest:
        producer, topic = self._ready("chunks"), self._settings.topic("chunks")
        offsets: list[Any] = []

        def delivered(error: KafkaError | None, chunk: Message) -> None:
            self._on_delivery(error, chunk)
            offsets.append(chunk.offset())

        for start in range(0, len(value), MAX_RECORD_BYTES):
            self._produce(
                producer, topic, value[start : start + MAX_RECORD_BYTES], None, 0, on_delivery=delivered
            )
        self._drain(producer)
        if any(
            offset is None or offset < 0 for offset in offsets
        ):  # a resent batch is acknowledged without one
            raise self._connection.unavailable("the place of a chunk was not reported")
        return Manifest(offsets, sha256(value).hexdigest())
