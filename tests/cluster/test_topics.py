import os
import time
from dataclasses import replace

import pytest
from aiokafka.partitioner import murmur2
from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient, ConfigResource, NewTopic
from services.processes import free_ports
from services.records import read_topic, signed_runs

from execproof.schemas import wire
from execproof.schemas.entries import Entry
from execproof.schemas.errors import InputError, Unavailable
from execproof.schemas.events import to_json
from execproof.schemas.kafka import Cluster
from execproof.schemas.keys import SigningKey
from execproof.schemas.publisher import CHUNKS_HEADER, Publisher
from execproof.schemas.reader import Reader
from execproof.schemas.topics import ensure_topics, topic_config
from execproof.streams.preflight import prepare_topics

pytestmark = pytest.mark.kafka
KEY = SigningKey(bytes(32))


def at(settings, kafka):
    return replace(settings, kafka=kafka)


def test_topics_are_created_with_explicit_retention(real_broker, kafka):
    settings = at(kafka, f"{kafka.kafka}?partitions=6&retention_days=2")
    assert ensure_topics(settings) == {"events": 6, "chunks": 1, "seals": 1, "violations": 1, "rejected": 1}
    admin = AdminClient({"bootstrap.servers": kafka.kafka})

    def config(name):
        (found,) = admin.describe_configs([ConfigResource("topic", kafka.topic(name))]).values()
        return {name: entry.value for name, entry in found.result().items()}

    assert config("events")["retention.ms"] == config("chunks")["retention.ms"] == "100000000000000"
    assert config("violations")["retention.ms"] == config("rejected")["retention.ms"] == "172800000"
    assert config("seals")["retention.ms"] == config("seals")["retention.bytes"] == "-1"
    assert config("seals")["message.timestamp.type"] == "LogAppendTime"
    prepare_topics(settings)


def test_three_replicas_need_two_in_sync():
    assert topic_config(Cluster("a:1"), "events", 3)["min.insync.replicas"] == "2"
    assert topic_config(Cluster("a:1"), "events", 1)["min.insync.replicas"] == "1"


def test_replication_that_the_cluster_cannot_give_is_refused(real_broker, kafka):
    with pytest.raises(Unavailable, match=r"cannot create topic .*replica"):
        ensure_topics(at(kafka, f"{kafka.kafka}?replication=3"))


def test_a_seals_topic_that_would_expire_is_refused(real_broker, kafka):
    admin = AdminClient({"bootstrap.servers": kafka.kafka})
    admin.create_topics([NewTopic(kafka.topic("seals"), 1, 1)])[kafka.topic("seals")].result()
    with pytest.raises(InputError, match=r"--add-config retention\.ms=-1,message\.timestamp\.type=LogAppend"):
        prepare_topics(kafka)


def test_runs_are_partitioned_as_java_would_and_policies_go_first_to_all(kafka):
    policy = signed_runs(KEY, [("policy", "policies: []")], trace_id=bytes(16))
    Publisher(kafka).runs(policy + [run for _ in range(50) for run in signed_runs(KEY)])
    messages = read_topic(kafka, "events")
    assert len(messages) == 54
    for message in messages:
        is_policy = wire.decode_run(message.value()).events[0].kind == "policy"
        assert is_policy == (message.offset() == 0)
        assert is_policy or message.partition() == (murmur2(message.key()) & 0x7FFFFFFF) % 4


def test_a_large_run_comes_back_whole_and_damaged_chunks_do_not(kafka):
    (run,) = signed_runs(KEY, [("thought", os.urandom(1_500_000).hex())])
    Publisher(kafka).runs([run])
    (message,) = read_topic(kafka, "events")
    with Reader(kafka) as reader:
        assert reader.whole_value(message.value(), message.headers()) == wire.encode_run(run)
        for offsets, cause in [([0, 1], "do not match"), ([0, 99], "never written"), ([], "no readable")]:
            with pytest.raises(InputError, match=cause):
                reader.whole_value(None, [(CHUNKS_HEADER, to_json({"offsets": offsets, "sha256": "00"}))])


def test_an_entry_too_large_for_one_record_is_refused(kafka):
    with pytest.raises(InputError, match="limited to 1000000 bytes"):
        Publisher(kafka).entries([Entry(b"x" * 1_000_000, "k", b"s")])


def test_a_reader_gets_exactly_the_range_asked_for(kafka):
    ensure_topics(kafka)
    producer = Producer({"bootstrap.servers": kafka.kafka})
    for number in range(5000):
        producer.produce(kafka.topic("seals"), str(number), partition=0)
    producer.flush()
    with Reader(kafka) as reader:
        assert reader.extents("seals")[0] == range(5000)
        assert reader.extents("absent") == []
        for wanted in (range(10, 4500), range(3), range(4999, 5000)):
            assert [int(m.value) for batch in reader.read("seals", 0, wanted) for m in batch] == list(wanted)


def test_a_broker_that_refuses_connections_is_reported_without_waiting(home, kafka):
    began = time.monotonic()
    with pytest.raises(Unavailable, match=r"Kafka at 127\.0\.0\.1:\d+: .*refused"):
        Publisher(at(kafka, f"127.0.0.1:{free_ports(1)[0]}")).runs(signed_runs(KEY))
    assert time.monotonic() - began < 20


@pytest.mark.parametrize("option", ["", "&sasl=scram-sha-256"])
def test_tls_and_scram_carry_records(real_broker, kafka, option):
    Publisher(at(kafka, real_broker.secure_url + option)).runs(signed_runs(KEY))
    assert len(read_topic(kafka, "events")) == 1


def test_a_wrong_password_or_unknown_certificate_is_named(real_broker, kafka):
    wrong_password = real_broker.secure_url.replace("execproof:", "execproof:x", 1)
    with pytest.raises(Unavailable, match="Authentication failed"):
        ensure_topics(at(kafka, wrong_password))
    with pytest.raises(Unavailable, match="certificate verify failed"):
        ensure_topics(at(kafka, real_broker.secure_url.partition("?")[0]))
