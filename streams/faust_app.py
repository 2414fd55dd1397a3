"""All that depends on Faust's internals, which is why its version is pinned exactly.

Faust spends about 160 microseconds on each record, and commits records whose processing failed. So the
scheduler here wraps each partition's whole fetch in one carrier record, acknowledgements are off, and
offsets are committed by hand. Faust may drop or repeat carriers around a rebalance; the receiver
checks offsets itself and does not depend on it.
"""

import asyncio
import dataclasses
import gc
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Protocol

import faust
from aiokafka import TopicPartition
from aiokafka.errors import KafkaError
from faust.app.base import BootStrategy
from faust.transport.utils import DefaultSchedulingStrategy

from execproof.schemas.kafka import Cluster
from execproof.schemas.settings import Settings
from execproof.schemas.topics import worker_group

Place = tuple[str, int]  # a topic and a partition
FETCH_WAIT_MS = 50
COMMIT_SECONDS = 5
YOUNG_OBJECTS = 100_000  # between collections; a batch makes many that live as long as it, and no cycles


class Receiver(Protocol):
    """Each method may block; it is called outside the event loop."""

    def assign(self, places: set[Place]) -> None: ...
    def revoke(self) -> None: ...
    def deliver(self, place: Place, records: Sequence[Any]) -> None: ...


@dataclasses.dataclass
class Fetch:
    place: Place
    records: list[Any]


class CarrierScheduler(DefaultSchedulingStrategy):
    def iterate(self, records: Mapping[Any, list[Any]]) -> Iterator[tuple[Any, Any]]:
        for place, fetched in records.items():
            if fetched:
                fetch = Fetch((place.topic, place.partition), fetched)
                yield place, dataclasses.replace(fetched[-1], key=None, value=fetch, headers=())


class ConsumerOnly(BootStrategy):
    enable_kafka_producer = False  # outputs go through confluent-kafka, which confirms each one
    enable_web = False
    enable_sensors = False


class ConsumerApp(faust.App):
    BootStrategy = ConsumerOnly
    logger = logging.getLogger("faust")


class FaustDriver:
    """Feeds a receiver from the events and seals topics. Make it inside the running event loop."""

    def __init__(self, settings: Settings, receiver: Receiver) -> None:
        cluster = Cluster.of(settings)
        session = cluster.options.session_seconds
        app: Any = ConsumerApp(
            worker_group(settings),
            broker=[f"kafka://{server}" for server in cluster.servers],
            broker_credentials=_credentials(cluster),
            broker_client_id="execproof-worker",
            broker_session_timeout=session,
            broker_heartbeat_interval=min(1.0, session / 3),
            broker_request_timeout=max(session, 30),
            broker_rebalance_timeout=max(session, 20),
            broker_max_poll_interval=24 * 3600,  # a store that is away is no reason to move partitions
            consumer_auto_offset_reset="earliest",
            consumer_max_fetch_size=256 << 10,  # compressed, and for each partition
            ConsumerScheduler=CarrierScheduler,
            datadir=settings.home,
            env_prefix="EXECPROOF_FAUST_",  # or a stray BROKER_URL would override these
            store="memory://",
            stream_buffer_maxsize=1,
            stream_recovery_delay=0,
            stream_wait_empty=False,
            table_standby_replicas=0,
            topic_allow_declare=False,
            topic_disable_leader=True,
            loop=asyncio.get_running_loop(),
        )
        self.app: Any = app
        names = settings.topic("events"), settings.topic("seals")
        topics = app.topic(*names, acks=False, key_serializer="raw", value_serializer="raw")

        async def receive(fetches: Any) -> None:
            async for fetch in fetches:
                await asyncio.to_thread(receiver.deliver, fetch.place, fetch.records)

        async def assigned(_: Any, places: set[Any], **__: Any) -> None:
            # While a fetch waits at the broker, the partitions left out of it wait too: 1.5 s in Faust.
            self._consumer._fetcher._fetch_max_wait_ms = FETCH_WAIT_MS
            await asyncio.to_thread(receiver.assign, {(each.topic, each.partition) for each in places})

        async def revoked(*_: Any, **__: Any) -> None:
            await asyncio.to_thread(receiver.revoke)

        app.agent(topics, name="execproof.receive")(receive)
        app.on_partitions_assigned.connect(assigned, weak=False)
        app.on_partitions_revoked.connect(revoked, weak=False)
        app.finalize()
        # A full buffer blocks the fetcher anyway. Pausing partitions as well makes it sleep for a second.
        app.consumer.on_buffer_full = lambda _: None

    @property
    def _consumer(self) -> Any:
        return self.app.consumer._thread._consumer

    async def run(self) -> BaseException | None:
        """Until `stop`, or until Faust gives up; then its reason is returned."""
        try:
            await self.app.start()
            gc.freeze()  # or each full collection would walk all that was imported
            gc.set_threshold(YOUNG_OBJECTS)
            await self.app.wait_until_stopped()
        except Exception as error:
            return error
        reason: BaseException | None = self.app.crash_reason
        return reason

    async def stop(self) -> None:
        await self.app.stop()

    def commit(self, offsets: Mapping[Place, tuple[int, str]]) -> bool:
        """Offsets with notes, from any other thread. True also proves that it still holds the partitions."""
        # confluent-kafka reads a note as a C string, which librdkafka does not end; so the note ends itself.
        noted = {TopicPartition(*place): (offset, note + "\0") for place, (offset, note) in offsets.items()}
        commit = self._consumer.commit(noted)
        pending = asyncio.run_coroutine_threadsafe(commit, self.app.consumer._thread.thread_loop)
        try:
            pending.result(COMMIT_SECONDS)
        except (KafkaError, TimeoutError):
            pending.cancel()
            return False
        return True

    def end_offset(self, place: Place) -> int:
        """As of the last fetch; 0 if unknown."""
        with suppress(AssertionError, AttributeError):  # how aiokafka says that a partition has just left
            return self._consumer.highwater(TopicPartition(*place)) or 0
        return 0


def _credentials(cluster: Cluster) -> Any:
    context = cluster.for_aiokafka().get("ssl_context")
    if cluster.user:
        return faust.SASLCredentials(
            username=cluster.user,
            password=cluster.password,
            ssl_context=context,
            mechanism=cluster.mechanism,
        )
    return faust.SSLCredentials(context) if context else None
