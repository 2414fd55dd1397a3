"""The engine against a slow, obvious evaluator that shares no code with it and uses no CEL."""

import math
from fractions import Fraction

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from policy_helpers import CARD, Evidence, attempt, call, decide, engine_of, guard_of

TOOLS = ["a", "b", "c"]
MODES = ["deny_overrides", "priority", "first_match", "majority"]
COUNTER = {"name": "spent", "target": "action.name == 'a'", "add": "action.params.x", "window": "trace"}
DOUBTFUL = [..., None, "1", True, [1], math.nan, math.inf, -math.inf]

tools = st.sampled_from(TOOLS)
limits = st.sampled_from([0, 0.3, 1, 2])
atoms = st.one_of(
    st.tuples(st.just("is"), tools),
    st.tuples(st.just("in"), st.lists(tools, min_size=1, max_size=2)),
    st.tuples(st.sampled_from(["x<=", "spent+x<="]), limits),
    st.tuples(st.just("attempted"), tools),
    st.just(("has",)),
)
trees = st.recursive(
    atoms,
    lambda inner: st.tuples(st.just("not"), inner) | st.tuples(st.sampled_from(["&&", "||"]), inner, inner),
    max_leaves=3,
)
rules = st.fixed_dictionaries(
    {
        "effect": st.sampled_from(["ALLOW", "ALLOW", "DENY", "DENY", "REQUIRE_APPROVAL", "ALERT"]),
        "target": st.none() | trees,
        "conditions": st.lists(trees, max_size=2),
        "priority": st.integers(1, 3),
        "shadow": st.sampled_from([False, False, False, True]),
    }
)
rule_lists = st.lists(rules, min_size=1, max_size=5)
values = st.sampled_from([0, 0.1, 0.2, 1, 3, -1]) | st.sampled_from([0.1, 0.2]) | st.sampled_from(DOUBTFUL)
calls = st.lists(st.tuples(tools, values, st.booleans()), min_size=1, max_size=6)
OPEN = {"effect": "ALLOW", "target": None, "conditions": [], "priority": 1, "shadow": False}


def source(tree):
    match tree:
        case "is", tool:
            return f"action.name == {tool!r}"
        case "in", names:
            return f"action.name in {names!r}"
        case "x<=", limit:
            return f"action.params.x <= {limit}"
        case "spent+x<=", limit:
            return f"context.spent + action.params.x <= {limit}"
        case "attempted", tool:
            return f"attempted({tool!r})"
        case ("has",):
            return "has(action.params.x)"
        case "not", inner:
            return f"!({source(inner)})"
        case operator, left, right:
            return f"({source(left)}) {operator} ({source(right)})"


def number(x):
    return Fraction(str(x)) if type(x) in (int, float) and math.isfinite(x) else None


def truth(tree, tool, x, spent, attempted):
    """True, False, or None for doubt."""
    match tree:
        case "is", name:
            return tool == name
        case "in", names:
            return tool in names
        case "x<=", limit:
            return None if number(x) is None else number(x) <= number(limit)
        case "spent+x<=", limit:
            return None if number(x) is None else spent + number(x) <= number(limit)
        case "attempted", name:
            return name in attempted
        case ("has",):
            return x is not ...
    sides = [truth(side, tool, x, spent, attempted) for side in tree[1:]]
    if tree[0] == "not":
        return None if sides[0] is None else not sides[0]
    settles = tree[0] == "||"
    return settles if settles in sides else None if None in sides else not settles


def enforcing(rule):
    return rule["effect"] == "ALLOW" or (rule["effect"] != "ALERT" and not rule["shadow"])


def obvious_verdict(rules, mode, approved, *facts):
    met = []
    for rule in rules:
        target = rule["target"] is None or truth(rule["target"], *facts)
        good = all(truth(condition, *facts) is True for condition in rule["conditions"])
        if rule["effect"] == "ALLOW":
            if target is True and good:
                met.append(rule)
        elif target is not False and not (good and rule["conditions"]):
            met.append(rule)
    votes = [rule for rule in met if enforcing(rule)]
    effects = [rule["effect"] for rule in votes]
    if "ALLOW" not in effects:
        return "DENY"
    if mode == "first_match":
        effects = effects[:1]
    if mode == "priority":
        effects = [rule["effect"] for rule in votes if all(rule["priority"] >= v["priority"] for v in votes)]
    if "DENY" in effects and not (mode == "majority" and effects.count("ALLOW") > effects.count("DENY")):
        return "DENY"
    tool, x = facts[:2]
    limited = any(enforcing(rule) and "spent" in repr(rule) for rule in rules)
    if limited and tool == "a" and (number(x) is None or x < 0):
        return "DENY"
    if "REQUIRE_APPROVAL" in effects and not approved:
        return "REQUIRE_APPROVAL"
    return "ALERT" if len(met) > len(votes) else "ALLOW"


