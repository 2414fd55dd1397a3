import os
import socket
import subprocess
import sys
import time

import pytest
from in_process import command
from services.processes import free_ports, wait_until
from services.records import read_topic

from execproof.schemas.findings import Rejection
from execproof.schemas.reader import Reader
from execproof.schemas.wire import decode_run
from execproof.streams.arrivals import read_runs

pytestmark = pytest.mark.kafka

AGENT = """
import os, sys, time
from execproof import Guard
guard = Guard(policies=None, agent="tester")

@guard.tool
def note(text):
    if text == "die":
        os.kill(os.getpid(), 9)
"""


def run_agent(script, **variables):
    agent = [sys.executable, "-c", AGENT + script]
    return subprocess.run(agent, env=os.environ | variables, capture_output=True, text=True, timeout=120)


def shipped(settings):
    runs = [decode_run(message.value()) for message in read_topic(settings, "events")]
    return [
        (event.value()["text"], run.recovered)
        for run in runs
        for event in run.events
        if event.kind == "action"
    ]


def spooled(settings):
    return list((settings.home / "spool").glob("*-*"))


def nowhere():
    return f"127.0.0.1:{free_ports(1)[0]}"


def test_a_normal_exit_ships_everything(kafka):
    agent = run_agent("note('a'); guard.flush(); note('b'); print('pydantic' in sys.modules)")
    assert (agent.returncode, agent.stdout, agent.stderr) == (0, "False\n", "")
    assert sorted(shipped(kafka)) == [("a", False), ("b", False)]
    assert not spooled(kafka)


def test_without_kafka_an_agent_exits_promptly_and_its_events_arrive_later(kafka, cli):
    script = "for n in range(200): note(str(n))\nprint(time.time())"
    agent = run_agent(script, EXECPROOF_KAFKA=nowhere())
    assert time.time() - float(agent.stdout) < 10
    assert agent.returncode == 0
    assert agent.stderr.count("keeps events in its spool") == 1
    assert "refused" in cli("ship", code=3, env={"EXECPROOF_KAFKA": nowhere()}).stderr
    assert spooled(kafka)

    assert "0 bytes are left" in command("ship", "--force").stdout
    assert sorted(shipped(kafka)) == sorted((str(n), False) for n in range(200))


def test_a_broker_that_never_answers_does_not_hold_the_exit(home):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        agent = run_agent(
            "note('a'); print(time.time())", EXECPROOF_KAFKA=f"127.0.0.1:{silent.getsockname()[1]}"
        )
    assert agent.returncode == 0
    assert time.time() - float(agent.stdout) < 20
    assert list((home / "spool").glob("*-*"))


def test_a_damaged_spool_is_shipped_as_a_rejection_with_the_rest(kafka):
    run_agent("note('first'); note('second')", EXECPROOF_KAFKA=nowhere())
    (segment,) = spooled(kafka)
    segment.write_bytes(segment.read_bytes().replace(b"first", b"fir5t"))
    command("ship")
    with Reader(kafka) as reader:
        held = dict(enumerate(reader.extents("events")))
        fetched = {
            n: [record for batch in reader.read("events", n, held[n]) for record in batch] for n in held
        }
        (arrivals,) = read_runs(reader, "events", fetched)
    (damage,) = [each.item for each in arrivals if isinstance(each.item, Rejection)]
    assert f"spool is damaged at {segment.name}" in damage.reason
    assert b"fir5t" in damage.record
    assert any(b"second" in each.record.value for each in arrivals)


def test_the_next_agent_ships_a_killed_one_and_its_torn_write(kafka):
    assert run_agent("note('die')", EXECPROOF_KAFKA=nowhere()).returncode == -9
    with spooled(kafka)[0].open("ab") as segment:
        segment.write(b"\x00\x01\x02")
    run_agent("note('next')")
    assert [text for text, _ in sorted(shipped(kafka))] == ["die", "next"]
    assert not spooled(kafka)


def test_forked_children_ship_their_own_events_and_exit(kafka):
    script = """
note("before"); guard.flush()
for n in range(3):
    if not os.fork():
        note(f"child {n}")
        sys.exit()
assert [os.wait()[1] for _ in range(3)] == [0, 0, 0]
note("after")
"""
    agent = run_agent(script)
    assert agent.returncode == 0, agent.stderr
    assert {text for text, _ in shipped(kafka)} == {"before", "after", "child 0", "child 1", "child 2"}


def test_a_following_shipper_picks_up_what_appears_later(kafka):
    sidecar = subprocess.Popen(["execproof", "ship", "--follow"])
    try:
        run_agent("note('late')", EXECPROOF_KAFKA=nowhere())
        wait_until(lambda: not spooled(kafka), "the spool to empty")
    finally:
        sidecar.terminate()
    assert sidecar.wait(60) == 0
    assert shipped(kafka) == [("late", False)]


def test_ship_without_the_setting_says_what_is_missing(home):
    assert "set EXECPROOF_KAFKA" in command("ship", code=2).stderr
