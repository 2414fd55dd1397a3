"""What the confluent-kafka clients share: librdkafka's endless silent retries become `Unavailable`."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import ClusterMetadata  # type: ignore[attr-defined]

from execproof.schemas.errors import Unavailable
from execproof.schemas.kafka import Cluster

PATIENCE_SECONDS = 30
REFUSALS = (KafkaError.TOPIC_AUTHORIZATION_FAILED, KafkaError.GROUP_AUTHORIZATION_FAILED)


class Connection:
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
            refused = needed and error.args[0].code() in REFUSALS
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
