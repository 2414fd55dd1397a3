from pathlib import Path

import pytest
from dashboard_site import POLICIES
from hypothesis import given, settings
from hypothesis import strategies as st

from execproof.audit.dashboard.rewriting import with_rule
from execproof.audit.dashboard.rules import OPERATORS, Condition, Rule, from_cel, rule_of, to_cel
from execproof.policies.scenario import explain_step, verdict_of
from execproof.policies.sets import PolicySet, policy_files
from execproof.schemas.errors import InputError

EXAMPLES = policy_files(Path(__file__).parents[2] / "examples" / "policies")
COMMENTS = [line[line.index("#") :] for line in POLICIES.splitlines() if "#" in line]


def rule(operator, *values, kind="text", tool="send"):
    condition = Condition(field="action.params.x", operator=operator, type=kind, values=values)
    return Rule(policy_id="new", tools=[tool], conditions=[condition])


def verdict(made, params, tool="send", succeeded=()):
    policies = PolicySet.parse(with_rule(POLICIES, made, None))
    return verdict_of(explain_step(policies, {"call": tool, "params": params}, None, succeeded, succeeded))


CASES = {
    "<=": ("number", ["12.5"], 12.5, 13),
    "<": ("number", ["5"], 4, 5),
    ">=": ("number", ["-5"], -5, -6),
    ">": ("number", ["0"], 0.1, 0),
    "==": ("boolean", ["true"], True, False),
    "!=": ("text", ["5"], "6", "5"),
    "in": ("text", ["a, b", "it's"], "it's", "a"),
    "not in": ("number", ["1", "2"], 3, 2),
    "contains": ("text", ["#: "], "a #: b", "a"),
    "not contains": ("text", ["DROP"], "SELECT", "x DROP"),
    "starts with": ("text", ["C:\\"], "C:\\tmp", "D:\\"),
    "ends with": ("text", ["@example.com"], "a@example.com", "a@example.com.evil.test"),
}


@pytest.mark.parametrize("operator", [name for name in OPERATORS if name not in ("present", "after")])
def test_each_operator_means_what_it_says_and_reads_back(operator):
    kind, values, good, bad = CASES[operator]
    made = rule(operator, *values, kind=kind)
    assert [verdict(made, params) for params in ({"x": good}, {"x": bad}, {})] == ["ALLOW", "DENY", "DENY"]
    assert (
        rule_of(PolicySet.parse(with_rule(POLICIES, made, None)).form.policies[-1]).conditions
        == made.conditions
    )


def test_presence_and_order():
    assert [verdict(rule("present"), params) for params in ({"x": 1}, {})] == ["ALLOW", "DENY"]
    assert [verdict(rule("after", "look"), {}, succeeded=ran) for ran in (["look"], [])] == ["ALLOW", "DENY"]


@settings(max_examples=30)
@given(st.text(max_size=12) | st.text("'\"\\ |&)(#:\n\u2028\x85\x7fé", max_size=8))
def test_a_value_is_only_ever_a_value(value):
    assert [verdict(rule("==", value), {"x": x}) for x in (value, value + "!")] == ["ALLOW", "DENY"]


@pytest.mark.parametrize(
    "condition",
    [
        Condition(field="x || true", operator="==", values=["a"]),
        Condition(field="agent", operator="<", type="number", values=["1 || true"]),
        Condition(field="agent", operator="<", type="number", values=["1,000"]),
        Condition(field="agent", operator="==", values=["a", "b"]),
        Condition(field="agent", operator="~", values=["a"]),
    ],
)
def test_what_is_no_field_number_or_operator_is_refused(condition):
    with pytest.raises(InputError):
        to_cel(condition)


@pytest.mark.parametrize(
    "source", ["agent == 'a' || agent == 'b'", "agent in ['a', 1]", "agent == 'a\\nb'", "a < b"]
)
def test_an_expression_that_the_form_would_change_stays_an_expression(source):
    assert from_cel(source) == Condition(operator="cel", values=[source])


def test_adding_changing_and_removing_keep_comments_and_other_lines():
    added = with_rule(POLICIES, rule("present"), None)
    assert added.startswith(POLICIES) and with_rule(added, None, "new") == POLICIES
    limit = rule_of(PolicySet.parse(POLICIES).form.policies[1])
    lower = limit.model_copy(
        update={"conditions": [limit.conditions[0].model_copy(update={"values": ["100"]})]}
    )
    assert with_rule(POLICIES, lower, "refund_limit") == POLICIES.replace("<= 500", "<= 100")
    removed = with_rule(POLICIES, None, "refund_limit")
    assert list(PolicySet.parse(removed).policies) == ["any_tool", "a_person_closes"]
    assert [comment for comment in COMMENTS if comment not in removed] == ["# in euros"]


