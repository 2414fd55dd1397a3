import asyncio
import json
import os
import signal

import httpx
import pytest
from aiokafka.admin import AIOKafkaAdminClient
from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient
from in_process import command
from services.observing import endpoint, metrics, partitions_of, wait_ready, wait_sealed
from services.processes import wait_until
from services.records import WHOLE_TRACE, read_topic, signed_runs

from execproof.schemas import wire
from execproof.schemas.admin import Admin
from execproof.schemas.keys import Keyring, SigningKey
from execproof.schemas.publisher import Publisher
from execproof.schemas.reader import Reader
from execproof.schemas.topics import ensure_topics, worker_group

pytestmark = pytest.mark.kafka


async def committed_notes(settings):
    admin = AIOKafkaAdminClient(bootstrap_servers=settings.kafka)
    await admin.start()
    try:
        found = await admin.list_consumer_group_offsets(worker_group(settings))
    finally:
        await admin.close()
    return {offset.metadata for place, offset in found.items() if place.topic == settings.topic("events")}


def traces(key, count, steps=WHOLE_TRACE):
    return [run for _ in range(count) for run in signed_runs(key, steps)]


def test_bad_records_are_rejected_with_reasons_while_good_ones_flow(cluster, start_worker):
    keyring, stranger = Keyring(cluster.home), SigningKey(os.urandom(32))
    good, truncated, unsigned, altered, misrouted = traces(keyring.writer_key(), 5)
    unsigned.signature = bytes(64)
    altered.events[1].content = b"goodbye"
    foreign = signed_runs(stranger, per_run=1)
    ensure_topics(cluster)
    producer = Producer({"bootstrap.servers": cluster.kafka})
    for key, value in [
        ("k", b"garbage"),
        ("k", None),
        (truncated.events[0].trace_id.hex(), wire.encode_run(truncated)[:-20]),
        ("another key", wire.encode_run(misrouted)),
    ]:
        producer.produce(cluster.topic("events"), value, key)
    producer.produce(cluster.topic("seals"), b"no entry", partition=0)
    producer.flush()
    Publisher(cluster).runs([unsigned, altered, *foreign, good])
    worker = start_worker()

    store = wait_sealed(cluster, traces=1)
    wait_until(lambda: store.value("SELECT count() FROM rejected") == 10, "the rejections")
    listed = json.loads(command("rejected", "list", "--format", "json").stdout)
    causes = ["frame is missing", "no value", "truncated", "key is not its trace id", "signature", "enrolled"]
    assert [sum(cause in row["reason"] for row in listed) for cause in causes] == [1, 1, 1, 1, 2, 4]
    wait_until(lambda: metrics(worker)["execproof_rejections_total"] == 10, "the count")
    published = {wire.decode_rejection(message.value()).id for message in read_topic(cluster, "rejected")}
    assert published == {row["id"] for row in listed}
    assert store.log_size() == 2

    keyring.enroll(stranger.public)
    replay = command("rejected", "replay").stdout
    assert "Replayed 5 records" in replay
    assert "Still refused, 2: the signature" in replay
    wait_sealed(cluster, traces=3, events=12)
    assert store.value("SELECT count() FROM traces WHERE status = 'complete'") == 3
    assert store.value("SELECT count() FROM rejected") == 5
    assert "Dropped 5" in command("rejected", "drop", "--all").stdout
    assert "no rejected record has the id 'ab'" in command("rejected", "replay", "AB", code=2).stderr


@pytest.mark.peers
def test_many_megabytes_are_kept_whole_and_an_oversized_record_is_rejected(
    real_broker, cluster, start_worker
):
    key, text = Keyring(cluster.home).writer_key(), os.urandom(6 << 20).hex()
    ensure_topics(cluster)
    # It passes the broker's limit only because it is compressed.
    options = {"message.max.bytes": 200 << 20, "compression.type": "zstd"}
    producer = Producer({"bootstrap.servers": cluster.kafka} | options)
    producer.produce(cluster.topic("events"), bytes(129 << 20), "k")
    assert producer.flush(60) == 0
    steps = [("start", "{}"), ("thought", text), ("end", "")]
    Publisher(cluster).runs(signed_runs(key, steps, per_run=1) + signed_runs(SigningKey(bytes(32)), steps))
    start_worker()
    store = wait_sealed(cluster, traces=1, events=3)
    assert store.value("SELECT text FROM events WHERE kind = 'thought'") == text
    wait_until(lambda: store.value("SELECT count() FROM rejected") == 2, "the rejections")
    oversized, foreign = store.select("SELECT reason, length(record) FROM rejected_rows FINAL ORDER BY 2")
    assert "the limit is 134217728" in oversized[0]
    assert "not enrolled" in foreign[0]
    assert foreign[1] > len(text)


