import doctest
import json
import socket

import pytest
from click.testing import CliRunner
from manual import ROOT, blocks

from execproof.cli import build
from execproof.schemas.errors import InputError
from execproof.schemas.settings import load_settings
from execproof.streams.access import StoreAccess, open_store

YEAR = [
    ("get_current_time", {"timezone": "America/New_York"}, '"is_dst": true'),
    ("write_file", {"text": "2025"}, ""),
]
FAMILY = {
    "Alice": "bob's wife",
    "Bob": "alice's husband",
    "Charlie": "alice's son",
    "Daisy": "bob's daughter",
}
# Each file's calls in order: the tool, its arguments, and a part of its result.
FORMATS = {
    "anthropic/parallel-calls": [("retrieve_entity_info", {"name": n}, fact) for n, fact in FAMILY.items()],
    "anthropic/thinking": [("get_user_country", {}, "Mexico")],
    "anthropic/tool-output": [
        ("get_user_country", {}, "Mexico"),
        ("final_result", {"city": "Mexico City", "country": "Mexico"}, None),
    ],
    "langchain/js-constructor": [("get_weather", {"city": "San Francisco"}, "always sunny")],
    "langchain/python-weather": [("search", {"query": "current weather in San Francisco"}, "60 degrees")],
    "openai-responses/parallel-calls": [
        ("get_location", {"loc_name": "Londos"}, "Wrong location"),
        ("get_location", {"loc_name": "London"}, '{"lat": 51, "lng": 0}'),
    ],
    "openai-responses/reasoning": [("update_plan", "Determine required", "plan updated")],
    "openai-responses/simple": [("get_capital", {"country": "PotatoLand"}, "Potato City")],
    "otlp/genai-adk-tempo": [("helm_list_releases", {}, "kagent-crds")],
    "otlp/openinference-langchain": [
        (
            "tavily_search",
            {"query": "latest AI trends 2024", "time_range": "year", "topic": "general"},
            "follow_up_questions",
        )
    ],
    "spans/genai-any-agent-langchain": YEAR,
    "spans/genai-any-agent-openai": YEAR,
    "spans/genai-pydantic-ai": [("get_weather", {"city": "Seattle"}, "62°F")],
    "spans/openinference-openai-agents": [
        ("ask_math_specialist", {"query": "42 multiplied by 17, then divided by 3"}, "**238**"),
        ("multiply_numbers", {"a": 42, "b": 17}, "714"),
        ("divide_numbers", {"a": 0, "b": 3}, "0.0"),
        ("divide_numbers", {"a": 714, "b": 3}, "238.0"),
    ],
}


