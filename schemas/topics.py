"""The topics: finding them, and creating them with explicit retention and safe replication."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Producer
from confluent_kafka.admin import AdminClient, ClusterMetadata  # type: ignore[attr-defined]
from confluent_kafka.cimpl import NewTopic

from execproof.schemas.errors import Unavailable
from execproof.schemas.kafka import Cluster
from execproof.schemas.settings import Settings

TOPICS = ("events", "chunks", "seals", "violations", "rejected")
MAX_RECORD_BYTES = 1_000_000
PATIENCE_SECONDS = 30
_DAY_MS = 86_400_000
KEPT = {"cleanup.policy": "delete", "retention.ms": "-1", "retention.bytes": "-1"}
LOG_CONFIG = KEPT | {"message.timestamp.type": "LogAppendTime"}
_COMMON_CONFIG = LOG_CONFIG | {"max.message.bytes": "1048588", "unclean.leader.election.enable": "false"}
_REFUSALS = (KafkaError.TOPIC_AUTHORIZATION_FAILED, KafkaError.GROUP_AUTHORIZATION_FAILED)


def worker_group(settings: Settings) -> str:
    return settings.topic("workers")


def expiring_config(cluster: Cluster) -> dict[str, str]:
    """Kafka deletes whole segments, so a quiet topic needs short ones for its retention to hold."""
    retention = cluster.retention_ms
    return _COMMON_CONFIG | {"retention.ms": str(retention), "segment.ms": str(min(retention, _DAY_MS))}


def topic_config(cluster: Cluster, name: str, replication: int) -> dict[str, str]:
    config = _COMMON_CONFIG if name == "seals" else expiring_config(cluster)
    if name in ("events", "chunks"):  # workers delete these, once they are stored
        config |= KEPT
    return config | {"min.insync.replicas": "2" if replication >= 3 else "1"}


def how_to_set(topic: str, config: dict[str, str]) -> str:
    changes = ",".join(map("=".join, config.items()))
    return f"run kafka-configs.sh --alter --topic {topic} --add-config {changes}"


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
    def translated(self, needed: str = "") -> Iterator[None]:
        """`needed` is the right to name if Kafka refuses."""
        try:
            yield
        except KafkaException as error:
            refused = needed and error.args[0].code() in _REFUSALS
            raise self.unavailable(
                f"this account lacks {needed}" if refused else error.args[0].str()
            ) from None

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
