import shutil
import threading

import pytest
from policy_helpers import ALLOW_ALL, EXAMPLES, Evidence, attempt, deny_unless, guard_of
from services.loopback import answering
from services.processes import Process, free_ports

from execproof import Guard
from execproof.policies import opa
from execproof.schemas.errors import InputError

MORE = """package more
undefined if input.never
text := "yes"
broken if 1 / count(input.trace.attempted) > 0
"""
GATE = """package system.authz
default allow := false
allow if input.identity == "token"
"""


@pytest.fixture
def server(home, tmp_path, monkeypatch):
    if not shutil.which("opa"):
        pytest.skip("needs opa; see .ci/install.d/opa.sh")
    (tmp_path / "more.rego").write_text(MORE)
    (tmp_path / "gate.rego").write_text(GATE)
    (port,) = free_ports(1)
    options = [
        "--addr",
        f"127.0.0.1:{port}",
        "--skip-version-check",
        "--authentication=token",
        "--authorization=basic",
    ]
    files = [EXAMPLES / "opa.rego", tmp_path / "more.rego", tmp_path / "gate.rego"]
    started = Process(["opa", "run", "--server", *options, *files], tmp_path / "opa.log").start()
    monkeypatch.setenv("EXECPROOF_OPA", f"http://:token@127.0.0.1:{port}")
    monkeypatch.setattr(opa, "TIMEOUT_SECONDS", 30)
    try:
        started.wait_for_port(port)
        yield started
    finally:
        started.kill()


def answer_to(rule):
    """Whether a call under this rule was refused, and the answer on record."""
    guard = guard_of(ALLOW_ALL, deny_unless(opa=rule))
    with guard.trace() as trace:
        refused = bool(attempt(guard, "pay"))
    evidence = Evidence(guard)
    (action,) = evidence.events(trace, "action")
    assert evidence.findings(evidence.events(trace)) == [("rule", True)] * refused
    return refused, action.details()["policy"]["opa"][rule]


@pytest.mark.peers
def test_a_real_server_decides_with_our_counters(server):
    guard = Guard(EXAMPLES / "opa.yaml")
    calls = [(9000, "EUR"), (5, "XTS"), (1001, "USD"), (1000, "USD")]
    refused = [bool(attempt(guard, "pay", amount=amount, currency=currency)) for amount, currency in calls]
    assert refused == [False, True, True, False]
    server.kill()
    assert attempt(guard, "pay", amount=0, currency="EUR") == ["treasury_rules"]
    assert Evidence(guard).findings() == [("treasury_rules", True)] * 3


@pytest.mark.peers
def test_anything_but_true_denies_and_is_recorded(server, monkeypatch):
    assert answer_to("treasury/allow") == (True, False)
    assert answer_to("more.undefined") == answer_to("no/such") == (True, "the rule is undefined")
    assert answer_to("more/text") == (True, "the rule is not true or false")
    assert answer_to("more/broken") == (True, "OPA answered with status 500")
    monkeypatch.setenv("EXECPROOF_OPA", f"http://{server.command[4]}")
    assert answer_to("treasury/allow") == (True, "OPA answered with status 401")
    server.kill()
    assert answer_to("treasury/allow") == (True, "OPA cannot be reached")


def test_a_slow_or_garbled_stand_in_denies(home, monkeypatch):
    release = threading.Event()
    for answer, expected in [
        (lambda _: (200, b'{"result": true}'), (False, True)),
        (lambda _: (200, b"<html>"), (True, "OPA's answer cannot be read")),
        (lambda _: release.wait(60) and (200, b'{"result": true}'), (True, "OPA was too slow")),
    ]:
        monkeypatch.setattr(opa, "TIMEOUT_SECONDS", 0.1 if "slow" in str(expected) else 30)
        with answering(answer) as url:
            monkeypatch.setenv("EXECPROOF_OPA", url)
            assert answer_to("a/b") == expected
            if "slow" in str(expected):
                release.set()


def test_a_guard_does_not_start_without_the_address(home):
    with pytest.raises(InputError, match="EXECPROOF_OPA"):
        Guard(EXAMPLES / "opa.yaml")