def run(*args):
    done = CliRunner().invoke(build(args[0]), list(map(str, args)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


@pytest.fixture
def sql(home):
    """Queries the store, which stays open between the test's commands."""
    settings = load_settings()

    def select(query):
        with open_store(settings) as store:
            return [tuple(row) for row in store.select(query)]

    with StoreAccess.shared(settings):
        yield select


def refund(id, amount, time="2026-01-05T09:00:00Z", result="done"):
    """The documented example, with other values."""
    line = json.loads(blocks("docs/import.md", "json")[0][1])
    line["id"], line["messages"][0]["timestamp"], line["messages"][2]["content"] = id, time, result
    line["messages"][1]["tool_calls"][0]["function"]["arguments"] = {"order_id": "123", "amount": amount}
    return json.dumps(line) + "\n"


def test_the_public_traces(shared, sql):
    traces = shared / "data" / "traces"
    totals = "SELECT (SELECT count() FROM traces), count() FROM events WHERE kind = 'action'"
    printed = run("import", *traces.glob("*retail*"), "--policies", shared / "policies" / "retail.yaml")
    assert "215 traces with 1,660 actions" in printed and "confirm_first  24" in printed
    assert sql(totals) == [(215, 1660)]
    assert sql("SELECT policy_id, count(), max(blocked) FROM violations GROUP BY 1 ORDER BY 1") == [
        ("confirm_first", 24, False),
        ("identify_first", 1, False),
        ("items_change_once", 9, False),
    ]
    assert "215 traces" in run("verify")
    assert "Skipped 215" in run("import", *traces.glob("*.gz"))
    assert sql(totals) == [(1196, 6566)]
    assert sql("SELECT count() FROM traces WHERE session = 'tau-retail-grok-3/54/0'") == [(1,)]
    assert "1,196 traces" in run("verify")


def test_every_form(shared, sql):
    folder = shared / "data" / "formats"
    assert {f"{path.parent.name}/{path.stem}" for path in folder.glob("*/*.json")} == FORMATS.keys()
    for name, expected in FORMATS.items():
        assert "Imported 1 trace " in run("import", folder / f"{name}.json", "--agent", name)
        rows = sql(
            "SELECT kind, JSONExtractString(detail, 'id'), tool, concat(content, '') AS said FROM event_rows"
            f" WHERE agent = '{name}' ORDER BY seq"
        )
        results = {id: text for kind, id, _, text in rows if kind == "observation"}
        actions = [(tool, text, results.pop(id, None)) for kind, id, tool, text in rows if kind == "action"]
        assert not results
        assert [row[0] for row in rows].count("instruction") == 1, name
        for (tool, params, result), (right_tool, right_params, part) in zip(actions, expected, strict=True):
            assert tool == right_tool
            assert right_params in params if type(right_params) is str else json.loads(params) == right_params
            assert result is None if part is None else part in result
    assert "Imported 0 traces with 0 actions. Skipped 14" in run("import", folder)
    assert "14 traces" in run("verify")


def test_a_run_after_a_bad_line_duplicates_nothing_and_keeps_the_totals(shared, sql, tmp_path, home):
    lines = [refund(f"chat-{number}", 500) for number in range(5)]
    log = tmp_path / "log.jsonl"
    command = "import", log, "--policies", shared / "policies" / "shop.yaml"
    log.write_text("".join([*lines[:3], lines[3][:50] + "\n", lines[4]]))
    with pytest.raises(InputError, match=r"log\.jsonl, line 4: not valid JSON") as error:
        run(*command)
    assert error.value.exit_code == 2
    assert sql("SELECT count() FROM traces") == [(3,)]
    log.write_text("".join(lines + lines[:1]))
    assert "Imported 2 traces with 2 actions. Skipped 4" in run(*command)
    assert sql(
        "SELECT count(), uniqExact(session), any(user_id), toString(toDate(min(started))) FROM traces"
    ) == [(5, 5, "u1", "2026-01-05")]
    assert sql("SELECT session, policy_id FROM violations") == [("chat-4", "refund_amount_limit")]
    assert not list(home.glob("state*"))
    run("verify")


def test_conversations_that_differ_only_in_masked_values_are_all_kept(sql, tmp_path):
    def imported(*results):
        (tmp_path / "log.jsonl").write_text("".join(refund("a", 5, result=text) for text in results))
        return run("import", "log.jsonl")

    visa, master, amex = "4111111111111111", "5555555555554444", "378282246310005"
    assert "Imported 2 traces with 2 actions. Skipped 2" in imported(visa, master, visa, master)
    assert "Imported 1 trace with 1 action. Skipped 1" in imported(amex, master)
    assert "Imported 0 traces with 0 actions. Skipped 3" in imported(master, amex, visa)
    assert "Imported 2 traces" in imported("ann@example.com", "bob@example.com")
    assert sql("SELECT count() FROM traces") == [(5,)]
    run("verify")


def test_standard_input(home, cli):
    assert "Imported 1 trace" in cli("import", "-", input=refund("a", 100)).stdout


def test_rules_over_time_need_times(shared, sql, tmp_path):
    (tmp_path / "log.jsonl").write_text(refund("a", 100, time=None) + refund("b", 900, time=None))
    printed = run("import", "log.jsonl", "--policies", shared / "policies" / "shop.yaml")
    assert "refund_amount_limit was not evaluable" in printed
    assert sql("SELECT session FROM violations") == [("b",)]


def test_system_prompts_failures_lost_calls_and_secrets(sql, tmp_path, home):
    (tmp_path / "p.yaml").write_text(
        "policy_set: p\npolicies:\n"
        "  - {policy_id: all, effect: ALLOW}\n"
        "  - {policy_id: agreed, effect: DENY, conditions: [\"trace.last_instruction == 'yes'\"]}\n"
        "  - {policy_id: once, effect: DENY, conditions: [\"!succeeded('pay')\"]}\n"
    )
    pay = {"role": "assistant", "function_call": {"name": "pay", "arguments": '{"n": 4111111111111111}'}}
    messages = [
        {"role": "tool", "tool_call_id": "lost", "content": "left over"},
        {"role": "user", "content": "no"},
        {"role": "system", "content": "yes"},
        pay,
        {"role": "function", "name": "pay", "content": "Error: declined"},
        {"role": "user", "content": "yes"},
        pay,
    ]
    (tmp_path / "log.json").write_text(json.dumps(messages))
    run("import", "log.json", "--policies", "p.yaml", "--failed-if", "^Error")
    assert sql("SELECT policy_id, seq FROM violations") == [("agreed", 4)]
    assert sql("SELECT result FROM events WHERE seq = 1") == [("left over",)]
    assert sql("SELECT DISTINCT params FROM events WHERE kind = 'action'") == [('{"n":"[masked card]"}',)]
    run("verify")


def test_the_examples_of_masking():
    outcome = doctest.testfile(str(ROOT / "docs/masking.md"), module_relative=False, encoding="utf-8")
    assert outcome.attempted and not outcome.failed


def test_import_does_not_claim_what_kafka_lacks(home, cli, tmp_path):
    (tmp_path / "log.jsonl").write_text(refund("a", 100))
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        broker = {"EXECPROOF_KAFKA": f"127.0.0.1:{silent.getsockname()[1]}"}
        done = cli("import", "log.jsonl", "--timeout", 0.2, code=3, env=broker)
    assert "execproof ship" in done.stderr
    assert any(path.stat().st_size for path in (home / "spool").rglob("*") if path.is_file())
