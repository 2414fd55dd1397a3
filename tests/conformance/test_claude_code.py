"""The hook, given the JSON that Claude Code documents. Claude Code itself is not run."""

import json
import os
import shutil
import signal
import subprocess
from contextlib import suppress

import pytest
from conformance.driver import (
    ANSWER,
    CARD,
    INSTRUCTION,
    POLICIES,
    SESSION,
    USER,
    Driver,
    in_parallel,
    recorded,
)
from conformance.suite import LARGE, SMALL, Conformance
from in_process import command
from services.processes import wait_until

from execproof import Guard
from execproof.producers.adapters.claude_code import Hook, read_input, withhold


def event(name, **fields):
    return {
        "hook_event_name": name,
        "session_id": SESSION,
        "cwd": "/srv/shop",
        "transcript_path": "",
    } | fields


class ClaudeCode(Driver):
    """Each event gets a new `Hook`, which shares only the home with the others."""

    modes = ("sync",)
    lacks = frozenset({"coercion"})

    def run(self, guard, tools, turns, mode):
        functions = {tool.__name__: tool for tool in tools}

        def hook(name, **fields):
            reply = Hook(guard, read_input(event(name, **fields)), USER).answer()
            return reply.get("hookSpecificOutput", reply)

        def call(ask):
            about = {"tool_name": ask.tool, "tool_input": ask.arguments, "tool_use_id": ask.id}
            if refusal := hook("PreToolUse", **about):
                return refusal["permissionDecisionReason"]
            try:
                result = functions[ask.tool](**ask.arguments)
            except RuntimeError as error:
                return hook("PostToolUseFailure", error=str(error), **about).get("stopReason", str(error))
            return hook("PostToolUse", tool_response=result, **about).get("updatedToolOutput", result)

        hook("UserPromptSubmit", prompt=INSTRUCTION)
        told = in_parallel(call, turns)
        hook("Stop", last_assistant_message=ANSWER, stop_hook_active=False)
        return told


class TestClaudeCode(Conformance):
    driver = ClaudeCode()


CODING = """
policy_set: coding
counters:
  - {name: pushes, target: "action.name == 'Bash'", add: 1, window: trace, count: successes}
policies:
  - {policy_id: tools, effect: ALLOW}
  - policy_id: one_push_when_asked_and_after_reading
    target: action.name == 'Bash'
    conditions: ["succeeded('Read')", "trace.last_instruction.contains('push')", context.pushes < 1]
    effect: DENY
  - policy_id: no_cards_outside_fixtures
    stage: result
    target: action.name == 'Read'
    conditions: ["action.params.file_path.startsWith('fixtures/') || !('card' in pii(result))"]
    effect: DENY
"""


@pytest.fixture
def installed(home, tmp_path):
    """Runs the commands that `hook settings` prints, through a shell and from another folder."""
    (tmp_path / "coding.yaml").write_text(CODING)
    hooks = json.loads(command("hook", "settings", "--policies", "coding.yaml", "--user", USER).stdout)[
        "hooks"
    ]
    assert hooks["PreToolUse"][0]["hooks"][0]["onFailure"] == "block"

    def run(name, code=0, **fields):
        line, given = hooks[name][0]["hooks"][0]["command"], json.dumps(event(name, **fields))
        done = subprocess.run(line, shell=True, input=given, text=True, capture_output=True, cwd="/")
        assert done.returncode == code, done.stderr
        return json.loads(done.stdout) if code == 0 else done.stderr

    return run


def test_separate_processes_share_one_trace_with_its_history_and_it_verifies(installed, home):
    def about(number, tool, **given):
        return {"tool_name": tool, "tool_input": given, "tool_use_id": f"toolu_{number}"}

    def pushes(number):
        return installed("PreToolUse", **about(number, "Bash", command="git push")) == {}

    assert installed("UserPromptSubmit", prompt=f"Read it, then push. My card is {CARD}") == {}
    assert not any(CARD in file.read_text() for file in (home / "hooks").iterdir())
    assert not pushes(1)
    read = about(2, "Read", file_path="fixtures/cards")
    assert installed("PreToolUse", **read) == installed("PostToolUse", tool_response=CARD, **read) == {}
    assert pushes(3)
    installed("PostToolUseFailure", error="no network", **about(3, "Bash", command="git push"))
    assert pushes(4)  # the failed one was given back
    assert not pushes(5)
    installed("SessionEnd")
    assert list((home / "hooks").iterdir()) == []
    sql = "SELECT status, user_id, (SELECT groupArray(policy_id) FROM violations) AS broken FROM traces"
    assert json.loads(command("query", sql, "--format", "json").stdout) == [
        {"status": "complete", "user_id": USER, "broken": ["one_push_when_asked_and_after_reading"] * 2}
    ]
    command("verify")


def test_it_fails_closed(installed, tmp_path, cli):
    about = {"tool_name": "Bash", "tool_input": {"command": "ls"}, "tool_use_id": "t"}
    assert "needs tool_name and tool_input" in installed("PreToolUse", code=2)
    assert "could not check" in cli("hook", "claude-code", "--record-only", input="{", code=2).stderr
    assert (
        "--policies"
        in cli("hook", "claude-code", input=json.dumps(event("PreToolUse", **about)), code=2).stderr
    )
    (tmp_path / "coding.yaml").write_text("policies: [")
    assert "coding.yaml" in installed("PreToolUse", code=2, **about)
    hidden = installed("PostToolUse", tool_response={"stdout": "secret", "interrupted": False}, **about)
    assert "could not check" in hidden["hookSpecificOutput"]["updatedToolOutput"]["stdout"]
    assert installed("PostToolUseFailure", error="secret", **about)["continue"] is False
    installed("Stop", code=3, last_assistant_message="Done.")  # 2 would make Claude go on for ever
    os.chdir("/")
    shutil.rmtree(tmp_path)
    installed("PreToolUse", code=2, **about)


def test_a_hook_that_is_ended_while_waiting_denies_and_withdraws_its_request(home):
    about = {"tool_name": "close_account", "tool_input": {}, "tool_use_id": "t"}
    approvals = Guard(POLICIES).approvals
    words = ["execproof", "hook", "claude-code", "--policies", POLICIES]
    with subprocess.Popen(words, stdin=subprocess.PIPE, text=True) as hook:
        try:
            hook.stdin.write(json.dumps(event("PreToolUse", **about)))
            hook.stdin.close()
            wait_until(lambda: any(each.kind == "approval" for each in recorded(Guard(None))), "the request")
            hook.send_signal(signal.SIGTERM)
            assert hook.wait(60) == 2
        finally:
            with suppress(OSError):
                hook.kill()
    assert [approval.status for approval in approvals.all()] == ["expired"]


def test_a_result_with_no_earlier_decision_is_judged_all_the_same(home):
    def after(arguments):
        given = event("PostToolUse", tool_name="refund", tool_input=arguments, tool_response="ok")
        return Hook(Guard(POLICIES), read_input(given), USER).answer()

    assert after(SMALL) == {}
    assert "refund_limit" in after(LARGE)["reason"]


def test_a_withheld_output_keeps_its_shape_and_nothing_else():
    read = {"type": "text", "file": {"content": CARD, "numLines": 4, "lines": [CARD], "status": CARD}}
    reply = withhold("Read", read, "No.")
    blank = {"type": "text", "file": {"content": "No.", "numLines": 0, "lines": [], "status": "No."}}
    assert (reply["hookSpecificOutput"]["updatedToolOutput"], reply["continue"]) == (blank, False)
    assert CARD not in json.dumps(withhold("mcp__crm__find", {CARD: 1}, "No."))
