"""The topics: finding them, and creating them with explicit retention and safe replication."""

import time
from typing import Any

from confluent_kafka import KafkaError, Producer
from confluent_kafka.admin import AdminClient, ClusterMetadata  # type: ignore[attr-defined]
from confluent_kafka.cimpl import NewTopic

from execproof.schemas.connection import PATIENCE_SECONDS, Connection
from execproof.schemas.kafka import Cluster
from execproof.schemas.settings import Settings

TOPICS = ("events", "chunks", "seals", "violations", "rejected")
_DAY_MS = 86_400_000
KEPT = {"cleanup.policy": "delete", "retention.ms": "-1", "retention.bytes": "-1"}
# As good as for ever, and it tells the topics that workers delete from apart from an operator's archive.
PRUNED = KEPT | {"retention.ms": str(10**14)}
LOG_CONFIG = KEPT | {"message.timestamp.type": "LogAppendTime"}
_COMMON_CONFIG = LOG_CONFIG | {"max.message.bytes": "1048588", "unclean.leader.election.enable": "false"}


def worker_group(settings: Settings) -> str:
    return settings.topic("workers")


def expiring_config(cluster: Cluster) -> dict[str, str]:
    """Kafka deletes whole segments, so a quiet topic needs short ones for its retention to hold."""
    retention = cluster.retention_ms
    return _COMMON_CONFIG | {"retention.ms": str(retention), "segment.ms": str(min(retention, _DAY_MS))}


def topic_config(cluster: Cluster, name: str, replication: int) -> dict[str, str]:
    config = _COMMON_CONFIG if name == "seals" else expiring_config(cluster)
    if name in ("events", "chunks"):  # workers delete these, once they are stored
        config |= PRUNED
    return config | {"min.insync.replicas": "2" if replication >= 3 else "1"}


def how_to_set(topic: str, config: dict[str, str]) -> str:
    changes = ",".join(map("=".join, config.items()))
    return f"run kafka-configs.sh --alter --topic {topic} --add-config {changes}"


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