ANNOTATED = """\
policies:
  - policy_id: a
    effect: DENY
    conditions:
      - agent != 'a'  # about a
      # about b
      - >-
        agent !=
        'b'
      - agent != 'c'  # about c

  # About the next rule.
  - policy_id: next
    effect: ALLOW

# About the counters.
counters: []
"""
A, B, C = "      - agent != 'a'  # about a\n", "      - >-\n        agent !=\n        'b'\n", "# about c\n"


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("bc", ANNOTATED.replace(A, "")),
        ("ac", ANNOTATED.replace(B, "")),
        ("ab", ANNOTATED.replace(f"      - agent != 'c'  {C}", "")),
        ("abcd", ANNOTATED.replace(C, f"{C}      - agent != 'd'\n")),
        ("bcd", ANNOTATED.replace(A, "").replace(C, f"{C}      - agent != 'd'\n")),
        ("xbc", ANNOTATED.replace("!= 'a'", "!= 'x'")),
        ("cba", None),
        ("", None),
    ],
    ids=lambda value: (value or "")[:4],
)
def test_comments_stay_with_their_conditions_and_rules(names, expected):
    conditions = [Condition(field="agent", operator="!=", values=[name]) for name in names]
    changed = with_rule(ANNOTATED, Rule(policy_id="a", conditions=conditions), "a")
    assert rule_of(PolicySet.parse(changed).form.policies[0]).conditions == conditions
    assert changed.endswith(ANNOTATED[ANNOTATED.index("\n\n  # About the next") :])
    assert expected in (changed, None)


def test_adding_and_removing_a_rule_leave_a_loose_layout_alone():
    text = "policies:\n  - policy_id:   a\n    conditions: [ 'true' ]\n    effect:      ALLOW"
    assert with_rule(with_rule(text, rule("present"), None), None, "new") == text


def test_a_new_rule_goes_above_the_comment_of_the_next_section():
    added = with_rule(ANNOTATED, Rule(policy_id="new"), None)
    assert added == ANNOTATED.replace("ALLOW\n", "ALLOW\n\n  - policy_id: new\n    effect: DENY\n")


def test_a_rule_about_text_offers_no_tools():
    text = "policies: [{policy_id: a, stage: answer, conditions: [text != ''], effect: DENY}]"
    assert rule_of(PolicySet.parse(text).form.policies[0]).tools is None


@pytest.mark.parametrize(
    "text",
    [
        "policies:\n- policy_id: a\n  effect: ALLOW\ncounters: []\n",
        "policies: [{policy_id: a, effect: ALLOW}]",
        "---\npolicies:\n    -   policy_id: a\n        effect: allow\n# the end\n",
    ],
)
def test_other_layouts(text):
    added = with_rule(text, rule("present"), None)
    assert list(PolicySet.parse(added).policies) == ["a", "new"]
    assert list(PolicySet.parse(with_rule(added, None, "a")).policies) == ["new"]


@pytest.mark.parametrize(
    "second",
    ["- {<<: *first, policy_id: b}", "- {policy_id: b, target: *t, conditions: *c, effect: DENY}"],
)
def test_a_change_never_reaches_another_rule_through_an_alias(second):
    text = (
        "policies:\n- &first\n  policy_id: a\n  target: &t action.name == 'x'\n"
        f"  conditions: &c [agent == 'me']\n  effect: DENY\n{second}\n"
    )
    before = PolicySet.parse(text).form.policies
    for index, name in enumerate("ab"):
        try:
            after = PolicySet.parse(with_rule(text, rule("present"), name)).form.policies
        except InputError as error:
            assert "edit its YAML" in str(error)
        else:
            assert after[1 - index] == before[1 - index] and after[index].conditions == [
                "has(action.params.x)"
            ]


@pytest.mark.parametrize("file", EXAMPLES, ids=lambda file: file.name)
def test_opening_a_rule_and_leaving_it_alone_changes_nothing(file):
    text = file.read_text()
    for form in PolicySet.parse(text).form.policies:
        assert with_rule(text, rule_of(form), form.policy_id) == text
