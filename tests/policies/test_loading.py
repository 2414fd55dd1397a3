import json

import jsonschema
import pytest
import yaml
from policy_helpers import ALLOW_ALL, EXAMPLES, call, decide, engine_of, text_of

from execproof.policies.engine import Engine
from execproof.policies.forms import json_schema
from execproof.policies.models import SetForm
from execproof.policies.sets import PolicySet, load_all, load_policies, policy_files
from execproof.policies.state import open_state
from execproof.policies.state.memory import MemoryState
from execproof.schemas.errors import InputError
from execproof.schemas.settings import load_settings

HEAD = "policies:\n  - policy_id: a\n    effect: DENY\n"
BOMB = "a0: &a0 [xxxxxxxx]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30))


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("", 1, "the file is empty"),
        ("# nothing\n", 1, "the file is empty"),
        ("- a\n", 1, "not a mapping"),
        ("policies: []\n", 1, "at least 1"),
        ("polices: []\n", 1, "did you mean 'policies'"),
        ("version: 2\n" + HEAD, 1, "version"),
        (HEAD + "    condition: [x]\n", 4, "did you mean 'conditions'"),
        ("policies:\n  - policy_id: a\n    Effect: DENY\n", 3, "did you mean 'effect'"),
        ("policies:\n  - policy_id: a\n", 2, "'effect' is required"),
        ("policies:\n  - policy_id: a\n    effect: BLOCK\n", 3, "'DENY'"),
        (HEAD + "    effect: ALLOW\n", 4, "repeated; it is first on line 3"),
        (HEAD + "  - policy_id: a\n    effect: ALLOW\n", 4, "already used on line 2"),
        (HEAD.replace(": a", ": execproof.gap"), 2, "reserved"),
        (HEAD + "    target:\n", 4, "target"),
        (HEAD + "    conditions:\n", 4, "conditions"),
        (HEAD + "    target: acton.name == 'x'\n", 4, "did you mean 'action'"),
        (HEAD + "    target: user.id == 'x'\n", 4, "did you mean 'context.user'"),
        (HEAD + "    target: params.x > 1\n", 4, "did you mean 'action.params'"),
        (HEAD + "    target: n > 1\ncounters: [{name: n, window: day}]\n", 4, "did you mean 'context.n'"),
        (HEAD + "    target: action.param.x > 1\n", 4, "did you mean 'action.params'"),
        (HEAD + "    conditions:\n      - true\n      - hots(agent) == ''\n", 6, "did you mean 'host'"),
        (HEAD + "    target: action.name = 'x'\n", 4, "Syntax error"),
        (HEAD + "    target: action.name = 'x'\n", 4, "write == in the place of '='"),
        (HEAD + "    target: agent >= 'a or b' and true\n", 4, "write && in the place of 'and'"),
        (HEAD + "    target: context.and != 1 OR true\n", 4, "write || in the place of 'OR'"),
        (HEAD + "    target: not(attempted('x'))\n", 4, "write !(...)"),
        (HEAD + "    target: agent not in ['x']\n", 4, "write !(x in y)"),
        (HEAD + "    target: context.vip == True\n", 4, "write true in"),
        (HEAD + "    target: agent == \u2018x\u2019\n", 4, "straight quotes"),
        (HEAD + "    target: agent == 'a and b = c' )\n", 4, ":4: Syntax error"),
        ("```yaml\n" + HEAD + "```\n", 1, "remove the Markdown fence on line 1"),
        ("policy_set:\xa0shop\n\n" + HEAD, 3, "no-break spaces on line 1"),
        (HEAD + "    target: size(agent)\n", 4, "true or false"),
        (HEAD + "    target: pii(result) == []\n", 4, "only at stage result"),
        (HEAD + "    target: agent.matches('(')\n", 4, "invalid regular expression"),
        (HEAD + "    target: attempted('x', 'day')\n", 4, "'trace' or 'session'"),
        (HEAD + "    target: action.params.all(text, text != '')\n", 4, "loop variable"),
        (HEAD + "    conditions:\n      - !attempted\n", 5, "in quotes"),
        (HEAD + "    conditions:\n      - true ? true : false\n", 5, "in quotes"),
        (HEAD + "    on_violation: alert_to_slack( #risk)\n", 4, "comment"),
        (HEAD + "    priority: true\n", 4, "priority: expected a whole number"),
        (HEAD + "    owner: 2030\n", 4, "owner: expected text; put it in quotes"),
        (HEAD + "    on_violation:\n      - a\n      -\n", 6, "on_violation: expected text, but it is blank"),
        (HEAD + "counters:\n  - {name: é, window: day}\n", 5, "name: expected a name such as"),
        (HEAD + "    priority: 101\n", 4, "100"),
        (HEAD + "    expires: 2030-02-30\n", 4, "not a valid"),
        (HEAD + "    expires: 01/02/2030\n", 4, "2030-01-31"),
        (HEAD + "    expires: 2030-01-01\n    effective: 2031-01-01\n", 2, "later than"),
        (HEAD + "\ttarget: x\n", 4, "plain spaces"),
        (HEAD + "---\n" + HEAD, 4, "one YAML document"),
        (HEAD + "counters:\n  - {name: n, window: week}\n", 5, "such as 90s"),
        (HEAD + "counters:\n  - {name: n, window: day, timezone: Mars/Base}\n", 5, "unknown timezone"),
        (HEAD + "counters:\n  - {name: n, window: day}\n  - {name: n.m, window: day}\n", 6, "clashes"),
        (HEAD + "counters:\n  - {name: n, window: day, add: context.n}\n", 5, "cannot depend"),
        (BOMB, 7, "aliases expand"),
        ("a: " + "[" * 100_000, 1, "nesting"),
    ],
    ids=lambda value: value[-30:] if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_by_line(text, line, words):
    with pytest.raises(InputError) as refusal:
        PolicySet.parse(text, "p.yaml")
    assert str(refusal.value).startswith(f"p.yaml:{line}: ")
    assert words in str(refusal.value)


