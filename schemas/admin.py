"""Asking Kafka about the workers' group and the topics, and changing the topics."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from confluent_kafka import KafkaError, TopicCollection, TopicPartition
from confluent_kafka.admin import (  # type: ignore[attr-defined]
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
)

from execproof.schemas.connection import PATIENCE_SECONDS, Connection
from execproof.schemas.kafka import Cluster
from execproof.schemas.settings import Settings
from execproof.schemas.topics import is_mock, worker_group


def next_offsets(committed: Iterable[TopicPartition], topic_id: str) -> list[int]:
    """Workers commit with the topic's id. An offset into an earlier topic of the same name counts as 0."""
    return [max(each.offset, 0) if (each.metadata or topic_id) == topic_id else 0 for each in committed]


class Admin:
    """For one thread at a time."""

    def __init__(self, settings: Settings, patience: float = PATIENCE_SECONDS) -> None:
        self._settings, self._patience = settings, patience
        self._connection = Connection(Cluster.of(settings))
        with self._connection.translated():
            self._client = AdminClient(self._connection.config())

    @cached_property
    def is_mock(self) -> bool:
        return is_mock(
            self._connection.metadata(self._client, self._settings.topic("events"), self._patience)
        )

    def _answer(self, futures: dict[Any, Any], right: str, resource: str) -> Any:
        """Waits for all, and returns the first result."""
        self._client.poll(0)  # or reports of failed connections pile up
        with self._connection.translated(f"{right} on {resource}"):
            first, *_ = (future.result() for future in futures.values())
        return first

    def members(self) -> int | None:
        """Of the workers' group. None if the cluster cannot say."""
        if self.is_mock:
            return None
        group = worker_group(self._settings)
        described = self._client.describe_consumer_groups([group], request_timeout=self._patience)
        failure: Any = described[group].exception()
        if failure and failure.args[0].code() == KafkaError.GROUP_ID_NOT_FOUND:
            return 0
        return len(self._answer(described, "Describe", f"group {group}").members)

    def topic_id(self, name: str) -> str:
        """It tells a topic from a deleted one of the same name. Empty if the cluster cannot say."""
        if self.is_mock:
            return ""
        topic = self._settings.topic(name)
        described = self._client.describe_topics(TopicCollection([topic]), request_timeout=self._patience)
        return str(self._answer(described, "Describe", f"topic {topic}").topic_id)

    def unmet(self, name: str, wanted: Mapping[str, str]) -> dict[str, str]:
        """Those of the wanted settings for which the topic has another value."""
        if self.is_mock:
            return {}
        resource = ConfigResource("topic", self._settings.topic(name))
        described = self._client.describe_configs([resource], request_timeout=self._patience)
        found = self._answer(described, "DescribeConfigs", f"topic {resource.name}")
        return {key: value for key, value in wanted.items() if key in found and found[key].value != value}

    def alter(self, name: str, config: Mapping[str, str]) -> None:
        changes = [ConfigEntry(*each, incremental_operation=AlterConfigOpType.SET) for each in config.items()]
        resource = ConfigResource("topic", self._settings.topic(name), incremental_configs=changes)
        altered = self._client.incremental_alter_configs([resource], request_timeout=self._patience)
        self._answer(altered, "AlterConfigs", f"topic {resource.name}")

    def delete_before(self, name: str, offsets: Sequence[int]) -> None:
        """An offset for each partition from 0 on."""
        topic = self._settings.topic(name)
        places = [TopicPartition(topic, *place) for place in enumerate(offsets)]
        deleted = self._client.delete_records(places, request_timeout=self._patience)
        self._answer(deleted, "Delete", f"topic {topic}")