@pytest.mark.peers
def test_workers_share_partitions_and_sigterm_drains(real_broker, cluster, start_worker):
    key, publisher = Keyring(cluster.home).writer_key(), Publisher(cluster)
    first = start_worker(EXECPROOF_IDLE_SECONDS="1")
    second = start_worker(EXECPROOF_IDLE_SECONDS="1", EXECPROOF_KAFKA=real_broker.secure_url)
    wait_until(lambda: {len(partitions_of(each)) for each in (first, second)} == {2, 3}, "a shared group")
    assert endpoint(wait_ready(first)) != endpoint(wait_ready(second))
    assert httpx.get(f"{endpoint(first)}/health").is_success

    publisher.runs(traces(key, 100) + traces(key, 20, WHOLE_TRACE[:2]))
    store = wait_sealed(cluster, traces=120, events=440)
    assert store.value("SELECT count() FROM traces WHERE status = 'unfinished'") == 20
    counts = [metrics(each)["execproof_events_total"] for each in (first, second)]
    assert sum(counts) == 440
    assert all(counts)
    status = json.loads(command("status", "--format", "json").stdout)
    assert (status["workers"]["count"], status["store"]["events"], status["rejected"]["count"]) == (2, 440, 0)

    publisher.runs(traces(key, 500))
    assert first.terminate() == 0
    wait_until(lambda: store.value("SELECT count() FROM traces") == 620, "the takeover")
    assert second.terminate() == 0
    assert store.value("SELECT count() FROM traces WHERE status = 'open'") == 0
    with Reader(cluster) as reader:
        assert reader.committed("events", 4) == [held.stop for held in reader.extents("events")]
    # Without the zero byte, confluent-kafka reads past the note, and now and then takes it for another id.
    assert asyncio.run(committed_notes(cluster)) == {Admin(cluster).topic_id("events") + "\0"}
    for line in (first.output() + second.output()).splitlines():
        assert json.loads(line)["level"] in ("info", "warning")
    assert real_broker.password[:16] not in second.output()


@pytest.mark.peers
def test_a_topic_made_again_stops_the_worker_and_the_next_reads_all_of_it(real_broker, cluster, start_worker):
    key, topic = Keyring(cluster.home).writer_key(), cluster.topic("events")
    Publisher(cluster).runs(traces(key, 20))
    worker = start_worker(EXECPROOF_KAFKA=f"{cluster.kafka}?session_seconds=120")
    wait_sealed(cluster, traces=20)
    worker.popen.send_signal(signal.SIGSTOP)  # so that it wakes to a topic longer than its offsets
    admin = AdminClient({"bootstrap.servers": real_broker.address})
    admin.delete_topics([topic])[topic].result()
    wait_until(lambda: topic not in admin.list_topics(timeout=30).topics, "the deletion")
    Publisher(cluster).runs(traces(key, 100))
    worker.popen.send_signal(signal.SIGCONT)
    assert worker.popen.wait(120) == 1
    assert f"topic {topic} was deleted and created again" in worker.output()
    start_worker()
    wait_sealed(cluster, traces=120)


@pytest.mark.peers
def test_a_worker_with_another_home_refuses_to_start(cluster, start_worker, tmp_path):
    Publisher(cluster).runs(traces(Keyring(cluster.home).writer_key(), 1))
    start_worker()
    wait_sealed(cluster, traces=1)
    stranger = start_worker(EXECPROOF_HOME=str(tmp_path / "other"))
    assert stranger.popen.wait(120) == 2
    assert "same keys folder" in stranger.output()
