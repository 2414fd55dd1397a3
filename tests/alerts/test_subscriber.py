import asyncio
import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
from alerts.alerting import made_up, publish, refund
from in_process import command
from services.kafka import Broker
from services.processes import EXECPROOF, Process, free_ports, wait_until

from execproof.schemas.errors import InputError, Unavailable
from execproof.schemas.publisher import Outgoing, Publisher
from execproof.schemas.settings import load_settings
from execproof.streams import store_feed
from execproof.streams.subscriber import violations


def test_a_group_repeats_what_its_loop_did_not_finish_and_nothing_else(either):
    sent = publish(either, made_up(5))
    with pytest.raises(ZeroDivisionError), violations("billing") as subscription:
        for violation in subscription:
            assert 1 / (violation != sent[2])
    assert list(violations("billing", follow=False)) == sent[2:]
    later = publish(either, made_up(1))
    assert list(violations("billing", follow=False)) == later
    assert list(violations("another", follow=False)) == sent + later


def test_without_a_group_it_begins_now_or_at_since(either):
    old = publish(either, made_up(2))
    time.sleep(0.01)
    between = datetime.now(UTC)
    with violations() as subscription:
        new = publish(either, made_up(1))
        assert next(iter(subscription)) == new[0]
    assert list(violations(since=between, follow=False)) == new
    assert list(violations(since=timedelta(hours=1), follow=False)) == old + new


def test_async_loops_leave_the_event_loop_free(either):
    async def main():
        subscription = violations()
        first = asyncio.ensure_future(anext(aiter(subscription)))
        await asyncio.sleep(0.3)
        assert not first.done()
        sent = await asyncio.to_thread(publish, either, made_up(1))
        assert await first == sent[0]
        subscription.close()

    asyncio.run(main())


def test_one_member_of_a_group_gets_each_violation_and_the_next_takes_over(either):
    sent = publish(either, made_up(2))
    with violations("shared") as first:
        received = []
        while len(received) < 2:
            received += first.poll()
        first.commit()
        second = violations("shared")
        assert second.poll(0.3) == []
    later = publish(either, made_up(1))
    assert (received, next(iter(second))) == (sent, later[0])
    second.close()


def test_a_repeat_is_dropped(either):
    sent = publish(either, made_up(1))
    with violations(since=timedelta(hours=1)) as subscription:
        loop = iter(subscription)
        assert next(loop) == sent[0]
        later = publish(either, sent + made_up(1))
        assert next(loop) == later[1]


def test_closing_from_another_thread_ends_the_loop(embedded):
    subscription = violations()
    threading.Timer(0.2, subscription.close).start()
    assert list(subscription) == []


def test_embedded_it_stores_the_spool_itself_and_lets_other_commands_in(embedded, tmp_path, cli):
    with violations() as subscription:
        assert subscription.poll(0) == []
        refund(tmp_path, 100)
        trace_id = refund(tmp_path, 900)
        violation = next(loop := iter(subscription))
        counted = cli("query", "SELECT count() AS n FROM violations", "--format", "json", timeout=120)
        loop.close()
    assert (violation.trace_id, violation.policy_id, violation.blocked) == (trace_id, "refund_limit", True)
    assert (violation.user_id, violation.notify) == ("u1", ("alert_to_slack(#risk-channel)",))
    assert json.loads(counted.stdout) == [{"n": 1}]


def test_embedded_pages_split_one_insert_without_loss(embedded):
    sent = publish(embedded, made_up(store_feed.BATCH + 7, time=datetime.now(UTC)))
    assert list(violations(follow=False)) == sent