def obvious_verdicts(rules, mode, calls):
    spent, attempted, verdicts = Fraction(0), set(), []
    for tool, x, approved in calls:
        verdicts.append(obvious_verdict(rules, mode, approved, tool, x, spent, attempted))
        if verdicts[-1] in ("ALLOW", "ALERT"):
            attempted.add(tool)
            spent += number(x) if tool == "a" and number(x) is not None and x >= 0 else 0
    return verdicts


def written(rules):
    return [
        {
            "policy_id": f"p{index}",
            "effect": rule["effect"],
            "target": "true" if rule["target"] is None else source(rule["target"]),
            "conditions": [source(condition) for condition in rule["conditions"]],
            "priority": rule["priority"],
            "mode": "shadow" if rule["shadow"] and rule["effect"] != "ALLOW" else "inline",
        }
        for index, rule in enumerate(rules)
    ]


def verdicts(rules, mode, calls):
    engine, attempted, found = engine_of(*written(rules), combine=mode, counters=[COUNTER]), set(), []
    for tool, x, approved in calls:
        step = call({} if x is ... else {"x": x}, tool, attempted=attempted)
        decision = decide(engine, step, approved=approved)
        assert decision.blocked == (decision.verdict in ("DENY", "REQUIRE_APPROVAL"))
        attempted |= set() if decision.blocked else {tool}
        found.append(decision.verdict)
    return found


@settings(max_examples=400)
@given(rule_lists, st.booleans(), st.sampled_from(MODES), calls)
def test_the_engine_agrees_with_the_obvious_evaluator(rules, opened, mode, calls):
    rules = [*rules, OPEN] if opened else rules
    assert verdicts(rules, mode, calls) == obvious_verdicts(rules, mode, calls)


@settings(max_examples=100, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(rule_lists, st.sampled_from(MODES), st.lists(st.tuples(tools, values | st.just(CARD)), max_size=6))
def test_a_replay_finds_what_the_guard_found(home, rules, mode, calls):
    rules = [rule for rule in rules if rule["effect"] != "REQUIRE_APPROVAL"]
    guard = guard_of(*written([*rules, OPEN]), combine=mode, counters=[COUNTER])
    with guard.trace() as trace:
        refusals = [attempt(guard, tool, **{} if x is ... else {"x": x}) for tool, x in calls]
    evidence = Evidence(guard)
    actions = [step for step in evidence.replay(evidence.events(trace)) if step.event.kind == "action"]
    assert [[found.policy_id for found in step.findings if found.blocked] for step in actions] == refusals
    for step in actions:
        assert step.outcome == "recomputed" or (
            step.outcome == "not recomputable" and b"masked" in step.event.detail
        )


@given(rule_lists, st.sampled_from(MODES), calls)
def test_default_deny(rules, mode, calls):
    rules = [rule | {"effect": "ALERT"} if rule["effect"] == "ALLOW" else rule for rule in rules]
    assert set(verdicts(rules, mode, calls)) == {"DENY"}


@given(rule_lists, st.integers(0, 5), calls)
def test_deny_overrides(rules, place, calls):
    rules = [*rules[:place], OPEN | {"effect": "DENY"}, *rules[place:], OPEN | {"priority": 3}]
    assert set(verdicts(rules, "deny_overrides", calls)) == {"DENY"}


@given(st.sampled_from(DOUBTFUL), limits, st.booleans(), st.sampled_from(MODES), tools)
def test_doubt_denies(x, limit, negated, mode, tool):
    doubt = ("not", ("x<=", limit)) if negated else ("x<=", limit)
    for part in ({"target": doubt}, {"conditions": [doubt]}):
        assert verdicts([OPEN | part], mode, [(tool, x, True)]) == ["DENY"]
        assert verdicts([OPEN | part | {"effect": "DENY"}, OPEN], mode, [(tool, x, True)]) == ["DENY"]


@given(rule_lists, st.sampled_from(["deny_overrides", "priority", "majority"]), calls, st.data())
def test_file_order_is_irrelevant(rules, mode, calls, data):
    shuffled = data.draw(st.permutations([*rules, OPEN]))
    assert verdicts(shuffled, mode, calls) == verdicts([*rules, OPEN], mode, calls)


def test_file_order_decides_under_first_match():
    rules = [OPEN, OPEN | {"effect": "DENY"}]
    assert verdicts(rules, "first_match", [("b", 1, False)]) == ["ALLOW"]
    assert verdicts(rules[::-1], "first_match", [("b", 1, False)]) == ["DENY"]
