from services.records import signed_runs

from execproof.schemas.keys import Keyring, SigningKey
from execproof.sinks.store import Store
from execproof.streams.embedded import EmbeddedDriver
from execproof.streams.replay import replay_rejected


def test_without_kafka_a_replay_goes_straight_to_the_store_in_the_writers_order(served):
    store, key = Store(served), SigningKey(bytes(32))
    EmbeddedDriver(served, store, lambda: None).pipeline.process(signed_runs(key, per_run=1)[::-1])
    assert replay_rejected(store, None) == (0, {f"key {key.id!r} is not enrolled": 4})
    Keyring(served.home).enroll(key.public)
    assert replay_rejected(store, None) == (4, {})
    assert store.select("SELECT events, status FROM traces") == [(4, "complete")]
    assert store.value("SELECT count() FROM rejected") == 0