def test_a_file_reads_the_same_however_it_was_saved(shared, tmp_path):
    clean = load_policies(shared / "policies" / "shop.yaml")
    assert clean.policies["refund_amount_limit"].form.on_violation == ["alert_to_slack(#risk-channel)"]
    saved = tmp_path / "SHOP.YML"
    saved.write_bytes(b"\xef\xbb\xbf" + clean.text.replace("\n", "\r\n").encode())
    assert load_policies(tmp_path).digest == clean.digest
    saved.write_text(f"---\n{clean.text.replace('DENY', 'deny')}\n\n---\n")
    assert load_policies(saved).form == clean.form
    saved.write_text(clean.text, "utf-16")
    with pytest.raises(InputError, match="save it as UTF-8"):
        load_policies(saved)


def test_prose_may_be_left_blank():
    assert PolicySet.parse(HEAD + "    description:\n    owner:\n").policies["a"].form.description == ""


def test_a_name_may_be_in_any_script():
    for name in ("退款", "सीमा", "ชื่อ", "a\u200cb", "é 1/b"):
        assert PolicySet.parse(text_of(ALLOW_ALL, policy_set=name)).name == name
    for name in ("a\n", "-a", "a²", "a→b", "a\u202e", "a" * 201):
        with pytest.raises(InputError, match="policy_set: expected"):
            PolicySet.parse(text_of(ALLOW_ALL, policy_set=name))


def test_merge_keys_give_defaults():
    text = "policies:\n  - &base {policy_id: a, effect: DENY}\n  - {<<: *base, policy_id: no}\n"
    assert {name: p.effect for name, p in PolicySet.parse(text).policies.items()} == {
        "a": "DENY",
        "no": "DENY",
    }


def test_a_folder_holds_named_sets(tmp_path):
    with pytest.raises(InputError, match="no policy file"):
        load_policies(tmp_path)
    with pytest.raises(InputError, match=r"missing\.yaml: No such file"):
        load_policies(tmp_path / "missing.yaml")
    for name in ("sales", "support"):
        (tmp_path / f"{name}.yaml").write_text(text_of(ALLOW_ALL, policy_set=name))
    (tmp_path / "sales.test.yaml").write_text("cases: []")
    assert list(load_all(tmp_path)) == ["sales", "support"]
    assert load_policies(tmp_path, "support").name == "support"
    with pytest.raises(InputError, match="name one of sales, support"):
        load_policies(tmp_path)
    with pytest.raises(InputError, match="did you mean 'support'"):
        load_policies(tmp_path, "suport")
    (tmp_path / "copy.yaml").write_text(text_of(ALLOW_ALL, policy_set="sales"))
    with pytest.raises(InputError, match=r"also defined in .*copy.yaml"):
        load_all(tmp_path)


def test_the_schema_accepts_the_examples_and_refuses_a_misspelling(shared):
    schema = json_schema(SetForm)
    for file in [*policy_files(EXAMPLES), *policy_files(shared / "policies")]:
        jsonschema.validate(json.loads(json.dumps(yaml.safe_load(file.read_text()), default=str)), schema)
    for wrong in [{"condition": []}, {"priority": 0}, {"effect": "BLOCK"}, {"opa": "a b"}, {"target": []}]:
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate({"policies": [ALLOW_ALL | wrong]}, schema)


def test_kafka_needs_an_explicit_store_only_for_state_that_spans_traces(shared, home):
    shop, retail = (load_policies(shared / "policies" / name) for name in ("shop.yaml", "retail.yaml"))
    fleet = load_settings(kafka="broker.invalid:9092")
    Engine.live(retail, MemoryState(), fleet)
    Engine.live(shop, MemoryState(), load_settings(kafka="broker.invalid:9092", state=str(home / "state.db")))
    for policies in (shop, load_policies(EXAMPLES / "order.yaml")):
        with pytest.raises(InputError, match="EXECPROOF_STATE"):
            Engine.live(policies, MemoryState(), fleet)


@pytest.mark.parametrize("address", ["state.db", "postgres://:hunter2@db/x", "redis://:hunter2@host:port"])
def test_a_bad_store_address_is_refused_without_its_password(home, address):
    with pytest.raises(InputError, match="state setting") as refusal:
        open_state(load_settings(state=address))
    assert "hunter2" not in str(refusal.value)


def test_a_large_set_evaluates_only_the_policies_of_the_tool():
    rules = [
        {"policy_id": f"p{n}", "effect": "DENY", "target": target, "conditions": [f"action.params.x < {n}"]}
        for n in range(600)
        for target in [f"action.name == 't{n}'" if n % 2 else f"action.name == 't{n}' && agent != 'root'"]
    ]
    engine = engine_of(ALLOW_ALL, *rules)
    for n in (300, 301):
        assert [policy.id for policy, _ in engine.policies.plan("action", f"t{n}").inline] == [f"p{n}"]
        assert decide(engine, call({"x": n}, f"t{n}")).policy_ids == (f"p{n}",)
        assert not decide(engine, call({"x": n - 1}, f"t{n}")).blocked
