"""No container engine runs these: the compose file is validated, and its parts are run without one."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from services.clickhouse import Front
from services.kafka import JAVA, fetch_jars, mock_notice
from services.observing import wait_sealed
from services.processes import EXECPROOF, Process, free_ports

from execproof.schemas.errors import Unavailable
from execproof.schemas.settings import load_settings
from execproof.schemas.topics import ensure_topics

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.peers

PROBE = """
import os, sys, clickhouse_connect
from confluent_kafka import Producer
print(len(Producer({"bootstrap.servers": os.environ["EXECPROOF_KAFKA"]}).list_topics(timeout=60).brokers))
print(clickhouse_connect.get_client(dsn=os.environ["EXECPROOF_CLICKHOUSE"]).command("SELECT 6 * 7"))
print(os.environ["EXECPROOF_HOME"])
sys.exit(7)
"""


def services():
    command = ["docker-compose", "--file", ROOT / "docker-compose.yml", "config", "--format", "json"]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)["services"]


def test_every_lasting_service_is_checked_and_listens_on_loopback_only():
    lasting = {name: service for name, service in services().items() if name != "setup"}
    assert lasting.keys() == {"kafka", "clickhouse", "worker", "dashboard", "agent"}
    assert all(service["healthcheck"]["test"] and service["volumes"] for service in lasting.values())
    ports = [port for service in lasting.values() for port in service.get("ports", ())]
    assert [port["host_ip"] for port in ports] == ["127.0.0.1"] * 3


def test_the_services_work_together_outside_their_containers(home, tmp_path, monkeypatch):
    if notice := mock_notice():
        pytest.skip(f"needs Apache Kafka itself: {notice}")
    monkeypatch.delenv("EXECPROOF_HOME")
    ports = dict(zip(("9092", "9093", "9094", "19092"), free_ports(4), strict=True))
    first_start = [
        sys.executable,
        ROOT / "deploy" / "first_start.py",
        tmp_path,
        f"127.0.0.1:{ports['9092']}",
        "unused",
    ]
    for _ in range(2):
        subprocess.run(first_start, check=True)
    assert "clickhouse" not in (tmp_path / "agent" / "execproof.toml").read_text()

    properties = (ROOT / "deploy" / "kafka.properties").read_text()
    properties = re.sub(r"(kafka|127\.0\.0\.1)?:(\d{4,5})", lambda m: f"127.0.0.1:{ports[m[2]]}", properties)
    (tmp_path / "kafka.properties").write_text(properties.replace("/var/lib/kafka", str(tmp_path)))
    java = f"{' '.join(JAVA)} -cp '{fetch_jars()}/*'"
    script = services()["kafka"]["command"][-1].replace("$$", "$")
    for inside, here in {
        "/opt/kafka/bin/kafka-storage.sh": f"{java} kafka.tools.StorageTool",
        "/opt/kafka/bin/kafka-server-start.sh": f"{java} kafka.Kafka",
        "/deploy/": f"{tmp_path}/",
        "/secret/": f"{tmp_path}/kafka/",
    }.items():
        script = script.replace(inside, here)
    kafka = Process(["bash", "-ec", script], tmp_path / "kafka.log")
    worker = Process([EXECPROOF, "worker"], tmp_path / "worker.log")
    with Front(tmp_path / "front") as clickhouse:
        try:
            monkeypatch.chdir(tmp_path / "worker")
            monkeypatch.setenv("EXECPROOF_CLICKHOUSE", clickhouse.url)
            monkeypatch.setenv("EXECPROOF_STATE", str(tmp_path / "state.db"))
            worker.start().wait_until(lambda: "Kafka at" in worker.output(), "it missed Kafka")
            kafka.start()
            worker.wait_until(lambda: "assigned" in worker.output(), "it found Kafka")
            subprocess.run([sys.executable, ROOT / "deploy" / "agent.py"], cwd=tmp_path / "agent", check=True)
            store = wait_sealed(load_settings(), traces=2)
            assert store.select("SELECT policy_id, blocked FROM violations") == [("refund_limit", True)]
            with pytest.raises(Unavailable):
                ensure_topics(load_settings(kafka=f"kafka://execproof:guess@127.0.0.1:{ports['19092']}"))
        finally:
            worker.kill()
            kafka.kill()


@pytest.mark.parametrize("java", [True, False])
def test_the_stack_runs_a_command_and_cleans_up(home, tmp_path, java):
    variables = {name: value for name, value in os.environ.items() if name not in ("EXECPROOF_HOME", "CI")}
    if not java:
        (tmp_path / "openssl").symlink_to(subprocess.getoutput("command -v openssl"))
        variables["PATH"] = str(tmp_path)
    command = [sys.executable, ROOT / "tests" / "stack.py", "--", "python", "-c", PROBE]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    brokers, answer, fresh_home = done.stdout.split()
    assert (done.returncode, brokers, answer) == (7, "1", "42")
    assert not Path(fresh_home).parent.exists()
    if not java:
        assert "mock cluster stands in" in done.stderr
        insisting = subprocess.run(command, env=variables | {"CI": "true"}, capture_output=True, text=True)
        assert (insisting.returncode, insisting.stdout) == (3, "")
