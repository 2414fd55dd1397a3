"""What leaves Kafka, and when. Days pass by the time that `prune` is given."""

import os
import time
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace

import pytest
from confluent_kafka import Consumer, TopicPartition
from confluent_kafka.admin import AclBinding, AdminClient, NewTopic
from services.observing import wait_sealed
from services.processes import wait_until
from services.records import WHOLE_TRACE, signed_runs

from execproof.audit.status import check_all
from execproof.schemas import publisher
from execproof.schemas.admin import Admin
from execproof.schemas.errors import Unavailable
from execproof.schemas.keys import Keyring
from execproof.schemas.publisher import Publisher
from execproof.schemas.reader import Reader
from execproof.schemas.topics import PRUNED, ensure_topics, worker_group
from execproof.sinks.store import Store
from execproof.streams.lanes import Clients, EventsLane
from execproof.streams.pruner import prune

pytestmark = pytest.mark.kafka

LARGE = [("start", "{}"), ("thought", "x" * 1_100_000), ("end", "")]  # two chunks
MADE_BY_0_1_0 = {
    "cleanup.policy": "delete",
    "retention.ms": "604800000",
    "retention.bytes": "-1",
    "segment.ms": "86400000",
    "message.timestamp.type": "LogAppendTime",
    "max.message.bytes": "1048588",
    "min.insync.replicas": "1",
    "unclean.leader.election.enable": "false",
}


class Site(Clients):
    def publish(self, steps=WHOLE_TRACE):
        self.publisher.runs(signed_runs(Keyring(self.settings.home).writer_key(), steps))

    def work(self):
        lane = EventsLane(self, [0])
        lane.catch_up(0)
        self.commit(lane.offsets[0])

    def commit(self, offset):
        client = Consumer({"bootstrap.servers": self.address, "group.id": worker_group(self.settings)})
        client.commit(offsets=[TopicPartition(self.settings.topic("events"), 0, offset)], asynchronous=False)
        client.close()

    def look(self, day):
        """Where events and chunks start afterwards."""
        self.trouble = prune(self.store, self.began + int(day * 86_400e6))
        return tuple(self.reader.extents(name)[0].start for name in ("events", "chunks"))

    def create(self, config):
        topics = [NewTopic(self.settings.topic(name), 1, 1, config=config) for name in ("events", "chunks")]
        for creation in self.admin.create_topics(topics).values():
            creation.result()
        wait_until(lambda: self.reader.extents("events") and self.reader.extents("chunks"), "the topics")

    def allow_only(self, *rights):
        topic = self.settings.topic("events")
        acls = [AclBinding("topic", topic, "literal", "User:*", "*", right, "allow") for right in rights]
        for creation in self.admin.create_acls(acls).values():
            creation.result()

    def status(self):
        (check,) = [check for check in check_all(self.settings) if check.name == "retention"]
        return check


@pytest.fixture
def site(real_broker, cluster):
    settings = replace(cluster, kafka=f"{cluster.kafka}?partitions=1")
    with Reader(settings) as reader:
        site = Site(settings, Store(settings), reader, Publisher(settings))
        site.address, site.began = real_broker.address, time.time_ns() // 1000
        site.admin = AdminClient({"bootstrap.servers": site.address})
        yield site


def test_records_stay_until_stored_and_then_for_the_retention(site):
    site.publish(LARGE)
    assert [site.look(day) for day in (0, 10, 20)] == [(0, 0)] * 3
    site.work()
    site.publish(LARGE)
    assert [site.look(day) for day in (21, 27.9)] == [(0, 0)] * 2
    assert site.look(28) == (1, 2)
    assert site.look(100) == (1, 2)
    site.work()
    assert site.store.value("SELECT count() FROM traces WHERE events = 3") == 2
    assert site.store.value("SELECT count() FROM rejected") == 0
    assert (site.trouble, site.status().state) == ("", "ok")


def test_chunks_wait_for_a_record_that_lists_them_late(site):
    value = os.urandom(1_100_000)
    ensure_topics(site.settings, ("events",))
    manifest = site.publisher._send_chunks(value)
    site.look(0)
    site.look(0.05)
    site.publish()  # stands for the record that lists them, which no worker reads
    assert [site.look(day) for day in (0.1, 30)] == [(0, 0)] * 2
    assert site.reader._join(manifest.offsets) == value


