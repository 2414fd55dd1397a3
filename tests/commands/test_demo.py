import json
from importlib.resources import files


def test_the_demo_tells_the_whole_story_twice_and_leaves_its_own_store(home, tmp_path, cli):
    for _ in range(2):
        told = cli("demo", env={"EXECPROOF_KAFKA": "127.0.0.1:1"}).stdout
        for part in (
            "blocked  call_refund_api('123', 900)",
            "ran      call_refund_api('123', 500)",
            "Verified",
        ):
            assert part in told
        assert "The check fails" in told
        assert "4111 1111" not in told
    assert not home.exists()
    left = tmp_path / ".execproof-demo"
    cli("verify", left / "forged.json", "--trust", left / "trust.json", code=1)
    counted = cli(
        "query", "SELECT count() AS n FROM traces", "--format", "json", env={"EXECPROOF_HOME": left}
    )
    assert json.loads(counted.stdout) == [{"n": 2}]


def test_the_demo_runs_the_reference_policies_as_written(shared):
    shipped = (files("execproof") / "demo_policies.yaml").read_bytes()
    assert shipped == (shared / "policies" / "shop.yaml").read_bytes()
