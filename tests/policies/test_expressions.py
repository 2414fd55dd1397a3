from decimal import Decimal

import pytest
from policy_helpers import ALLOW_ALL, call, decide, deny_unless, engine_of

from execproof.schemas.errors import InputError
from execproof.schemas.events import to_json

NAN, INFINITY = float("nan"), float("inf")
UNREAD = {"$unread": "a live client"}


def passes(condition, x):
    engine = engine_of(ALLOW_ALL, deny_unless(condition.replace("X", "action.params.x")))
    return not decide(engine, call({} if x is ... else {"x": x})).blocked


@pytest.mark.parametrize(
    ("condition", "good", "bad"),
    [
        ("X + 0.2 <= 0.3", [0.1, Decimal("0.1"), 0], [0.1000001, Decimal("0.1000000000000000000001")]),
        ("X * 3 == 3.3 && X - 1 == 0.1 && X / 10 == 0.11", [1.1, Decimal("1.10")], [1.2]),
        ("X <= 500", [500, 500.0, Decimal(500)], [Decimal("500.00000000000000000001"), 2**70, -(2**70)]),
        ("!(X > 500)", [5], [..., None, "5", True, [5], NAN, -INFINITY, Decimal("NaN"), Decimal("1e-99999")]),
        ("!(double(X) > 500.0)", ["5", 5], ["nan", "-inf", "five"]),
        ("!(10 / X < 0)", [1, 0.5], [0, 0.0]),
        ("X / 2 == -3.5 && int(X / 2) == -3 && X % 2 == -1", [-7, -7.0], [-6]),
        ("X / 4 <= 0.5", [1, 2], [3, 3.0]),
        ("X * 100 % 1 == 0", [10.25, 3], [10.255]),
        ("[1, 2][X / 2] == 2", [2], [3]),
        ("X <= (size('a') == 1.0 ? 1000 : 500.5)", [600], [1001]),
        ("X > 1", [1.7976931348623157e308, Decimal("1.7976931348623157e308")], [Decimal("1.8e308")]),
        ("X != context.user.id", ["u2", None], ["u1", ["u1"], 7]),
        ("!(X in [context.user.id])", ["u2"], ["u1", ["u1"], 7]),
        ("!(X in {'7': 1})", ["8"], ["7", 7]),
        ("X.all(to, to != 'x')", [["y", None]], [["x"], [["x"]]]),
        ("X[0] != 1", [[2], [1.5]], [[1], [1.0], ["1"], [True]]),
        ("'x' in X == false", [["y"], [], [None], {"y": 1}], [["x"], [["x"]], "x"]),
        ("X > 2 == false", [1], [3]),
        ("type(X) in [int, double] && type(X) != string && X != null && [X] != []", [1, 0.5], ["1", None]),
        ("X.filter(i, i.n > 0).size() + 1 == 3001", [[{"n": 1}] * 3000], [[]]),
        ("X.exists_one(n, n + 1 == 2)", [[1, 2]], [[1, 1.0]]),
        ("size(X) + 0.5 > 2 && size(X) < 2.5", ["ab"], ["a", "abc"]),
        ("X + 1 > 0", [1], [2**63 - 1]),
        ("X != 'admin'", ["user", None], ["admin", ["admin"], 7, ..., UNREAD]),
        ("'admin' != X", ["user"], [["admin"]]),
        ("!(X in ['a', 'b'])", ["c"], ["a", ["a"], {"a": 1}]),
        ("X != 0", [1], [0, 0.0, "0", False]),
        ("X == 'ok'", ["ok"], ["ok\0 and more", "\ud800"]),
        ("!X.contains('DROP')", ["SELECT"], ["\0DROP", 5]),
        ("X", [True], [False, 1, "true", "error", None]),
        ("!has(X) || X < 5", [..., 4], [None, 5]),
        ("!has(X.y)", [{}], [{"y": None}, UNREAD]),
        ("X.all(item, item.price * item.count < 0.31)", [[{"price": 0.1, "count": 3}]], [[{"price": 1}]]),
        ("X.all(n, !(n > 5))", [[1, Decimal("2.5")]], [[1, NAN], [1] * 20_000]),
        ("X['a-b'][0] + [1] == [0, 1] // action.nam", [{"a-b": [[0]]}], [{"a-b": []}]),
        ("'action.nam _+_' + X.lowerAscii() == 'action.nam _+_a'", ["A"], ["B"]),
        ("X.replace(agent, '') == '7'", ["agent7"], ["other7"]),
        ("now - timestamp(X) < duration('1h')", ["2200-01-01T00:00:00Z"], ["2001-01-01T00:00:00Z", "soon"]),
        ("X.all(u, host(u) == 'a.example')", [["https://a.example/"]], [["https://a.example/", "ftp://b"]]),
        ("X.all(v, pii(v) == [])", [["hi", 5, None, {"a": [1.5]}]], [[{"a": "someone@example.com"}]]),
        ("pii(X) == []", [{"a": NAN}, "a\0b"], ["\0 someone@example.com", [UNREAD], ...]),
    ],
)
def test_conditions(condition, good, bad):
    assert [x for x in good if not passes(condition, x)] == []
    assert [x for x in bad if passes(condition, x)] == []


@pytest.mark.parametrize(
    "condition",
    [
        "{'a': 1}[action.params.x] == 1",
        "int(action.params.x) == 1",
        "timestamp(action.params.x) < now",
        "'a'.matches('(' + action.params.x)",
        "host(action.params.x) == 'a'",
        "tables(action.params.x) == []",
        "action.params.x > 1",
    ],
)
def test_no_message_or_record_quotes_a_value(condition):
    decision = decide(engine_of(ALLOW_ALL, deny_unless(condition)), call({"x": "hunter2 ("}))
    assert decision.blocked
    assert condition in decision.message
    assert b"hunter2" not in decision.message.encode() + to_json(decision.record)


@pytest.mark.parametrize(
    "condition",
    [
        "context.user.spent < 1",
        "context['user']['spent'] < 1",
        "context.user['spe' + 'nt'] < 1",
        "[context].all(c, c.user.spent < 1)",
    ],
)
def test_a_caller_cannot_supply_a_counter(condition):
    counter = {"name": "user.spent", "per": "context.user.id", "window": "day"}
    engine = engine_of(ALLOW_ALL, deny_unless(condition), counters=[counter])
    step = call(context={"user": {"id": "u1", "spent": 0}})
    decide(engine, step)
    assert decide(engine, step).blocked


@pytest.mark.parametrize(
    ("condition", "hint"),
    [
        ("now - timestamp(action.params.at) < duration('30d')", "720h"),
        ("now > timestamp('2030-01-01')", "with its offset"),
        ("now.getHours('Europe/Pari') < 18", "name a timezone"),
    ],
)
def test_a_literal_that_could_never_be_evaluated_is_refused_on_loading(condition, hint):
    with pytest.raises(InputError, match=rf":\d+: .*{hint}"):
        engine_of(deny_unless(condition))
