import os
import time
from dataclasses import replace

import cramjam
import lz4.block
import pytest
import redis
from services.observing import wait_sealed
from services.processes import wait_until
from services.valkey import start_valkey
from shop_site import new_chain, open_site, run

from execproof.audit import erasure
from execproof.commands.services import duties
from execproof.policies.step import Step
from execproof.producers.adapters.claude_code import Hook, HookInput
from execproof.schemas.errors import EvidenceError, InputError
from execproof.schemas.findings import Rejection
from execproof.schemas.keys import SigningKey
from execproof.sinks.store import Store

USER, WORDS = "zq-forgotten-7731", "my address is 14 Quillfeather Lane"
SECRETS = (USER.encode(), b"Quillfeather")
CODECS = {0x82: lz4.block.decompress, 0x90: lambda block, _: bytes(cramjam.zstd.decompress(block))}
DAY = 86_400 * 10**6


def readable_bytes(path):
    """The file, and what it unpacks to if it is made of ClickHouse's compressed blocks."""
    data = path.read_bytes()
    yield data
    at = 0
    while at + 25 <= len(data):
        size, plain = (int.from_bytes(data[at + start : at + start + 4], "little") for start in (17, 21))
        if size < 9 or at + 16 + size > len(data):
            return
        if codec := CODECS.get(data[at + 16]):
            yield codec(data[at + 25 : at + 16 + size], plain)
        at += 16 + size


def files_with(folder, *secrets):
    found = set()
    for parent, _, names in os.walk(folder):
        for path in (folder / parent / name for name in names):
            try:
                if any(secret in data for data in readable_bytes(path) for secret in secrets):
                    found.add(path)
            except FileNotFoundError:  # merged away meanwhile
                continue
    return found


def test_a_user_is_in_no_file_afterwards_and_every_proof_holds(site, home):
    mine, other = [site.converse(USER, WORDS) for _ in range(2)], site.converse("bob", "Keep Marmalade")
    earlier = site.export(mine[0])
    start = ("start", {"user": {"id": USER}})
    refused = site.write(new_chain(), start, ("instruction", WORDS), key=SigningKey(bytes(32)))
    kept = site.write(new_chain(), ("start", {"user": {"id": "carl"}}), key=SigningKey(bytes(32)))
    site.ingest([*refused, *kept, Rejection.of("damage", "spool", f'x{{"id":"{USER}"}}'.encode())])
    site.converse(USER, WORDS, store=False)
    assert {path.relative_to(home).parts[0] for path in files_with(home, b"Quillfeather")} == {
        "clickhouse",
        "spool",
    }
    Hook(site.guard, HookInput("UserPromptSubmit", "a coding session", prompt=WORDS), USER).answer()
    site.guard.flush()
    assert set(mine) < set(run("erase", "--user", USER, "--dry-run").split())

    assert "Erased 5 traces and 1 counter" in run("erase", "--user", USER)
    assert files_with(home, *SECRETS) == set()
    assert files_with(home / "clickhouse", b"Marmalade")
    assert site.store.value("SELECT count() FROM rejected_rows FINAL WHERE record != ''") == 1
    assert "24 bodies, under 1 logged erasure" in run("verify")
    before, after = (site.check(bundle).traces[0] for bundle in (earlier, site.export(mine[0])))
    assert (after.seal, after.erased) == (before.seal, 7)
    assert site.check(site.export(other)).traces[0].erased == 0
    assert site.store.value("SELECT count() FROM violations") == 4

    again = site.converse(USER, "I am back")
    assert site.check(site.export(again)).traces[0].erased == 0
    assert site.verify().unerased == 0


def test_a_shared_counter_may_begin_again_only_after_an_erasure(site):
    site.converse(USER)
    site.claim_refund(100)
    erasure.erase_user(site.store, USER)
    site.claim_refund(100)
    assert site.verify().totals == 2
    site.claim_refund(100)
    with pytest.raises(EvidenceError, match="one ordinal"):
        site.verify()


def test_a_user_leaves_redis_and_starts_afresh(home, tmp_path, monkeypatch):
    (folder := tmp_path / "valkey").mkdir()
    server = start_valkey(folder)
    monkeypatch.setenv("EXECPROOF_STATE", server.url)
    try:
        with open_site(tmp_path) as site, redis.Redis.from_url(server.url) as client:

            def hold(user, words):
                site.converse(user)
                step = Step("action", "close", context={"user": {"id": user}})
                return site.guard.approvals.request(step, {"why": words}, ["closing"], "", 600).id

            def held():
                client.config_set("rdbcompression", "no")
                return {key: client.dump(key) for key in client.scan_iter()}

            kept, before = hold("bob", "Marmalade"), held()
            hold(USER, WORDS)
            assert b"Quillfeather" in b"".join(held().values())
            assert "Erased 1 trace and 2 counters and approvals" in run("erase", "--user", USER)
            after = held()
            assert after.keys() == before.keys()
            assert not any(secret in b"".join([*after, *after.values()]) for secret in SECRETS)
            assert [one.id for one in site.guard.approvals.pending()] == [kept]
            site.converse(USER)
            assert site.verify().totals == 4
    finally:
        server.kill()