def test_a_large_record_whose_writer_slept_is_not_taken_as_shipped(site, monkeypatch):
    clock = SimpleNamespace(time=iter([0, 86_400]).__next__, monotonic=time.monotonic)
    monkeypatch.setattr(publisher, "time", clock)
    with pytest.raises(Unavailable, match="its chunks may be gone"):
        site.publish(LARGE)


def test_a_group_that_lost_its_offsets_keeps_its_records_and_reports_no_loss(site):
    ensure_topics(site.settings, ("chunks",))
    for day in (0, 1):
        site.publish()
        site.work()
        site.look(day)
    assert site.look(7) == (1, 0)
    site.commit(0)
    assert site.look(9) == (1, 0)
    site.work()
    assert site.look(9.1) == (2, 0)
    site.work()  # over the filler
    assert site.store.value("SELECT count() FROM rejected") == 0


def test_notes_on_a_deleted_topic_delete_nothing_of_its_successor(site):
    site.publish(LARGE)
    site.work()
    site.look(0)
    topic = site.settings.topic("events")
    site.admin.delete_topics([topic])[topic].result()
    wait_until(lambda: topic not in site.admin.list_topics(timeout=30).topics, "the deletion")
    site.publisher.close()
    site.reader.close()
    site.publish()
    site.commit(1)
    assert site.look(8) == (0, 0)


def test_topics_that_an_earlier_release_made_stop_expiring(site):
    site.create(MADE_BY_0_1_0)
    site.look(0)
    assert site.trouble == ""
    wait_until(
        lambda: not any(Admin(site.settings).unmet(n, PRUNED) for n in ("events", "chunks")), "the change"
    )


def test_an_operators_topics_are_left_alone_and_status_gives_the_command(site):
    site.create(MADE_BY_0_1_0 | {"retention.ms": "2592000000"})
    site.publish()
    site.work()
    assert [site.look(day) for day in (0, 8)] == [(0, 0)] * 2
    check = site.status()
    assert check.state == "warning"
    assert (
        f"--topic {site.settings.topic('events')} --add-config retention.ms=100000000000000;" in check.detail
    )


def test_topics_that_an_operator_keeps_for_ever_are_kept(site):
    site.create(MADE_BY_0_1_0 | {"retention.ms": "-1"})
    site.publish(LARGE)
    site.work()
    assert [site.look(day) for day in (0, 8, 100)] == [(0, 0)] * 3
    assert site.trouble == ""


@pytest.mark.parametrize(
    ("config", "rights", "trouble"),
    [
        (PRUNED, ["describe_configs"], "lacks Delete on topic"),
        (PRUNED, ["delete"], "lacks DescribeConfigs on topic"),
        (MADE_BY_0_1_0, ["alter_configs"], "give the workers Delete"),
        (MADE_BY_0_1_0, ["describe_configs", "delete"], "--add-config retention.ms=100000000000000"),
    ],
)
def test_a_missing_right_is_named_at_once_and_stops_no_work(site, config, rights, trouble):
    site.create(config)
    site.allow_only("read", "write", *rights)
    site.publish()
    site.work()
    site.look(0)
    assert trouble in site.trouble
    assert site.look(8) == (0, 0)
    assert trouble in site.trouble


def test_events_outlast_the_retention_unread_and_leave_the_disk_once_stored(
    real_broker, cluster, start_worker
):
    def on_disk():
        files = (real_broker.folder / "data").glob(f"{cluster.topic('events')}-*/*.log*")
        with suppress(FileNotFoundError):
            return any(key.id.encode() in file.read_bytes() for file in files)
        return True

    settings = replace(cluster, kafka=f"{cluster.kafka}?partitions=2&retention_days={0.2 / 86_400:.8f}")
    key = Keyring(cluster.home).writer_key()
    Publisher(settings).runs([run for _ in range(10) for run in signed_runs(key)])
    time.sleep(1)  # the broker applies its own retention twice a second
    assert on_disk()
    start_worker(EXECPROOF_KAFKA=settings.kafka)
    store = wait_sealed(cluster, traces=10)
    wait_until(lambda: not on_disk(), "the broker's files to go")
    assert store.value("SELECT count() FROM rejected") == 0
