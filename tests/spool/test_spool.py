import errno
import multiprocessing
import os
import time

import pytest

from execproof.schemas.errors import EvidenceError, InputError
from execproof.schemas.events import MAX_RUN_BYTES
from execproof.schemas.keys import SigningKey
from execproof.schemas.wire import decode_run, encode_run
from execproof.spool import frames, writer
from execproof.spool.chain import Chain
from execproof.spool.reader import SpoolReader
from execproof.spool.writer import SpoolWriter
from execproof.streams.core import check_run

KEY = SigningKey(bytes(32))
KEYS = {KEY.id: KEY.public}


@pytest.fixture
def spool(tmp_path):
    opened = SpoolWriter(tmp_path, KEY, lambda: None)
    yield opened
    opened.abandon()


def write(spool, chain, *texts):
    for text in texts:
        spool.append(chain, (1, "thought", "", "", 0, b"", text.encode()))


def drain(folder, done=True):
    runs, damage = [], []
    for batch in SpoolReader(folder, KEY).batches():
        runs += batch.runs
        damage += batch.damage
        if done:
            batch.done()
    for run in runs:
        check_run(run, KEYS)
    return runs, damage


def texts(runs):
    return [event.content.decode() for run in runs for event in run.events]


def segment(folder):
    (path,) = folder.glob("*.wal")
    return path


def test_a_living_writers_events_are_read_once_signed_and_only_once(spool, tmp_path):
    one, two = Chain(b"1" * 16, "a"), Chain(b"2" * 16, "a")
    write(spool, one, "a")
    write(spool, two, "b")
    write(spool, one, "c")
    assert drain(tmp_path) == ([], [])
    spool.sign()
    write(spool, one, "d")
    assert [texts([run]) for run in drain(tmp_path, done=False)[0]] == [["a", "c"], ["b"]]
    assert texts(drain(tmp_path)[0]) == ["a", "c", "b"]
    spool.sign(close=True)
    (run,), _ = drain(tmp_path)
    assert (texts([run]), run.recovered) == (["d"], False)
    assert not list(tmp_path.glob("*.wal"))


@pytest.mark.parametrize("since", ["nothing", "an event", "a signature"])
def test_a_signature_made_ahead_is_used_only_for_its_own_run(spool, tmp_path, since):
    chain = Chain(b"1" * 16, "a")
    write(spool, chain, "a")
    if since == "a signature":
        spool.sign()
        write(spool, Chain(b"2" * 16, "a"), "other")
    write(spool, chain, "b")
    spool.sign_ahead(chain)
    if since == "an event":
        write(spool, chain, "c")
    spool.sign()
    expected = {"nothing": ["a", "b"], "an event": ["a", "b", "c"], "a signature": ["a", "other", "b"]}
    assert texts(drain(tmp_path)[0]) == expected[since]


def test_a_dead_writers_tail_is_recovered_whatever_byte_it_died_at(spool, tmp_path):
    chain = Chain(b"1" * 16, "a")
    sizes = []
    for text in "ab":
        write(spool, chain, text)
        sizes.append(segment(tmp_path).stat().st_size)
    spool.sign()
    signed = segment(tmp_path).stat().st_size
    write(spool, chain, "c")
    spool.abandon()
    path = segment(tmp_path)
    whole = path.read_bytes()
    sizes.append(len(whole))
    for cut in range(len(whole) + 1):
        path.write_bytes(whole[:cut])
        runs, damage = drain(tmp_path)
        assert texts(runs) == list("abc"[: sum(size <= cut for size in sizes)])
        assert [run.recovered for run in runs][:1] == [cut < signed] * bool(runs)
        assert not damage


def test_damage_is_reported_and_costs_only_the_damaged_event(spool, tmp_path):
    write(spool, Chain(b"1" * 16, "a"), "first", "second", "third")
    spool.sign(close=True)
    path = segment(tmp_path)
    path.write_bytes(path.read_bytes().replace(b"second", b"sekond"))
    runs, (damage,) = drain(tmp_path)
    assert texts(runs) == ["first", "third"]
    assert all(run.recovered for run in runs)
    assert b"sekond" in damage.record


def test_a_full_disk_leaves_the_chain_and_the_file_as_they_were(spool, tmp_path, monkeypatch):
    chain = Chain(b"1" * 16, "a")
    write(spool, chain, "a")
    real, calls = os.write, []

    def fills_up(file, data):
        calls.append(data)
        if len(calls) > 1:
            raise OSError(errno.ENOSPC, "full")
        return real(file, data[:20])

    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr(os, "write", fills_up)
        write(spool, chain, "lost")
    write(spool, chain, "b")
    spool.sign(close=True)
    (run,), damage = drain(tmp_path)
    assert (texts([run]), damage) == (["a", "b"], [])


def test_runs_and_segments_stay_bounded_and_in_order(spool, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SEGMENT_BYTES", 1 << 20)
    chain = Chain(b"1" * 16, "a")
    for number in range(40):
        write(spool, chain, f"{number:>100000}")
        if number % 8 == 7:
            spool.sign()
    assert len(list(tmp_path.glob("*.wal"))) > 1
    runs, _ = drain(tmp_path)
    assert list(map(int, texts(runs))) == list(range(40))
    assert max(len(encode_run(run)) for run in runs) <= MAX_RUN_BYTES


def test_scrub_overwrites_only_what_was_read(spool, tmp_path):
    chain = Chain(b"1" * 16, "a")
    write(spool, chain, "private")
    spool.sign()
    drain(tmp_path)
    write(spool, chain, "pending")
    SpoolReader(tmp_path, KEY).scrub()
    assert b"private" not in segment(tmp_path).read_bytes()
    spool.sign()
    assert texts(drain(tmp_path)[0]) == ["pending"]


def test_one_reader_has_the_turn_and_its_forked_child_does_not_keep_it(spool, tmp_path):
    write(spool, Chain(b"1" * 16, "a"), "a")
    spool.sign()
    reading = SpoolReader(tmp_path, KEY).batches()
    next(reading)
    assert drain(tmp_path) == ([], [])
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
    child.start()
    try:
        reading.close()
        assert texts(next(SpoolReader(tmp_path, KEY).batches(wait=30)).runs) == ["a"]
    finally:
        child.kill()


def test_a_newer_format_is_refused_and_kept(tmp_path):
    (tmp_path / "x.wal").write_bytes(frames.HEADER.pack(b"EXPWAL02", 16))
    with pytest.raises(InputError, match="format 02"):
        drain(tmp_path)
    assert segment(tmp_path).exists()


def test_a_record_verifies_alone_and_no_byte_of_it_can_change(spool, tmp_path):
    parts = 7, "action", "refund", "ALLOW", 4, b'{"id":"1"}', b'{"amount":9}'
    spool.append(Chain(b"1" * 16, "agent"), parts)
    spool.sign()
    record = encode_run(drain(tmp_path)[0][0])
    assert len(check_run(decode_run(record), KEYS)) == 1
    for at in [0, *range(5, len(record))]:  # bytes 1 to 4 are the registry's id
        changed = bytearray(record)
        changed[at] ^= 1
        with pytest.raises((InputError, EvidenceError)):
            check_run(decode_run(bytes(changed)), KEYS)
