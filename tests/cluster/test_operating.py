import json
import os
import re
import subprocess
import sys
from http import HTTPStatus

import httpx
import pytest
from manual import ROOT, commands
from services.clickhouse import Front
from services.observing import endpoint, wait_ready
from services.processes import EXECPROOF, Process, free_ports, wait_until

from execproof.audit.status import check_all
from execproof.schemas.errors import InputError
from execproof.schemas.kafka import Cluster, Options
from execproof.schemas.settings import load_settings
from execproof.schemas.topics import TOPICS
from execproof.streams.health import Health

DEPLOY = ROOT / "deploy"


@pytest.mark.peers
def test_without_kafka_a_worker_follows_the_spool(home, tmp_path, cli):
    worker = Process([EXECPROOF, "worker", "--log-format", "text"], tmp_path / "worker.log").start()
    try:
        wait_ready(worker)
        subprocess.run([sys.executable, DEPLOY / "agent.py"], check=True)
        wait_until(lambda: not list((home / "spool").glob("*-*")), "the spool to empty")
        assert worker.terminate() == 0
    finally:
        worker.kill()
    assert re.search(r"store +ok +.*embedded: \d+ events in 2 traces, 0 not yet", cli("status").stdout)


@pytest.mark.kafka
@pytest.mark.peers
def test_a_worker_may_start_before_its_store(kafka, tmp_path):
    clickhouse = Front(tmp_path / "clickhouse")
    variables = os.environ | {"EXECPROOF_CLICKHOUSE": clickhouse.url}
    worker = Process([EXECPROOF, "worker"], tmp_path / "worker.log", variables).start()
    try:
        worker.wait_until(lambda: "ClickHouse" in worker.output(), "it missed ClickHouse")
        assert httpx.get(f"{endpoint(worker)}/health").status_code == 200
        assert httpx.get(f"{endpoint(worker)}/ready").status_code == 503
        with clickhouse:
            wait_ready(worker)
        assert worker.terminate() == 0
    finally:
        worker.kill()


def test_status_names_each_part_that_is_down(home, cli):
    kafka, clickhouse = free_ports(2)
    env = {
        "EXECPROOF_KAFKA": f"127.0.0.1:{kafka}",
        "EXECPROOF_CLICKHOUSE": f"http://u:hunter2@127.0.0.1:{clickhouse}",
    }
    done = cli("status", "--format", "json", env=env, code=3)
    states = {name: check["state"] for name, check in json.loads(done.stdout).items()}
    assert [states[name] for name in ("spool", "kafka", "store", "anchors")] == [
        "ok",
        "down",
        "down",
        "warning",
    ]
    assert "hunter2" not in done.stdout + done.stderr


@pytest.mark.kafka
def test_status_shows_the_lag_with_no_worker_running(real_broker, cluster):
    subprocess.run([sys.executable, DEPLOY / "agent.py"], check=True)
    checks = {check.name: check for check in check_all(cluster)}
    assert checks["lag"].figures["events"] >= 6  # the policy in four partitions, and two traces
    assert "the oldest came" in checks["lag"].detail
    assert (checks["workers"].state, checks["workers"].figures) == ("warning", {"count": 0})
    assert checks["spool"].figures["backlog_bytes"] == 0


def test_metrics_need_the_token_from_another_host(home):
    health = Health(load_settings())
    assert health.answer("/metrics", "127.0.0.1", "")[0] == HTTPStatus.OK
    assert health.answer("/metrics", "192.0.2.1", f"Bearer {health.token().decode()}")[0] == HTTPStatus.OK
    for wrong in ("", "Bearer ", "Bearer é"):
        assert health.answer("/metrics", "192.0.2.1", wrong)[0] == HTTPStatus.UNAUTHORIZED


def test_a_wrong_address_to_listen_on_is_named(home):
    with (
        pytest.raises(InputError, match="--listen 9464: expected HOST:PORT"),
        Health(load_settings()).serving("9464"),
    ):
        pass


@pytest.mark.peers
def test_the_manual_is_complete_and_its_examples_run(home, cli):
    operations, deployment = (
        (ROOT / "docs" / f"{name}.md").read_text() for name in ("operations", "deployment")
    )
    served = Health(load_settings()).answer("/metrics", "127.0.0.1", "")[1].decode()
    names = {name for name in re.findall(r"# TYPE (execproof_\w+)", served) if not name.endswith("_created")}
    assert names == set(re.findall(r"`(execproof_\w+)`", operations)) - {"execproof_owner"}
    assert all(f"`{option}`" in deployment for option in Options.__struct_fields__)
    assert all(f"`execproof.{topic}`" in deployment for topic in TOPICS)
    (setting,) = re.findall(r'kafka = "(.*)"', deployment)
    assert Cluster(setting).options.partitions == 12
    for command in commands("docs/operations.md"):
        assert cli(*command).stdout
