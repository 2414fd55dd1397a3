"""What Kafka knows of the workers' group. All of it needs only Describe, on the group and the topic."""

import time
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from confluent_kafka import (
    ConsumerGroupTopicPartitions,
    KafkaError,
    KafkaException,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, OffsetSpec  # type: ignore[attr-defined]

from execproof.schemas.errors import Unavailable
from execproof.schemas.kafka import Cluster
from execproof.schemas.settings import Settings
from execproof.schemas.topics import PATIENCE_SECONDS, Connection, is_mock, worker_group

# Kafka forgets the offsets of a group that stays empty, so having none cannot excuse it for ever.
FIRST_WORKER_SECONDS = 86_400


class GroupHidden(Unavailable):
    """This account may not describe the group."""


def next_offsets(committed: Iterable[TopicPartition], topic_id: str) -> list[int]:
    """Workers commit with the topic's id. An offset into an earlier topic of the same name counts as 0."""
    return [max(each.offset, 0) if (each.metadata or topic_id) == topic_id else 0 for each in committed]


class Group:
    """For one thread at a time."""

    def __init__(self, settings: Settings, patience: float = PATIENCE_SECONDS) -> None:
        self._settings, self._patience = settings, patience
        self._name, self._events = worker_group(settings), settings.topic("events")
        self._connection = Connection(Cluster.of(settings))
        with self._connection.translated():
            self._admin = AdminClient(self._connection.config())

    @cached_property
    def _is_mock(self) -> bool:
        return is_mock(self._connection.metadata(self._admin, self._events, self._patience))

    def _answer(self, futures: dict[Any, Any]) -> list[Any]:
        self._admin.poll(0)  # or reports of failed connections pile up
        with self._connection.translated():
            try:
                return [future.result() for future in futures.values()]
            except KafkaException as error:
                if error.args[0].code() == KafkaError.GROUP_AUTHORIZATION_FAILED:
                    raise GroupHidden(f"this Kafka account lacks Describe on group {self._name}") from None
                raise

    def members(self) -> int | None:
        """None if the cluster cannot say."""
        if self._is_mock:
            return None
        described = self._admin.describe_consumer_groups([self._name], request_timeout=self._patience)
        failure: Any = described[self._name].exception()
        if failure and failure.args[0].code() == KafkaError.GROUP_ID_NOT_FOUND:
            return 0
        return len(self._answer(described)[0].members)

    def topic_id(self, name: str) -> str:
        """It tells a topic from a deleted one of the same name. Empty if the cluster cannot say."""
        if self._is_mock:
            return ""
        topics = TopicCollection([self._settings.topic(name)])
        return str(
            self._answer(self._admin.describe_topics(topics, request_timeout=self._patience))[0].topic_id
        )

    def is_behind(self) -> bool:
        """Whether a record of events has waited for the workers for longer than `max_lag_seconds`."""
        with self._connection.translated():
            count = (
                0 if self._is_mock else self._connection.partitions(self._admin, self._events, self._patience)
            )
        if not count:
            return False
        places = [TopicPartition(self._events, number) for number in range(count)]
        # The ends are read first, or a new record could pass for an old one.
        ends = self._offsets(places, OffsetSpec.latest())  # type: ignore[no-untyped-call]
        asked = [ConsumerGroupTopicPartitions(self._name, places)]
        (found,) = self._answer(
            self._admin.list_consumer_group_offsets(asked, request_timeout=self._patience)
        )
        committed = sorted(found.topic_partitions, key=lambda place: place.partition)
        limit = self._connection.cluster.options.max_lag_seconds
        if all(place.offset < 0 for place in committed):
            limit = max(limit, FIRST_WORKER_SECONDS)
        recent = self._offsets(places, OffsetSpec.for_timestamp(int(max(time.time() - limit, 0) * 1000)))
        reached = next_offsets(committed, self.topic_id("events"))
        return any(
            at < (end if first < 0 else first) for at, first, end in zip(reached, recent, ends, strict=True)
        )

    def _offsets(self, places: list[TopicPartition], which: OffsetSpec) -> list[int]:
        futures = self._admin.list_offsets(dict.fromkeys(places, which), request_timeout=self._patience)
        return [found.offset for found in self._answer({place: futures[place] for place in places})]
