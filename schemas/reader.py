"""Reading a topic by offset, outside any consumer group."""

import time
from collections.abc import Iterable, Iterator
from hashlib import sha256
from typing import Any, NamedTuple, Self

import msgspec
from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

from execproof.schemas.admin import Admin, next_offsets
from execproof.schemas.connection import PATIENCE_SECONDS, Connection
from execproof.schemas.errors import InputError
from execproof.schemas.kafka import Cluster
from execproof.schemas.publisher import CHUNKS_HEADER, MAX_VALUE_BYTES, Manifest
from execproof.schemas.settings import Settings
from execproof.schemas.topics import worker_group

# What a broker says in the moments after a topic is made, or after a partition has moved.
_NEW_LEADER = (KafkaError.NOT_LEADER_FOR_PARTITION, KafkaError.LEADER_NOT_AVAILABLE)


class Record(NamedTuple):
    """The fields have the names that aiokafka gives them, so its records serve as well."""

    offset: int
    timestamp: int  # milliseconds
    key: bytes | None
    value: bytes | None
    headers: Any


class Reader:
    """Connects on first use, and commits nothing. For one thread, and one `read`, at a time."""

    def __init__(self, settings: Settings, patience: float = PATIENCE_SECONDS) -> None:
        self._settings, self._patience = settings, patience
        self._connection = Connection(Cluster.of(settings))
        self._consumer: Consumer | None = None
        self._chunks: Reader | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for part in (self._consumer, self._chunks):
            if part is not None:
                part.close()
        self._consumer = self._chunks = None

    def _client(self) -> Consumer:
        if self._consumer is None:
            config = self._connection.config(
                group_id=worker_group(self._settings),  # only to read its offsets; it is never joined
                enable_auto_commit=False,
                enable_partition_eof=True,
                auto_offset_reset="earliest",
                isolation_level="read_uncommitted",  # as Faust reads, or the two would see different logs
                fetch_wait_max_ms=50,
                fetch_queue_backoff_ms=20,
                queued_max_messages_kbytes=8 << 10,
            )
            self._consumer = Consumer(config)
        else:
            self._consumer.poll(0)  # an outage between two calls says nothing about now
        self._connection.down = False
        return self._consumer

    def extents(self, name: str) -> list[range]:
        """For each partition, the offsets that Kafka still holds. Empty if there is no such topic."""
        topic = self._settings.topic(name)
        with self._connection.translated():
            client = self._client()
            count = self._connection.partitions(client, topic, self._patience)
            return [self._extent(client, TopicPartition(topic, partition)) for partition in range(count)]

    def _extent(self, client: Consumer, place: TopicPartition) -> range:
        deadline = time.monotonic() + self._patience
        while True:
            try:
                return range(*client.get_watermark_offsets(place, self._patience))
            except KafkaException as error:
                if error.args[0].code() not in _NEW_LEADER or time.monotonic() > deadline:
                    raise
                time.sleep(0.05)

    def committed(self, name: str, partitions: int) -> list[int]:
        """For each partition, the next offset that the workers will read; 0 if they have not begun."""
        places = [TopicPartition(self._settings.topic(name), partition) for partition in range(partitions)]
        with self._connection.translated():
            found = self._client().committed(places, self._patience)
        marked = any(place.metadata for place in found)
        return next_offsets(found, Admin(self._settings, self._patience).topic_id(name) if marked else "")

    def read(self, name: str, partition: int, offsets: range) -> Iterator[list[Record]]:
        """Batches of the records that are held in that range."""
        if not offsets:
            return
        with self._connection.translated():
            client = self._client()
            client.assign([TopicPartition(self._settings.topic(name), partition, offsets.start)])
            try:
                yield from self._batches(client, offsets)
            finally:
                client.unassign()

    def _batches(self, client: Consumer, offsets: range) -> Iterator[list[Record]]:
        deadline, ended = time.monotonic() + self._patience, False
        while not ended:
            self._connection.check(deadline)
            batch = []
            for message in client.consume(2000, 0.05):
                error, offset = message.error(), message.offset() or 0
                if error and error.code() != KafkaError._PARTITION_EOF:
                    raise self._connection.unavailable(error.str())
                if not error and offset in offsets:
                    time_ms = message.timestamp()[1]
                    batch.append(Record(offset, time_ms, message.key(), message.value(), message.headers()))
                ended = ended or bool(error) or offset >= offsets[-1]
            if batch:
                yield batch
                deadline = time.monotonic() + self._patience

    def whole_value(self, value: bytes | None, headers: Iterable[tuple[str, Any]] | None) -> bytes:
        """A record's value, put together if it was sent in chunks. Raises `InputError` if it cannot be."""
        if value is not None:
            if len(value) > MAX_VALUE_BYTES:
                raise InputError(f"the record has {len(value)} bytes; the limit is {MAX_VALUE_BYTES}")
            return value
        try:
            manifest = msgspec.json.decode(dict(headers or ()).get(CHUNKS_HEADER) or b"", type=Manifest)
        except msgspec.DecodeError:
            raise InputError(f"the record has no value and no readable {CHUNKS_HEADER} header") from None
        self._chunks = self._chunks or Reader(self._settings, self._patience)
        whole = self._chunks._join(manifest.offsets)
        if sha256(whole).hexdigest() != manifest.sha256:
            raise InputError("the record's chunks do not match its hash")
        return whole

    def _join(self, offsets: list[int]) -> bytes:
        held = next(iter(self.extents("chunks")), range(0))
        if not all(offset in held for offset in offsets):
            raise InputError("the record's chunks have expired or were never written")
        wanted, pieces, size = set(offsets), [], 0
        for batch in self.read("chunks", 0, range(min(offsets), max(offsets) + 1)):
            for chunk in batch:
                if chunk.offset in wanted:
                    pieces.append(chunk.value or b"")
                    size += len(pieces[-1])
                    if size > MAX_VALUE_BYTES:
                        raise InputError(f"the record's chunks exceed the limit of {MAX_VALUE_BYTES} bytes")
        return b"".join(pieces)
