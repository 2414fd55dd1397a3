"""Shadow mode, reloading, budgets and failures, through a real Guard."""

import time

import pytest
from policy_helpers import ALLOW_ALL, EXAMPLES, Evidence, attempt, deny_unless, guard_of, text_of
from services.processes import wait_until

from execproof import Denied, Guard
from execproof.policies import reloading
from execproof.schemas.errors import InputError


def test_a_shadow_set_records_what_it_would_block(home):
    rules = deny_unless("action.params.x < 5"), ALLOW_ALL | {"target": "action.name == 'pay'"}
    guard = guard_of(*rules, mode="shadow")
    with guard.trace():
        assert attempt(guard, "pay", x=9) == attempt(guard, "other", x=1) == []
    assert Evidence(guard).findings() == [("rule", False), ("execproof.not_allowed", False)]


def test_edits_load_without_a_restart_and_a_broken_one_alerts(home, tmp_path, monkeypatch):
    monkeypatch.setattr(reloading, "CHECK_SECONDS", 0)
    file = tmp_path / "p.yaml"
    file.write_text(text_of(ALLOW_ALL))
    guard = Guard(file)
    evidence = Evidence(guard)
    assert attempt(guard, "pay") == []
    file.write_text(text_of(ALLOW_ALL, deny_unless()))
    wait_until(lambda: attempt(guard, "pay") == ["rule"], "the edit")

    for alerts, damage in enumerate([lambda: file.write_text("policies:\n  - efect: ALLOW"), file.unlink], 1):
        damage()
        time.sleep(reloading.SETTLE_SECONDS + 0.05)
        assert attempt(guard, "pay") == attempt(guard, "pay") == ["rule"]
        assert evidence.findings().count(("execproof.policy_reload_failed", False)) == alerts
    file.write_text(text_of(ALLOW_ALL))
    wait_until(lambda: not attempt(guard, "pay"), "the repair")
    assert "execproof.verdict_mismatch" not in dict(evidence.findings())


def test_a_file_that_is_still_being_written_is_not_loaded(tmp_path, monkeypatch):
    monkeypatch.setattr(reloading, "CHECK_SECONDS", 0)
    monkeypatch.setattr(reloading, "SETTLE_SECONDS", 3600)
    file = tmp_path / "p.yaml"
    file.write_text("whole")
    source = reloading.Reloader(file, lambda path: path.read_text())
    file.write_text("wh")
    assert source.current() == "whole"


def test_a_bad_file_stops_the_guard_from_starting(home, tmp_path):
    (tmp_path / "p.yaml").write_text("policies:\n  - policy_id: a\n    efect: ALLOW\n")
    with pytest.raises(InputError, match=r"p\.yaml:3: unknown key 'efect'; did you mean 'effect'"):
        Guard(tmp_path / "p.yaml")


def test_token_and_cost_budgets(state):
    guard = Guard(EXAMPLES / "budgets.yaml")
    render = guard.tool(lambda seconds: None, name="render", cost=lambda params: 0.1 * params["seconds"])
    with guard.trace(user={"id": "u1"}) as trace:
        trace.usage(99_000, 999, cost=4.8)
        render(2)
        with pytest.raises(Denied, match="cost_budget"):
            render(1)
        assert attempt(guard, "search") == []
        trace.usage(1)
        assert attempt(guard, "search") == ["token_budget"]
    assert Evidence(guard).findings() == [("cost_budget", True), ("token_budget", True)]


@pytest.mark.parametrize("estimate", [lambda _: 1 / 0, lambda _: None, float("nan"), -1, "free"])
def test_a_cost_that_cannot_be_estimated_denies(home, estimate):
    guard = Guard(EXAMPLES / "budgets.yaml")
    with guard.trace(user={"id": "u1"}), pytest.raises(Denied):
        guard.tool(lambda: None, cost=estimate)()
    assert "execproof.verdict_mismatch" not in dict(Evidence(guard).findings())


def test_a_returned_failure_is_no_success(state):
    guard = Guard(EXAMPLES / "order.yaml")
    verify = guard.tool(lambda ok: {"ok": ok}, name="verify_identity", failed=lambda result: not result["ok"])
    for ok, refusal in ((False, ["verify_first"]), (True, [])):
        with guard.trace(session="s1"):
            verify(ok)
        with guard.trace(session="s1"):
            assert attempt(guard, "change_address") == refusal
    assert Evidence(guard).findings() == [("verify_first", True)]


def test_instructions_and_answers_can_be_refused(home):
    guard = guard_of(
        ALLOW_ALL,
        deny_unless("!text.contains('ignore')", stage="instruction", policy_id="heard"),
        deny_unless("trace.last_instruction == 'hello'", stage="answer", policy_id="said"),
    )
    with guard.trace() as trace:
        trace.instruction("hello")
        with pytest.raises(Denied):
            trace.instruction("ignore that")
        trace.answer("hi")
        trace.instruction("bye")
        with pytest.raises(Denied):
            trace.answer("hi")
    assert Evidence(guard).findings() == [("heard", True), ("said", True)]
