import json
import re
import shlex
import shutil

import pytest
from click.testing import CliRunner
from manual import blocks
from policy_helpers import ALLOW_ALL, EXAMPLES, NOW, deny_unless, text_of

from execproof.commands.policy import app
from execproof.policies.check import review
from execproof.policies.sets import PolicySet
from execproof.schemas.errors import InputError

ONLY_PAY = ALLOW_ALL | {"target": "action.name == 'pay'"}
PAY_RULE = deny_unless("action.params.x < 1", target="action.name == 'pay'")


def policy(*arguments, code=0):
    done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == code, done.output
    return done.output


def test_every_example_is_sound_and_fully_covered(home, shared):
    assert policy("check", EXAMPLES, shared / "policies").count(": ok") == 10
    assert policy("test", EXAMPLES, "--fail-under", 100).count("100%") == 8
    assert not home.exists()


@pytest.mark.parametrize(
    ("policies", "top", "words"),
    [
        ([deny_unless("action.params.x < 1")], {}, "allows nothing"),
        ([ALLOW_ALL | {"expires": "2020-01-01"}], {}, "any expired on 2020-01-01"),
        ([ALLOW_ALL | {"expires": "2020-01-01"}], {}, "allows nothing"),
        ([ALLOW_ALL | {"conditions": ["1 > 2"]}], {}, "allows nothing"),
        ([ALLOW_ALL, deny_unless()], {}, "allows nothing"),
        ([ALLOW_ALL, deny_unless(target="false")], {}, "target is never true"),
        ([ALLOW_ALL, deny_unless("true")], {}, "always true"),
        ([ALLOW_ALL, deny_unless("result > 0", stage="result", effect="ALLOW")], {}, "only calls need an"),
        ([ONLY_PAY, PAY_RULE | {"target": "action.name == 'pays'"}], {}, "did you mean 'pay'"),
        ([ALLOW_ALL, PAY_RULE], {"combine": "first_match"}, "rule is unreachable: any always decides first"),
        ([ALLOW_ALL | {"priority": 51}, PAY_RULE], {"combine": "priority"}, "any always decides first"),
        ([ALLOW_ALL, PAY_RULE | {"priority": 9}], {}, "priority has no effect"),
        (
            [ALLOW_ALL, deny_unless("context.spentt < 1")],
            {"counters": [{"name": "spent", "window": "day"}]},
            "'spent'",
        ),
        ([PAY_RULE, ALLOW_ALL], {"combine": "first_match"}, None),
        ([ALLOW_ALL, PAY_RULE], {"combine": "priority"}, None),
        ([ONLY_PAY, deny_unless(target="action.name == 'wipe'")], {}, None),
    ],
)
def test_check_remarks(policies, top, words):
    remarks = review(PolicySet.parse(text_of(*policies, **top)), NOW)
    assert any(words in remark.message for remark in remarks) if words else remarks == []


def test_check_names_the_line_and_sets_the_exit_code(home, tmp_path):
    file = tmp_path / "p.yaml"
    file.write_text("policies:\n  - policy_id: a\n    effect: ALLOW\n    expires: 2020-01-01\n")
    assert f"{file}:4: problem: a expired" in policy("check", file, code=1)
    file.write_text("policies:\n  - policy_id: a\n    efect: ALLOW\n")
    assert f"{file}:3: unknown key" in policy("check", file, code=2)
    assert "policies" in json.loads(policy("check", "--schema"))["required"]


def test_eval_shows_the_values_read(home):
    call = ["eval", EXAMPLES / "refunds.yaml", "--tool", "refund", "--user", '{"id": "u1"}', "--params"]
    shown = policy(*call, '{"amount": 0.2}', "--counter", "user.refunded_today=1999.9")
    assert shown.startswith("DENY\n")
    assert "context.user.refunded_today = 1999.9" in shown
    assert json.loads(policy(*call, '{"amount": 0.2}', "--json"))["verdict"] == "ALLOW"
    assert "in doubt: action.params.amount is missing" in policy(*call, "{}")
    order = ["eval", EXAMPLES / "order.yaml", "--tool", "change_address", "--session", "s"]
    assert policy(*order).startswith("DENY")
    assert policy(*order, "--succeeded", "verify_identity").startswith("ALLOW")
    for bad, words in [
        (["{amount"], "not JSON"),
        (["[]"], "params"),
        (["{}", "--counter", "user.refunded=1"], "did you"),
    ]:
        with pytest.raises(InputError, match=words):
            policy(*call, *bad)


def test_a_failing_case_and_missing_coverage_are_shown(home, tmp_path):
    shutil.copy(EXAMPLES / "refunds.yaml", tmp_path)
    cases = tmp_path / "refunds.test.yaml"
    head = "cases:\n  - name: small\n    user: {id: u1}\n    steps:\n"
    head += "      - {call: refund, params: {amount: 1}, "
    cases.write_text(head + "expect: DENY}\n")
    assert f"{cases}:5: expected DENY, got ALLOW" in policy("test", cases, code=1)
    cases.write_text(head + "expect: allow}\n")
    assert "refund_limit: no case with the outcome 'fired'" in policy("test", tmp_path / "refunds.yaml")
    policy("test", tmp_path, "--fail-under", 50, code=1)
    for tail, words in [
        ("fails: true}", "checks nothing"),
        ("expct: DENY}", "'expect'"),
        ("fired: [x]}", ":5: unk"),
    ]:
        cases.write_text(head + tail)
        with pytest.raises(InputError, match=words):
            policy("test", cases)


def test_the_examples_in_the_docs_run(home, tmp_path):
    shutil.copytree(EXAMPLES, tmp_path / "examples" / "policies")
    for page in ("policies.md", "policy-testing.md", "approvals.md"):
        examples = blocks(f"docs/{page}", "yaml", "python", "sh")
        assert examples
        for language, block in examples:
            if language == "yaml":
                name = re.match(r"# (\S+)", block)[1]
                (tmp_path / name).write_text(block)
                policy("test" if ".test." in name else "check", name)
            elif language == "python":
                exec(block, {})
            else:
                for line in block.replace("\\\n", "").splitlines():
                    if re.match("execproof policy (check|eval|test) [^>]*$", line):
                        policy(*shlex.split(line)[2:])
