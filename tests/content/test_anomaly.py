import json
import random
import runpy
from pathlib import Path

import pytest

from execproof import Guard
from execproof.schemas.errors import InputError
from execproof.schemas.settings import load_settings
from execproof.streams.access import StoreAccess, open_store
from execproof.streams.anomaly import PREFIX, REMEMBERED, ModelFile, Scorer, Tally
from execproof.streams.anomaly_training import train

ROOT = Path(__file__).parents[2]
evaluation = runpy.run_path(ROOT / "benchmarks" / "anomalies.py")
SECOND = 1_000_000


def calls(*tools, same=False, pause=30):
    return [(tool, b"x" if same else b"%d" % n, (1 + n * pause) * SECOND) for n, tool in enumerate(tools)]


ROUTINE = [calls("find", *["read"] * (1 + n % 3), "refund") for n in range(300)]
RARE = [calls("find", "read", "export")] * 2


def found(trace, history=ROUTINE + RARE, agent="support"):
    scorer = Scorer(train(("support", past) for past in history)[0], "digest")
    findings = [finding for event in evaluation["events"](agent, trace) for finding in scorer.feed(event)]
    return {finding.policy_id.removeprefix(PREFIX): finding.reason for finding in findings}


def test_each_kind_and_its_normal_twin():
    assert found(calls("find", "read", "read", "export")) == {}
    assert found(calls("find", "refund")) == {
        "order": "refund came after find, which it never did in 302 learnt cases"
    }
    assert found(calls("refund"))["order"].startswith("refund came first")
    assert found(calls("find", *["read"] * 6)) == {}
    assert found(calls("find", *["read"] * 6, same=True)).keys() == {"loop"}
    assert found(calls("find", *["read"] * 6, pause=1)).keys() == {"rate"}
    assert found(calls("find", "read", *["export"] * 5)) == {}
    assert "2 of 302 learnt traces" in found(calls("find", "read", *["export"] * 15))["burst"]
    assert "runaway" in found(calls("find", *["read"] * 50))


def test_runaways_in_the_history_do_not_excuse_another():
    runaway = calls("find", *["read"] * 100, same=True)
    assert found(runaway, ROUTINE + [runaway] * 5).keys() == {"loop", "burst", "runaway"}


def test_little_history_accuses_nobody():
    assert found(calls("refund"), agent="another") == found(calls("refund"), ROUTINE[:40]) == {}
    model, too_few = train(("support", past) for past in ROUTINE[:29])
    assert (model.agents, too_few) == ({}, {"support": 29})


def test_erased_arguments_are_no_loop_and_memory_is_bounded():
    tally = Tally()
    assert [tally.add("a", b"", None)[1] for _ in range(3)] == [1, 1, 1]
    for n in range(1, 3 * REMEMBERED):
        tally.add(str(n), n, n * SECOND)
    assert max(len(tally.by_call), len(tally.by_tool)) <= REMEMBERED
    assert len(tally.minute) == 60


def test_a_bad_file_keeps_the_last_good_model(tmp_path, caplog):
    model = train(("support", past) for past in ROUTINE)[0]
    ModelFile(tmp_path).save(model)
    models = ModelFile(tmp_path)
    models.refresh()
    assert models.model == model
    assert models.path.with_name(f"{models.digest}.json").read_bytes() == models.path.read_bytes()
    for text, cause in (
        ('{"version": 2}', "format version 2"),
        ("{", "truncated"),
        ('{"version": 1}', "agents"),
    ):
        models.path.write_text(text + " " * len(cause))
        models.refresh()
        assert models.model == model and cause in caplog.text
        with pytest.raises(InputError, match=cause):
            models.load()


def test_a_roaming_agent_needs_more_evidence_for_an_order():
    chance = random.Random(0)
    extras = [f"extra{n}" for n in range(40)]
    history = [calls("find", "read", "refund", *chance.sample(extras, 2)) for _ in range(1000)]
    assert found(calls("refund"), history).keys() == {"order"}
    assert found(calls("refund"), history[:200]) == {}
    assert (
        "2 such steps" in found(calls("read", "refund", "extra1", "find", "refund"), history[:200])["order"]
    )
    assert found(calls("unknown", "find", "read"), history) == {}
    assert found(calls("unknown")).keys() == {"order"}


def test_held_out_public_traces(shared):
    traces = evaluation["load"](shared / "data" / "traces")
    for label, pairs in evaluation["splits"](traces):
        counts, shares = evaluation["measure"](traces, pairs)
        assert counts["runaways flagged"] == counts["runaways"] > 0
        assert max(shares) <= 0.02
        assert evaluation["row"](label, counts, shares) in (ROOT / "docs" / "anomalies.md").read_text()


def test_from_stored_history_to_a_sealed_violation(home, cli):
    guard, settings = Guard(policies=None, agent="support"), load_settings()
    look_up = guard.tool(lambda order: "found", name="look_up")

    def work(*orders):
        with guard.trace() as trace:
            for order in orders:
                look_up(order)
        guard.flush()
        return trace.id

    assert "no agent has 30 traces" in cli("anomaly", "train", code=2).stderr
    for number in range(300):
        work(number, number + 1)
    assert "'support': 300 traces" in cli("anomaly", "train", "--days", 1).stdout
    assert (
        json.loads((home / "anomaly" / "model.json").read_text())["agents"]["support"]["calls_a_minute"] == 5
    )
    work(1, 2)
    models = ModelFile(home)
    models.load()
    with guard.trace() as looping:
        for _ in range(3):  # each part is read by a new worker, which must restore the counts
            for _ in range(3):
                look_up("private")
            guard.flush()
            with StoreAccess.shared(settings) as access:
                access.catch_up()
    guard.flush()
    with open_store(settings) as store:
        rows = store.select(
            "SELECT policy_id, trace_id, seq, source, reason FROM violation_rows FINAL ORDER BY 1"
        )
    kinds = ["burst", "loop", "rate", "runaway"]
    assert [tuple(row[:4]) for row in rows] == [
        (PREFIX + kind, looping.id, 11, models.digest) for kind in kinds
    ]
    assert "private" not in str(rows)
    cli("verify")
    cli("anomaly", "off")
    assert "No model" in cli("anomaly", "show").stdout