def test_embedded_a_clock_that_was_set_back_loses_nothing(embedded):
    place = {"stored": time.time_ns() // 1000 + 10**9}
    (embedded.home / "subscribers").mkdir(parents=True)
    (embedded.home / "subscribers/g.json").write_text(json.dumps({"version": 1, "place": place}))
    sent = publish(embedded, made_up(1))
    assert list(violations("g", follow=False)) == sent
    (embedded.home / "subscribers/g.json").write_text(json.dumps({"version": 2, "place": place}))
    with pytest.raises(InputError, match="format version 2"):
        list(violations("g", follow=False))


@pytest.mark.parametrize("name", ["", "../up", "a b", "x" * 101])
def test_a_bad_group_name_is_refused(home, name):
    with pytest.raises(InputError, match="group's name"):
        violations(name)


@pytest.mark.kafka
def test_on_kafka_garbage_is_passed_over_and_no_server_package_is_loaded(kafka):
    with closing(Publisher(kafka)) as publisher:
        publisher.send("violations", [Outgoing(None, b"garbage")])
    sent = publish(kafka, made_up(1))
    script = (
        "import sys, execproof; print(*[v.id for v in execproof.violations(follow=False)]);"
        "print({'chdb', 'clickhouse_connect', 'faust', 'aiokafka'} & sys.modules.keys())"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.split() == [sent[0].id, "set()"]
    assert "offset 0 is passed over" in done.stderr


def test_a_new_group_keeps_its_starting_place_though_it_handled_nothing(either):
    with violations("new", since=timedelta(0)) as subscription:
        sent = publish(either, made_up(1))
        assert wait_until(subscription.poll, "the violation") == sent
    time.sleep(0.01)
    assert list(violations("new", since=timedelta(0), follow=False)) == sent


@pytest.mark.peers
def test_a_kafka_outage_in_the_middle_of_a_subscription_is_waited_out(home, tmp_path, monkeypatch, caplog):
    (tmp_path / "kafka").mkdir()
    with Broker(tmp_path / "kafka") as broker, ThreadPoolExecutor() as pool:
        monkeypatch.setenv("EXECPROOF_KAFKA", broker.address)
        sent, received = publish(load_settings(), made_up(2)), ([], [])
        with violations("billing") as grouped, violations(since=timedelta(hours=1)) as alone:
            loops = [
                pool.submit(into.extend, each) for into, each in zip(received, (grouped, alone), strict=True)
            ]
            wait_until(lambda: received == (sent, sent), "the first violations")
            broker.kill()
            wait_until(lambda: "waiting for it" in caplog.text, "the outage to be noticed")
            broker.start()
            sent += publish(load_settings(), made_up(2))
            wait_until(lambda: received == (sent, sent) or any(loop.done() for loop in loops), "the rest")
        assert [loop.result() for loop in loops] == [None, None] and received == (sent, sent)


def test_kafka_being_down_at_the_start_is_said(home, monkeypatch):
    monkeypatch.setenv("EXECPROOF_KAFKA", f"127.0.0.1:{free_ports(1)[0]}")
    with pytest.raises(Unavailable, match=r"Kafka at 127\.0\.0\.1"):
        violations()


def test_watch_prints_violations_as_they_happen_and_stops_on_a_signal(home, tmp_path):
    watching = Process([EXECPROOF, "watch", "--policy", "refund_*"], tmp_path / "watch.log").start()
    try:
        watching.wait_until(lambda: "Watching" in watching.output(), "it started")
        trace_id = refund(tmp_path, 900, user="eve\x1b[2J")
        watching.wait_until(lambda: trace_id in watching.output(), "it printed the violation")
    finally:
        assert watching.terminate() == 0
    assert "blocked refund_limit  tool refund  agent support  user eve\\x1b[2J" in watching.output()


def test_watch_filters_limits_and_writes_json(embedded, cli):
    publish(embedded, made_up(1, agent="other"))
    sent = publish(embedded, made_up(3))
    done = cli("watch", "--group", "g", "--agent", "sup*", "--limit", "2", "--format", "JSON")
    assert [json.loads(line)["id"] for line in done.stdout.splitlines()] == [sent[0].id, sent[1].id]
    assert list(violations("g", follow=False)) == sent[2:]
    assert "--since is a time" in command("watch", "--since", "soon", code=2).stderr
