"""Lanes against a real broker and store, fed by hand with what a confused consumer might deliver."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
from confluent_kafka import TopicPartition
from confluent_kafka.admin import AdminClient
from services.processes import wait_until
from services.records import WHOLE_TRACE, signed_runs

from execproof.schemas.entries import Entry
from execproof.schemas.errors import EvidenceError, Unavailable
from execproof.schemas.keys import Keyring
from execproof.schemas.publisher import Publisher
from execproof.schemas.reader import Reader
from execproof.schemas.topics import ensure_topics
from execproof.sinks.store import Store
from execproof.streams import core
from execproof.streams.lanes import Clients, EventsLane, SealsLane

pytestmark = pytest.mark.kafka


@pytest.fixture
def clients(real_broker, cluster):
    settings = replace(cluster, kafka=f"{cluster.kafka}?partitions=1")
    ensure_topics(settings)
    with Reader(settings) as reader:
        yield Clients(settings, Store(settings), reader, Publisher(settings))


def publish(clients, traces, steps=WHOLE_TRACE, per_run=1000):
    key = Keyring(clients.settings.home).writer_key()
    clients.publisher.runs([run for _ in range(traces) for run in signed_runs(key, steps, per_run=per_run)])


def held(clients, name):
    batches = clients.reader.read(name, 0, clients.reader.extents(name)[0])
    return [record for batch in batches for record in batch]


def expire(clients, name, before):
    admin = AdminClient({"bootstrap.servers": clients.settings.kafka.partition("?")[0]})
    (deletion,) = admin.delete_records([TopicPartition(clients.settings.topic(name), 0, before)]).values()
    deletion.result()


def seals_lane(clients):
    return SealsLane(clients, lambda: nullcontext(lambda: None))


def test_skipped_and_repeated_deliveries_change_nothing(clients):
    publish(clients, 3, per_run=1)
    records, lane = held(clients, "events"), EventsLane(clients, [0])
    for fetches in ([records[2:3]], [records[:5], records[1:2], records[7:8]], [records[11:]]):
        lane.take([(0, fetch) for fetch in fetches])
    assert lane.offsets == {0: 12}
    seals, sequencer = held(clients, "seals"), seals_lane(clients)
    sequencer.take([(0, seals[2:])])
    assert clients.store.select("SELECT events, status FROM traces") == [(4, "complete")] * 3


def test_a_stale_sequencer_signs_the_same_tree(clients):
    publish(clients, 6)
    EventsLane(clients, [0]).catch_up(0)
    seals, stale, current = held(clients, "seals"), seals_lane(clients), seals_lane(clients)
    stale.take([(0, seals[:2])])
    current.take([(0, seals[:5])])
    stale.take([(0, seals[2:3])])
    stale.take([(0, seals[3:])])
    current.take([(0, seals[5:])])
    assert clients.store.select(
        "SELECT size, uniqExact(note) FROM checkpoint_rows GROUP BY 1 ORDER BY 1"
    ) == [
        (2, 1),
        (5, 1),
        (6, 1),
    ]


@pytest.mark.parametrize(
    "write", ["add_events", "add_traces", "add_log_rows", "mark_sealed", "add_checkpoint"]
)
def test_a_failed_write_moves_no_offset_and_the_retry_completes_it(clients, monkeypatch, write):
    def away(*_):
        raise Unavailable("away")

    def work():
        for lane in lanes:
            lane.take([(0, held(clients, lane.name))])

    publish(clients, 2)
    lanes = [EventsLane(clients, [0]), seals_lane(clients)]
    with monkeypatch.context() as broken, pytest.raises(Unavailable):
        broken.setattr(clients.store, write, away)
        work()
    assert not lanes[write not in ("add_events", "add_traces")].offsets.get(0)
    work()
    assert clients.store.select("SELECT events, status FROM traces") == [(4, "complete")] * 2
    assert clients.store.latest_checkpoint().size == clients.store.log_size()


def test_a_run_that_breaks_the_pipeline_is_rejected_alone(clients, monkeypatch):
    accept = core.TraceState.accept

    def choking(trace, run, *rest):
        if run.events[1].content == b"poison":
            raise KeyError("a secret")
        return accept(trace, run, *rest)

    monkeypatch.setattr(core.TraceState, "accept", choking)
    publish(clients, 3)
    publish(clients, 1, [("start", "{}"), ("thought", "poison")])
    publish(clients, 3)
    EventsLane(clients, [0]).catch_up(0)
    assert clients.store.value("SELECT count() FROM events") == 24
    assert clients.store.select("SELECT reason, origin FROM rejected") == [
        ("the worker could not process the run: KeyError", f"{clients.settings.topic('events')}/0@3")
    ]


def test_events_that_expired_unread_are_reported(clients):
    publish(clients, 5)
    expire(clients, "events", 2)
    EventsLane(clients, [0]).take([(0, held(clients, "events"))])
    assert clients.store.value("SELECT count() FROM traces") == 3
    assert "offsets 0 to 1 left Kafka" in clients.store.value("SELECT reason FROM rejected")


@pytest.mark.parametrize("successors", [1, 5])
def test_the_log_is_not_continued_from_a_topic_made_again(real_broker, clients, successors):
    publish(clients, 3)
    EventsLane(clients, [0]).catch_up(0)
    seals_lane(clients).catch_up(0)
    assert seals_lane(clients).open() == {0: 3}
    admin, topic = AdminClient({"bootstrap.servers": real_broker.address}), clients.settings.topic("seals")
    admin.delete_topics([topic])[topic].result()
    wait_until(lambda: topic not in admin.list_topics(timeout=30).topics, "the deletion")
    Publisher(clients.settings).entries([Entry(b"other", "", b"")] * successors)
    with Reader(clients.settings) as reader, pytest.raises(EvidenceError, match="holds other entries"):
        seals_lane(replace(clients, reader=reader)).catch_up(0)
    assert clients.store.log_size() == 3


def test_the_log_is_not_continued_past_missing_entries(clients):
    publish(clients, 3)
    EventsLane(clients, [0]).catch_up(0)
    expire(clients, "seals", 1)
    with pytest.raises(EvidenceError, match="neither Kafka nor the store"):
        seals_lane(clients).take([(0, held(clients, "seals"))])
    assert clients.store.log_size() == 0
