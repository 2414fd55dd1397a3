"""The violations topic, read with confluent-kafka alone."""

import logging
from contextlib import suppress
from typing import Any

from confluent_kafka import OFFSET_END, Consumer, KafkaError, KafkaException, TopicPartition

from execproof.schemas.connection import PATIENCE_SECONDS, REFUSALS, Connection
from execproof.schemas.errors import InputError
from execproof.schemas.findings import Violation
from execproof.schemas.kafka import Cluster
from execproof.schemas.settings import Settings
from execproof.schemas.topics import ensure_topics
from execproof.schemas.wire import decode_violation

BATCH = 500
_HOUR_MS = 3_600_000

log = logging.getLogger("execproof")


class TopicFeed:
    """Raises `Unavailable` if Kafka is down at the start. A later outage is waited out."""

    def __init__(self, settings: Settings, group: str | None, since: int) -> None:
        self._topic, self._grouped, self._since = settings.topic("violations"), bool(group), since // 1000
        self._connection = connection = Connection(Cluster.of(settings))
        self._unread: set[int] | None = None  # partitions not yet read to their end
        self._handled: dict[int, int] = {}
        self._reached: dict[int, int] = {}
        partitions = ensure_topics(settings, ("violations",))["violations"]
        self._consumer = Consumer(
            connection.config(
                group_id=settings.topic(f"subscribers.{group or ''}"),
                enable_auto_commit=self._grouped,
                enable_auto_offset_store=False,  # so only what was marked is committed
                auto_commit_interval_ms=500,
                auto_offset_reset="earliest",
                enable_partition_eof=True,
                fetch_wait_max_ms=100,
                max_poll_interval_ms=_HOUR_MS,
                session_timeout_ms=int(connection.cluster.options.session_seconds * 1000),
                heartbeat_interval_ms=int(connection.cluster.options.session_seconds * 200),
                queued_max_messages_kbytes=4 << 10,
            )
        )
        with connection.translated():
            if group:
                self._consumer.subscribe([self._topic], on_assign=self._take)
            else:
                self._take(self._consumer, [TopicPartition(self._topic, n) for n in range(partitions)])

    @property
    def caught_up(self) -> bool:
        return self._unread is not None and not self._unread

    def _take(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        places = (
            consumer.committed(partitions, PATIENCE_SECONDS) if self._grouped and partitions else partitions
        )
        new = [place for place in places if place.offset < 0 and self._since]
        for place in new:
            place.offset = self._first_since(place)
        consumer.assign(places)
        if self._grouped and new:  # or `since`, counted from a later start, would pass over what is unhandled
            consumer.commit(offsets=new, asynchronous=False)
        self._unread = {place.partition for place in places}
        self._reached, self._handled = {}, {}

    def _first_since(self, place: TopicPartition) -> int:
        # The end is read first, so a record that arrives between the two questions is not passed over.
        _, end = self._consumer.get_watermark_offsets(place, PATIENCE_SECONDS)
        asked = TopicPartition(self._topic, place.partition, self._since)
        found = self._consumer.offsets_for_times([asked], PATIENCE_SECONDS)[0].offset
        return end if found == OFFSET_END else found

    def read(self, seconds: float) -> list[tuple[Violation, Any]]:
        with self._connection.translated():
            first = self._consumer.poll(seconds)
            messages = [] if first is None else [first, *self._consumer.consume(BATCH, 0)]
        if self._connection.down:
            self._connection.down = False
            log.warning("%s; waiting for it", self._connection.unavailable())
        batch = []
        for message in messages:
            partition, offset, error = message.partition() or 0, message.offset() or 0, message.error()
            if error:
                self._note(error, partition)
                continue
            self._reached = self._reached | {partition: offset + 1}
            try:
                batch.append((decode_violation(message.value() or b""), self._reached))
            except InputError as fault:
                log.warning(
                    "%s, partition %d, offset %d is passed over: %s", self._topic, partition, offset, fault
                )
        return batch

    def _note(self, error: KafkaError, partition: int) -> None:
        if error.code() == KafkaError._PARTITION_EOF:
            self._unread = (self._unread or set()) - {partition}
        elif error.fatal() or error.code() in REFUSALS:
            raise self._connection.unavailable(error.str())
        else:
            log.warning("%s", self._connection.unavailable(error.str()))

    def mark(self, place: dict[int, int]) -> None:
        if self._grouped:
            offsets = [TopicPartition(self._topic, *at) for at in place.items() - self._handled.items()]
            with suppress(KafkaException):  # the partition is another member's now, which repeats these
                self._consumer.store_offsets(offsets=offsets)
            self._handled = place

    def close(self) -> None:
        self._consumer.close()
