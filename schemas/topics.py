"""The topics: finding them, and creating them with explicit retention and safe replication."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Producer
from confluent_kafka.admin import AdminClient, ClusterMetadata, ConfigResource  # type: ignore[attr-defined]
from confluent_kafka.cimpl import NewTopic

from execproof.schemas.errors import InputError, Unavailable
from execproof.schemas.kafka import Cluster
from execproof.schemas.settings import Settings

TOPICS = ("events", "chunks", "seals", "violations", "rejected")
MAX_RECORD_BYTES = 1_000_000
PATIENCE_SECONDS = 30
_DAY_MS = 86_400_000
_LOG_CONFIG = {
    "cleanup.policy": "delete",
    "retention.ms": "-1",
    "retention.bytes": "-1",
    "message.timestamp.type": "LogAppendTime",
}


def worker_group(settings: Settings) -> str:
    return settings.topic("workers")


def topic_config(cluster: Cluster, name: str, replication: int) -> dict[str, str]:
    config = _LOG_CONFIG | {
        "max.message.bytes": "1048588",
        "min.insync.replicas": "2" if replication >= 3 else "1",
        "unclean.leader.election.enable": "false",
    }
    if name != "seals":
        # Kafka deletes whole segments, so a quiet topic needs short ones for its retention to hold.
        retention = int(cluster.options.retention_days * _DAY_MS)
        config |= {"retention.ms": str(retention), "segment.ms": str(min(retention, _DAY_MS))}
    return config


class Connection:
    """Shared by the clients here: turns librdkafka's endless silent retries into `Unavailable`."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.down = False
        self._cause = "no answer"

    def config(self, **more: Any) -> dict[str, Any]:
        dotted = {name.replace("_", "."): value for name, value in more.items()}
        return self.cluster.for_confluent() | {"error_cb": self._on_error} | dotted

    def _on_error(self, error: KafkaError) -> None:
        if error.code() == KafkaError._ALL_BROKERS_DOWN or error.fatal():
            self.down = True
        if error.code() != KafkaError._ALL_BROKERS_DOWN:
            self._cause = error.str()

    def unavailable(self, cause: str | None = None) -> Unavailable:
        return Unavailable(f"Kafka at {self.cluster}: {cause or self._cause}")

    def check(self, deadline: float) -> None:
        if self.down or time.monotonic() > deadline:
            raise self.unavailable()

    @contextmanager
    def translated(self) -> Iterator[None]:
        try:
            yield
        except KafkaException as error:
            raise self.unavailable(error.args[0].str()) from None

    def metadata(self, client: Any, topic: str, patience: float = PATIENCE_SECONDS) -> ClusterMetadata:
        """Waits in growing steps, because only between them can the client report a refusal."""
        deadline, step = time.monotonic() + patience, 0.05
        while True:
            try:
                found: ClusterMetadata = client.list_topics(topic, timeout=step)
                return found
            except KafkaException:
                client.poll(0)
                self.check(deadline)
                step = min(step * 2, 4)

    def partitions(self, client: Any, topic: str, patience: float = PATIENCE_SECONDS) -> int:
        """How many partitions the topic has; 0 if it does not exist."""
        found = self.metadata(client, topic, patience).topics[topic]
        if found.error and found.error.code() != KafkaError.UNKNOWN_TOPIC_OR_PART:
            raise self.unavailable(f"topic {topic}: {found.error.str()}")
        return len(found.partitions)


def ensure_topics(settings: Settings, names: tuple[str, ...] = TOPICS) -> dict[str, int]:
    """Create those that are missing, and return the number of partitions of each."""
    connection = Connection(Cluster.of(settings))
    deadline = time.monotonic() + PATIENCE_SECONDS
    with connection.translated():
        admin = AdminClient(connection.config())
        while True:
            counts = {name: connection.partitions(admin, settings.topic(name)) for name in names}
            missing = [name for name, count in counts.items() if not count]
            if not missing:
                return counts
            connection.check(deadline)
            _create(connection, admin, settings, missing)
            time.sleep(0.05)  # brokers learn of a topic shortly after the controller


def is_mock(metadata: ClusterMetadata) -> bool:
    """librdkafka's mock cluster, which serves where there is no Java, has no admin API."""
    return (metadata.cluster_id or "").startswith("mockCluster")


def _create(connection: Connection, admin: AdminClient, settings: Settings, names: list[str]) -> None:
    cluster, metadata = connection.cluster, connection.metadata(admin, settings.topic(names[0]))
    if is_mock(metadata):  # it creates a topic when asked about it
        asker = Producer(connection.config(allow_auto_create_topics=True))
        for name in names:
            connection.metadata(asker, settings.topic(name))
        return
    replication = cluster.options.replication or min(3, len(metadata.brokers))
    wanted = [
        NewTopic(
            settings.topic(name),
            cluster.options.partitions if name == "events" else 1,
            replication,
            config=topic_config(cluster, name, replication),
        )
        for name in names
    ]
    for topic, creation in admin.create_topics(wanted, request_timeout=PATIENCE_SECONDS).items():
        failure: Any = creation.exception()
        if failure and failure.args[0].code() != KafkaError.TOPIC_ALREADY_EXISTS:
            raise connection.unavailable(f"cannot create topic {topic}: {failure.args[0].str()}")


def check_seals_topic(settings: Settings) -> None:
    """Refuse a seals topic, made by someone else, that would forget or misdate entries of the log."""
    connection, topic = Connection(Cluster.of(settings)), settings.topic("seals")
    with connection.translated():
        admin = AdminClient(connection.config())
        if is_mock(connection.metadata(admin, topic)):
            return
        resource = ConfigResource("topic", topic)
        found = admin.describe_configs([resource], request_timeout=PATIENCE_SECONDS)[resource].result()
    wrong = [
        f"{name}={value}"
        for name, value in _LOG_CONFIG.items()
        if name in found and found[name].value != value
    ]
    if wrong:
        raise InputError(
            f"topic {topic} is the log and must be kept whole; set it right with "
            f"kafka-configs.sh --alter --topic {topic} --add-config {','.join(wrong)}"
        )
