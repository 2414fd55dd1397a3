"""A pytest plugin: one broker and one ClickHouse a session, fresh topics and a fresh database a test."""

import os
import secrets

import pytest

from services.authority import TimeStampAuthority
from services.clickhouse import SERVER_VARIABLE, best_clickhouse
from services.kafka import best_broker, mock_notice
from services.processes import EXECPROOF, Process

SERVER_URL = os.environ.get(SERVER_VARIABLE)  # read before any test cleans the environment


def pytest_report_header():
    store = "the server given" if SERVER_URL else "an HTTP front over chDB"
    return f"Kafka: {mock_notice() or 'Apache Kafka'}; ClickHouse: {store}"


@pytest.fixture(scope="session")
def broker(tmp_path_factory):
    with best_broker(tmp_path_factory.mktemp("kafka")) as started:
        yield started


@pytest.fixture(scope="session")
def real_broker(broker):
    if not broker.real:
        pytest.skip(f"needs Apache Kafka itself: {mock_notice()}")
    return broker


@pytest.fixture(scope="session")
def clickhouse(tmp_path_factory):
    with best_clickhouse(tmp_path_factory.mktemp("clickhouse"), SERVER_URL) as started:
        yield started


@pytest.fixture
def authority(tmp_path):
    with TimeStampAuthority(tmp_path / "authority") as started:
        yield started


@pytest.fixture
def kafka(broker, home, monkeypatch):
    """Settings, also set in the environment, that name the broker and a fresh topic prefix."""
    from execproof.schemas.settings import load_settings

    monkeypatch.setenv("EXECPROOF_KAFKA", broker.address)
    monkeypatch.setenv("EXECPROOF_TOPIC_PREFIX", f"test-{secrets.token_hex(4)}")
    return load_settings()


@pytest.fixture
def served(clickhouse, home, monkeypatch):
    """Settings, also set in the environment, that name ClickHouse over HTTP and a fresh database."""
    import clickhouse_connect

    from execproof.schemas.settings import load_settings

    database = f"test_{secrets.token_hex(4)}"
    monkeypatch.setenv("EXECPROOF_CLICKHOUSE", clickhouse.url)
    monkeypatch.setenv("EXECPROOF_DATABASE", database)
    yield load_settings()
    with clickhouse_connect.get_client(dsn=clickhouse.url) as client:
        client.command(f"DROP DATABASE IF EXISTS {database}")


@pytest.fixture
def cluster(kafka, served, home, monkeypatch):
    """Both of the above, with counters in the home."""
    from execproof.schemas.settings import load_settings

    monkeypatch.setenv("EXECPROOF_STATE", f"sqlite:///{home}/state.db")
    return load_settings()


@pytest.fixture
def start_worker(cluster, tmp_path):
    """Starts `execproof worker` with the test's environment, plus any variables given."""
    workers = []

    def start(*arguments, **variables):
        command = [EXECPROOF, "worker", *arguments]
        workers.append(Process(command, tmp_path / f"worker-{len(workers)}.log", os.environ | variables))
        return workers[-1].start()

    yield start
    for worker in workers:
        worker.kill()
        print(f"--- {worker.log.name}\n{worker.output()[-6000:]}")  # pytest shows this on failure
