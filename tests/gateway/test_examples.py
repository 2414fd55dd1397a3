import re
import subprocess
import sys

import pytest
from conformance.driver import recorded, steps
from in_process import command
from manual import ROOT, commands
from services.gateway import EXAMPLES

from execproof import Guard
from execproof.commands.gateway import app
from execproof.gateway.server import documented_app


def run(example):
    done = subprocess.run([sys.executable, EXAMPLES / example], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("example", ["over_http.py", "through_mcp.py"])
def test_only_the_small_refund_is_paid(home, example):
    refused, paid = run(example).splitlines()
    assert "At most 500 a refund" in refused and paid == "paid 80 for order 123"
    assert [step[2] for step in steps(recorded(Guard(None)), "action")] == ["blocked", "ok"]


def test_the_large_refund_is_found_in_spans_and_the_evidence_verifies(home):
    assert run("from_spans.py").count("refund_limit") == 1
    command("verify")


@pytest.mark.peers
def test_only_the_tracking_page_is_read(home):
    refused, read = run("through_envoy.py").splitlines()
    assert "tracking_only" in refused and read == "the carrier served /parcels/123"


def test_the_page_names_every_option_and_path_and_its_commands_parse():
    page = (ROOT / "docs/gateway.md").read_text("utf-8")
    options = {option.opts[0] for each in (app, app.commands["mcp"]) for option in each.params}
    options = {name for name in options if name.startswith("--")}
    assert options - set(re.findall(r"--[a-z-]+", page)) == set()
    assert [path for path in documented_app().openapi()["paths"] if path not in page] == []
    used = {word for line in commands("docs/gateway.md") if line[0] == "gateway" for word in line}
    assert used and {word for word in used if re.match("--.", word)} <= options
