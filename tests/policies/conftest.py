import secrets
import shutil

import pytest
from services.processes import Process, free_ports

from execproof.policies.state import open_state
from execproof.schemas.settings import load_settings


def start_valkey(folder):
    program = shutil.which("valkey-server") or shutil.which("redis-server")
    if not program:
        pytest.skip("needs valkey-server or redis-server; see .ci/install.d/valkey.sh")
    (port,), password = free_ports(1), secrets.token_hex(8)
    options = ["--bind", "127.0.0.1", "--port", port, "--requirepass", password, "--dir", folder]
    server = Process([program, *options, "--appendonly", "yes"], folder / "valkey.log").start()
    server.port, server.url = port, f"redis://:{password}@127.0.0.1:{port}/0"
    server.wait_until(lambda: "Ready to accept" in server.output(), "Valkey started")
    return server


@pytest.fixture(scope="session")
def valkey(tmp_path_factory):
    server = start_valkey(tmp_path_factory.mktemp("valkey"))
    yield server
    server.kill()


@pytest.fixture
def own_valkey(tmp_path, home, monkeypatch):
    """A server that the test may stop."""
    server = start_valkey(tmp_path)
    monkeypatch.setenv("EXECPROOF_STATE", server.url)
    yield server
    server.kill()


@pytest.fixture(params=["sqlite", "valkey"])
def state(request, home, monkeypatch):
    """An empty store of each kind, which the environment also names."""
    if request.param == "valkey":
        monkeypatch.setenv("EXECPROOF_STATE", request.getfixturevalue("valkey").url)
        monkeypatch.setenv("EXECPROOF_TOPIC_PREFIX", secrets.token_hex(4))
    opened = open_state(load_settings())
    yield opened
    opened.close()
