import os
import time
from datetime import UTC, datetime

import pytest
from confluent_kafka import TopicPartition
from confluent_kafka.admin import AdminClient
from in_process import command
from msgspec.structs import replace
from services.observing import wait_sealed
from services.processes import wait_until
from services.records import signed_runs

from execproof.audit.store_check import verify_store
from execproof.schemas.entries import Entry, Erasure
from execproof.schemas.keys import WRITER, Keyring, SigningKey
from execproof.schemas.publisher import Publisher
from execproof.schemas.reader import Reader
from execproof.sinks.store import Store
from execproof.streams.replay import replay_rejected

pytestmark = pytest.mark.kafka

POLICIES = """
policies:
  - {policy_id: tools, effect: ALLOW}
  - {policy_id: small, effect: ALERT, conditions: [action.params.amount < 10]}
"""
HEADERS = "SELECT trace_id, seq, writer, position, commitment, findings FROM event_rows FINAL ORDER BY 1, 2"
STEPS = [("start", "{}"), ("thought", "a secret"), ("action", '{"amount": 50}'), ("end", "")]


@pytest.mark.peers
def test_a_lost_store_is_rebuilt_and_expiry_is_reported(real_broker, cluster, start_worker, cli, tmp_path):
    keyring, publisher, late_key = Keyring(cluster.home), Publisher(cluster), SigningKey(os.urandom(32))
    key, shared_id, erased_id = keyring.writer_key(), os.urandom(16), os.urandom(16)
    (tmp_path / "audit.yaml").write_text(POLICIES)
    worker = start_worker("--policies", "audit.yaml")
    # The late key's writer is first in the topic, but second in the trace.
    publisher.runs(signed_runs(late_key, STEPS, shared_id) + signed_runs(key, STEPS, shared_id))
    publisher.runs(signed_runs(key, STEPS, erased_id) + signed_runs(SigningKey(bytes(32)), STEPS, erased_id))
    publisher.runs([run for _ in range(20) for run in signed_runs(key, STEPS)])
    store = wait_sealed(cluster, traces=22)
    keyring.enroll(late_key.public)
    assert replay_rejected(store, None)[0] == 1
    wait_sealed(cluster, traces=22, events=92)
    erasure = Erasure((erased_id.hex(),), "", 0, time.time_ns() // 1000)
    publisher.entries([Entry.sign(erasure, keyring.log_key())])
    wait_until(lambda: store.log_rows("kind = 'erasure'"), "the erasure to be logged")
    assert "stop the workers first" in command("rebuild", code=2).stderr
    assert worker.terminate() == 0
    (known,) = [each for each in keyring.known(WRITER) if each.id == late_key.id]
    keyring.save(replace(known, revoked=datetime.now(UTC)))
    assert late_key.id not in keyring.accepted_writers()

    before, checkpoint = store.select(HEADERS), store.latest_checkpoint()
    store.command(f"DROP DATABASE {store.name}")
    assert "run `execproof rebuild`" in cli("worker", code=1, timeout=120).stderr
    assert "Nothing has expired" in command("rebuild").stdout  # with no policies set any more
    store = Store(cluster)
    assert store.select(HEADERS) == before
    assert store.latest_checkpoint().note == checkpoint.note
    report = verify_store(store)
    assert (report.traces, report.violations) == (22, 23)
    assert store.select("SELECT trace_id FROM events WHERE erased") == [(erased_id.hex(),)] * 4
    assert store.select("SELECT trace_id, length(record) FROM rejected_rows FINAL") == [(erased_id.hex(), 0)]

    with Reader(cluster) as reader:
        partition, held = max(enumerate(reader.extents("events")), key=lambda pair: len(pair[1]))
    admin, topic = AdminClient({"bootstrap.servers": cluster.kafka}), cluster.topic("events")
    (deletion,) = admin.delete_records([TopicPartition(topic, partition, held.stop)]).values()
    deletion.result()
    expiry = f"Expired: the first {len(held)} records of {topic}/{partition}"
    assert expiry in command("rebuild").stdout  # as over a restored backup, nothing is missing
    assert store.select(HEADERS) == before
    store.command(f"DROP DATABASE {store.name}")
    incomplete = command("rebuild", code=3).stdout
    assert expiry in incomplete
    assert "sealed traces lack events" in incomplete