def test_late_and_replayed_events_are_erased_on_arrival(site, home):
    known, travelling = new_chain(), new_chain()
    steps = [("start", {"user": {"id": USER}}), ("instruction", WORDS)]
    stored, on_its_way = site.write(known, *steps), site.write(travelling, *steps)
    site.ingest(stored)
    erasure.erase_user(site.store, USER)
    site.ingest([*stored, *on_its_way, *site.write(known, ("answer", WORDS), ("end", ""))])
    assert files_with(home, *SECRETS) == set()
    assert site.verify().erased == 6


def test_an_erasure_cut_short_at_any_step_verifies_and_can_be_completed(site, home, monkeypatch):
    mutate = erasure._mutate
    site.converse(USER, WORDS)
    for done in (0, 1, 1, 1):  # so it stops before each of the four tables' changes in turn
        steps = iter([mutate] * done)
        with monkeypatch.context() as patch, pytest.raises(StopIteration):
            patch.setattr(erasure, "_mutate", lambda *a, steps=steps, **k: next(steps)(*a, **k))
            erasure.erase_user(site.store, USER)
        assert "erase --resume" in run("verify")
    run("erase", "--resume")
    assert files_with(home, *SECRETS) == set()
    assert (site.verify().unerased, site.verify().erased) == (0, 7)


def test_an_erasure_ends_though_its_user_keeps_working(site, monkeypatch):
    site.converse(USER)
    meanwhile = iter(range(2))
    monkeypatch.setattr(erasure, "_let_workers_read", lambda _: (next(meanwhile), site.converse(USER)))
    assert erasure.erase_user(site.store, USER).traces == 2
    assert (site.verify().traces, site.verify().erased) == (3, 14)


def test_an_erasure_that_overtakes_a_check_is_no_tampering(site, monkeypatch):
    site.converse(USER, WORDS)
    event_pages = site.store.event_pages

    def erase_first(*arguments):
        monkeypatch.setattr(site.store, "event_pages", event_pages)
        erasure.erase_user(site.store, USER)
        return event_pages(*arguments)

    monkeypatch.setattr(site.store, "event_pages", erase_first)
    assert site.verify().erased == 7


def test_retention_takes_old_bodies_and_leaves_a_living_trace_findable(site, home, monkeypatch):
    old, living, long_ago = new_chain(), new_chain(), time.time_ns() // 1000 - 40 * DAY
    runs = site.write(old, ("start", {"user": {"id": "gone-4410"}}), ("answer", "Ancient"), at=long_ago)
    runs += site.write(living, ("start", {"user": {"id": USER}}), ("answer", "Ancient"), at=long_ago)
    runs += site.write(second := new_chain(), ("start", {}), at=long_ago) + site.write(second, ("end", ""))
    site.ingest(runs + site.write(living, ("instruction", WORDS)))
    monkeypatch.setattr("execproof.sinks.store.IDS_A_QUERY", 1)
    site.converse("bob")
    with pytest.raises(InputError, match="retention_days"):
        run("erase", "--expired")
    erasure.Retention(site.settings).run_once()
    assert site.verify().erasures == 0

    with monkeypatch.context() as patch:
        patch.setattr(site.access, "settings", settings := replace(site.settings, retention_days=30))
        patch.setattr(site.store, "settings", settings)
        patch.setenv("EXECPROOF_RETENTION_DAYS", "30")
        with duties(site.access):
            wait_until(lambda: not files_with(home, b"Ancient"), "the old bodies were gone")
        assert "Erased 0 bodies" in run("erase", "--expired")
    assert files_with(home, b"Ancient", b"gone-4410") == set()
    report = site.verify()
    assert (report.erasures, report.erased, report.unerased) == (1, 3, 0)
    assert site.check(site.export(living.trace_id.hex())).traces[0].erased == 1
    assert erasure.erase_user(site.store, USER).traces == 1
    assert files_with(home, *SECRETS) == set()


@pytest.mark.parametrize(
    "words", [(), ("--user", ""), ("--user", "a", "--resume"), ("--resume", "--dry-run")]
)
def test_an_unclear_request_is_refused(home, words):
    with pytest.raises(InputError):
        run("erase", *words)


@pytest.mark.kafka
def test_in_a_cluster_a_replay_from_kafka_brings_nothing_back(cluster, start_worker, cli, tmp_path):
    worker = start_worker()
    with open_site(tmp_path) as site:
        mine, _ = site.converse(USER, WORDS), site.converse("bob")
        wait_sealed(cluster, 2).close()
        assert "Kafka keeps its own copy" in run("erase", "--user", USER)
        assert site.verify().erased == 7
        assert len(site.check(run("export", "--from", "2020-01-01")).traces) == 2
        run("keys", "rotate", "log")
        run("keys", "revoke", site.trust().keys[1].id)
        site.check(site.export(mine))
        assert files_with(cluster.home, *SECRETS) == set()
    worker.terminate()
    rebuilt = replace(cluster, database=f"{cluster.database}_again")
    cli("rebuild", env={"EXECPROOF_DATABASE": rebuilt.database})
    store = Store(rebuilt)
    try:
        everything = repr(store.select("SELECT * FROM event_rows")) + repr(
            store.select("FROM traces SELECT *")
        )
        assert "bob" in everything
        assert not any(secret.decode() in everything for secret in SECRETS)
        assert "7 bodies" in cli("verify", env={"EXECPROOF_DATABASE": rebuilt.database}).stdout
    finally:
        store.command(f"DROP DATABASE {rebuilt.database}")
