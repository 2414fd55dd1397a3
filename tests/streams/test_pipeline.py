import threading
import time
from copy import copy
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from evidence import rows
from msgspec.structs import replace

from execproof.schemas.entries import Entry, Erasure, Notice, Seal
from execproof.schemas.errors import EvidenceError, Unavailable
from execproof.schemas.events import IMPORTED, JSON, WHOLE, to_json
from execproof.schemas.keys import Keyring, SigningKey
from execproof.schemas.settings import load_settings
from execproof.sinks.store import Store
from execproof.spool.chain import Chain, sign_runs
from execproof.streams.access import StoreAccess
from execproof.streams.embedded import EmbeddedDriver
from execproof.streams.log import Sequencer, sign_entries

TRACE = b"t" * 16


def story(trace_id=TRACE, flags=0, user="u1"):
    """start, two thoughts, a notice that is a finding, end."""
    chain = Chain(trace_id, "agent")
    steps = [
        ("start", JSON, b"", b'{"user":{"id":"%b"}}' % user.encode()),
        ("thought", 0, b"", b"one"),
        ("thought", 0, b"", b"two"),
        ("notice", 0, b'{"finding":{"policy_id":"note","reason":"r"}}', b""),
        ("end", 0, b"", b""),
    ]
    return [
        chain.extend(10, kind, "", "", own | flags, detail, content) for kind, own, detail, content in steps
    ]


@pytest.fixture
def store(home):
    with StoreAccess.shared(load_settings()) as access, access.use() as opened:
        yield opened


@pytest.fixture
def sign(home):
    """Signs copies, which a test may then change."""
    return lambda events: sign_runs(map(copy, events), Keyring(home).writer_key())


def pipeline(store):
    return EmbeddedDriver(store.settings, store, lambda: None).pipeline


def violations():
    return [name for (name,) in rows("SELECT policy_id FROM violations ORDER BY seq")]


def test_a_replay_changes_nothing_even_for_a_new_worker(store, sign):
    events = story()
    first = pipeline(store)
    first.process(sign(events[:2]))
    first.process(sign(events[:2]) + sign(events[1:4]))
    pipeline(store).process(sign(events[:2]) + sign(events[2:]))
    pipeline(store).process(sign(events))
    assert rows("SELECT seq, user_id FROM events ORDER BY seq") == [(seq, "u1") for seq in range(5)]
    assert (violations(), store.log_size()) == (["execproof.note"], 1)


@pytest.mark.parametrize(
    "write", ["add_events", "add_traces", "add_violations", "add_log_rows", "mark_sealed", "add_checkpoint"]
)
@pytest.mark.parametrize("landed", [False, True])
def test_a_crash_at_any_write_is_made_good_by_the_replay(store, sign, monkeypatch, write, landed):
    real, events = getattr(Store, write), story()

    def crash(*arguments):
        if landed:
            real(*arguments)
        raise Unavailable("crash")

    with monkeypatch.context() as patch, pytest.raises(Unavailable):
        patch.setattr(Store, write, crash)
        pipeline(store).process(sign(events))
    pipeline(store).process(sign(events))
    assert rows("SELECT events, status FROM traces") == [(5, "complete")]
    assert rows("SELECT count() FROM events") == [(5,)]
    assert violations() == ["execproof.note"]
    assert store.latest_checkpoint().size == store.log_size()


def test_a_gap_is_a_finding_and_closes_when_the_run_arrives(store, sign):
    events, worker = story(), pipeline(store)
    worker.process(sign(events[:1]) + sign(events[2:]))
    assert rows("SELECT status FROM traces") == [("gap",)]
    worker.process(sign(events[1:2]))
    assert rows("SELECT events, status FROM traces") == [(5, "complete")]
    assert violations() == ["execproof.gap", "execproof.note"]


def test_a_fork_is_kept_and_reported_once(store, sign):
    events = story()
    rival = Chain(TRACE, "agent")
    rival.writer, rival.position, rival.head = events[0].writer, 1, events[1].previous
    fork = sign([rival.extend(10, "thought", "", "", 0, b"", b"other")])
    pipeline(store).process(sign(events) + fork)
    pipeline(store).process(fork)
    assert rows("SELECT events, status FROM traces") == [(6, "fork")]
    assert violations() == ["execproof.note", "execproof.fork"]


def test_bad_runs_are_rejected_while_good_ones_flow(store, sign, home):
    stranger, worker = SigningKey(b"s" * 32), pipeline(store)
    edited = sign(story(b"e" * 16))
    edited[0].events[1].content = b"edited"
    foreign = sign_runs(story(b"f" * 16), stranger)
    worker.process(edited + foreign + sign(story()))
    assert rows("SELECT trace_id FROM traces") == [(TRACE.hex(),)]
    reasons = [reason for (reason,) in rows("SELECT reason FROM rejected ORDER BY trace_id")]
    assert "signature" in reasons[0]
    assert "not enrolled" in reasons[1]
    Keyring(home).enroll(stranger.public)
    worker.process(foreign)
    assert rows("SELECT count() FROM traces") == [(2,)]


def test_a_second_import_of_a_trace_is_dropped_but_a_second_live_writer_is_not(store, sign):
    for _ in range(2):
        pipeline(store).process(sign(story(b"i" * 16, IMPORTED | WHOLE)) + sign(story(b"l" * 16)))
    assert rows("SELECT events FROM traces ORDER BY trace_id") == [(5,), (10,)]


