"""The examples and the page on frameworks. Most run in this process, where the frameworks are loaded."""

import importlib
import json
import runpy
import subprocess
import sys

import pytest
from conformance.driver import recorded, steps
from in_process import command
from manual import ROOT, blocks

from execproof import Guard
from execproof.schemas.events import identity_of

EXAMPLES = ROOT / "examples" / "frameworks"
ADAPTERS = {
    "langchain": "langchain_core",
    "llamaindex": "llama_index",
    "openai_agents": "agents",
    "pydantic_ai": "pydantic_ai",
}

pytestmark = pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecationWarning")  # LlamaIndex's own


def check_refunds(output):
    events = recorded(Guard(None))
    assert "paid 80" in output and "paid 900" not in output and "At most 500 a refund" in output
    assert [(step[2], step[3]["amount"]) for step in steps(events, "action")] == [
        ("blocked", 900),
        ("ok", 80),
    ]
    assert steps(events, "instruction") == [("instruction", "", "ok", "Refund order 123")]
    assert len({event.trace_id for event in events}) == 1
    assert {identity_of(event)[0] for event in events if event.kind == "start"} == {"u1"}
    return events


@pytest.mark.parametrize("name", ADAPTERS)
def test_each_example_pays_only_the_small_refund(home, capsys, name):
    runpy.run_path(str(EXAMPLES / f"on_{name}.py"))
    check_refunds(capsys.readouterr().out)


def test_a_trace_is_handed_to_another_process(home):
    done = subprocess.run(
        [sys.executable, EXAMPLES / "handing_off.py"], capture_output=True, text=True, check=True
    )
    events = check_refunds(done.stdout)
    assert [event.agent for event in events if event.kind in ("start", "end")] == [
        "supervisor",
        "clerk",
        "clerk",
        "supervisor",
    ]


def test_the_shop_agent_and_its_evidence_verify(home, capsys):
    runpy.run_path(str(EXAMPLES / "shop_on_langchain.py"))
    output = capsys.readouterr().out
    assert "waiting for a person: close_account" in output and "closed the account of c7" in output
    assert "4111" not in output
    broken = json.loads(
        command("query", "SELECT policy_id FROM violations ORDER BY seq", "--format", "json").stdout
    )
    assert [row["policy_id"] for row in broken] == [
        "masked_customer_data_only",
        "no_identity_numbers_in_results",
        "refund_amount_limit",
        "large_coupons_need_senior",
    ]
    command("verify")


def test_the_hook_example(home):
    done = subprocess.run(["sh", EXAMPLES / "on_claude_code.sh"], capture_output=True, text=True, check=True)
    refused, *passed = map(json.loads, done.stdout.splitlines())
    assert "write_inside_the_project" in refused["hookSpecificOutput"]["permissionDecisionReason"]
    assert passed == [{}, {}]


def test_every_line_of_python_on_the_page_is_in_an_example():
    shown = {line.strip() for _, text in blocks("docs/frameworks.md", "python") for line in text.splitlines()}
    run = {line.strip() for file in EXAMPLES.glob("*.py") for line in file.read_text().splitlines()}
    assert shown
    assert shown - run == set()


@pytest.mark.parametrize(("name", "package"), ADAPTERS.items())
def test_a_missing_extra_is_named(monkeypatch, name, package):
    for module in list(sys.modules):
        if module.startswith((f"execproof.{name}", f"execproof.producers.adapters.{name}", f"{package}.")):
            monkeypatch.delitem(sys.modules, module)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ModuleNotFoundError, match=f"the extra '{name.replace('_', '-')}'"):
        importlib.import_module(f"execproof.{name}")
