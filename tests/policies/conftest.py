import secrets

import pytest
from services.valkey import start_valkey

from execproof.policies.state import open_state
from execproof.schemas.settings import load_settings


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