def test_traces_past_the_cache_are_sealed_and_can_still_grow(store, sign):
    worker, stories = pipeline(store), [story(bytes([number]) * 16) for number in range(1, 30)]
    worker.capacity = 50
    worker.process([run for events in stories for run in sign(events[:2])])
    assert store.log_size() >= 25
    worker.process([run for events in stories for run in sign(events[2:])])
    assert rows("SELECT DISTINCT events, status, user_id FROM traces") == [(5, "complete", "u1")]


def test_an_idle_trace_is_sealed_as_unfinished(home, sign, monkeypatch):
    monkeypatch.setenv("EXECPROOF_IDLE_SECONDS", "0.001")
    with StoreAccess.shared(load_settings()) as access, access.use() as store:
        worker = pipeline(store)
        worker.process(sign(story()[:2]))
        assert store.value("SELECT status FROM traces") == "open"
        worker.tick()
        assert store.value("SELECT status FROM traces") == "unfinished"


def test_a_trace_that_never_rests_is_sealed_every_two_idle_periods(store, sign, monkeypatch):
    now = 1000
    clock = SimpleNamespace(monotonic=lambda: now, time_ns=time.time_ns)
    monkeypatch.setattr("execproof.streams.pipeline.time", clock)
    chain, worker, logged = Chain(TRACE, "agent"), pipeline(store), []
    for now in range(1000, 1180, 20):  # always within idle_seconds, which is 30
        worker.process(sign([chain.extend(10, "start" if now == 1000 else "thought", "", "", 0, b"", b"")]))
        worker.tick()
        logged.append(store.log_size())
    assert logged == [0, 0, 0, 1, 1, 1, 1, 2, 2]
    assert [row.entry.read().size for row in store.log_rows("kind = 'seal'")] == [4, 8]


def test_an_erased_users_late_trace_is_stored_blank_under_a_tombstone(store, sign, home):
    with StoreAccess.shared(store.settings) as access:
        access.log(Erasure((), Keyring(home).pseudonym("u1"), 0, 11))
    pipeline(store).process(sign(story()) + sign(story(b"o" * 16, user="u2")))
    assert rows("SELECT DISTINCT user_id, erased FROM events ORDER BY 1") == [("", True), ("u2", False)]
    assert store.log_rows("kind = 'erasure'")[1].entry.read().trace_ids == (TRACE.hex(),)


def test_an_erased_run_can_be_tried_again_after_a_crash(store, sign, monkeypatch):
    with StoreAccess.shared(store.settings) as access:
        access.log(Erasure((TRACE.hex(),), "", 0, 11))
    runs = sign(story())
    with monkeypatch.context() as patch, pytest.raises(Unavailable):
        patch.setattr(Store, "add_events", Mock(side_effect=Unavailable("crash")))
        pipeline(store).process(runs)
    pipeline(store).process(runs)
    assert rows("SELECT count(), min(erased) FROM events") == [(5, True)]
    assert (violations(), rows("SELECT id FROM rejected")) == (["execproof.note"], [])


def test_a_seal_counts_if_the_log_key_signed_it_in_whichever_process(store, home):
    key, seal = Keyring(home).log_key(), Seal("", 1, "", "", (), "1", (), False, 1)
    here, elsewhere, copied, strange = (replace(seal, trace_id=name) for name in "abcd")
    (own,) = sign_entries([here], key)
    entries = [own, Entry.sign(elsewhere, key), replace(own, statement=to_json(copied))]
    entries += sign_entries([strange], SigningKey(b"s" * 32))
    Sequencer(store.settings, store).append([(at, 1, entry) for at, entry in enumerate(entries)])
    assert [trace.trace_id for trace in store.traces("1")] == ["a", "b"]


def test_a_reader_loads_the_pipeline_only_if_the_store_is_behind(store, sign, monkeypatch):
    def catch_up():
        with StoreAccess.shared(store.settings) as access:
            access._driver = None
            access.catch_up()
            return access._driver is not None

    assert not catch_up()
    pipeline(store).process(sign(story()[:2]))
    assert (catch_up(), catch_up()) == (True, False)
    with monkeypatch.context() as patch, pytest.raises(Unavailable):
        patch.setattr(Store, "add_checkpoint", Mock(side_effect=Unavailable("crash")))
        pipeline(store).process(sign(story(b"o" * 16)))
    assert (catch_up(), catch_up()) == (True, False)
    assert store.latest_checkpoint().size == store.log_size() == 2


def test_a_rolled_back_log_is_not_extended(store, home):
    entry = Entry.sign(Notice("test", {}, 1), Keyring(home).log_key())
    Sequencer(store.settings, store).append([(0, 1, entry), (1, 1, entry)])
    Sequencer(store.settings, store).append([(2, 1, entry)])
    store.command("DELETE FROM log_rows WHERE idx = 2")
    store.command("DELETE FROM checkpoint_rows WHERE size = 3")
    with pytest.raises(EvidenceError, match="rolled back"):
        Sequencer(store.settings, store)


def test_a_command_gets_its_turn_while_another_process_follows_the_spool(home, cli):
    stop = threading.Event()
    with StoreAccess.shared(load_settings()) as access:
        access.catch_up()
        follower = threading.Thread(target=access.keep_up, args=[stop])
        follower.start()
        try:
            assert cli("query", "SELECT 7 AS n", "--format", "json").stdout.strip() == '[{"n": 7}]'
            with access.use() as store:
                assert store.value("SELECT count() FROM events") == 0
        finally:
            stop.set()
            follower.join()
