"""Counters and shared history, on SQLite and on a real Valkey server."""

import os
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from decimal import Decimal

import pytest
import redis
from policy_helpers import ALLOW_ALL, NOW, Evidence, attempt, call, decide, deny_unless, engine_of, guard_of

from execproof.policies.approvals import Approvals
from execproof.policies.counters import DAY, SECOND
from execproof.policies.judging import judge
from execproof.policies.state import open_state
from execproof.policies.totals import CounterTotals
from execproof.schemas.events import to_json
from execproof.schemas.findings import to_micros
from execproof.schemas.settings import load_settings

HOUR = 3600 * SECOND


def limited(state, limit, **counter):
    counter = {"name": "spent", "add": "action.params.x", "per": "context.user.id", "window": "day"} | counter
    rule = deny_unless(f"context.spent + action.params.x <= {limit}")
    return engine_of(ALLOW_ALL, rule, counters=[counter], state=state)


def runs(engine, x, **step):
    return not decide(engine, call({"x": x}, **step)).blocked


def test_sums_are_exact_and_blocked_calls_add_nothing(state):
    engine = limited(state, 0.3)
    assert [runs(engine, x) for x in (0.1, 5, Decimal("0.2"), 1e-18, 0)] == [True, False, True, False, True]
    (count,) = decide(engine, call({"x": 0})).record.counters
    assert (count.ordinal, count.total, count.add) == (4, "0.3", "0")


def test_a_negative_amount_is_refused_although_the_condition_holds(state):
    engine = limited(state, 10)
    assert decide(engine, call({"x": -5})).policy_ids == ("execproof.uncounted",)
    assert [runs(engine, 10), runs(engine, 1)] == [True, False]


def test_a_call_with_no_key_is_denied(state):
    for user in (None, "", ["u1"]):
        assert not runs(limited(state, 10), 1, user=user)
    assert not runs(limited(state, 10, window="session"), 1)


def test_a_key_of_another_type_opens_no_new_total(state):
    engine = limited(state, 1)
    assert [runs(engine, 1, user=user) for user in (70, "70", 70.0, 7)] == [True, False, False, True]


def test_several_per_values_do_not_run_together(state):
    engine = limited(state, 1, per=["agent", "context.user.id"])
    pairs = [("a", "b:c"), ("a:b", "c"), ("a", "b:c")]
    assert [runs(engine, 1, agent=agent, user=user) for agent, user in pairs] == [True, True, False]


def test_an_action_is_counted_once(state):
    engine = limited(state, 10)
    first = engine.decide(call({"x": 6}), "one")
    assert runs(engine, 4)
    assert engine.decide(call({"x": 6}), "one") == first
    assert engine.decide(call({"x": 7}), "one").blocked
    assert decide(engine, call({"x": 0})).record.counters[0].total == "10"


def test_an_unrecorded_call_is_given_back_once(state):
    engine = limited(state, 10)
    assert runs(engine, 4)
    decision = decide(engine, call({"x": 6}))
    engine.undo(decision)
    engine.undo(decision)
    assert [runs(engine, 6), runs(engine, 1)] == [True, False]


@pytest.mark.parametrize("window", ["day", "1h"])
@pytest.mark.parametrize(
    ("count", "ok", "freed"), [("attempts", 0, 0), ("successes", 1, 0), ("successes", 0, 1)]
)
def test_a_failed_call_stays_counted_unless_successes_are_counted(state, window, count, ok, freed):
    engine, step = limited(state, 10, count=count, window=window), call({"x": 10})
    decision = decide(engine, step)
    assert not runs(engine, 1)  # held while it runs
    record = engine.finished(step, decision, ok)
    assert [(c.add, c.of) for c in record.counters] == [("-10", 1)] if freed else record is None
    assert runs(engine, 10) == freed


def test_windows(state):
    evening = to_micros(datetime(2040, 3, 1, 15, 59, 59, tzinfo=UTC))
    daily = limited(state, 1, timezone="Asia/Shanghai")
    assert [runs(daily, 1, now=evening + s * SECOND) for s in (-9, 0, 1, 2)] == [True, False, True, False]
    long_day = to_micros(datetime(2040, 11, 4, 4, tzinfo=UTC))  # it has 25 hours there
    daily = limited(state, 1, timezone="America/New_York")
    assert [runs(daily, 1, now=long_day + late) for late in (-1, 0, 25 * HOUR - 1, 25 * HOUR)] == [1, 1, 0, 1]
    rolling = limited(state, 3, window="24h")
    attempts = [(2, 0), (1, HOUR), (1, DAY - 1), (2, DAY), (1, DAY), (1, DAY + HOUR), (3, 3 * DAY)]
    assert [runs(rolling, x, now=NOW + late) for x, late in attempts] == [1, 1, 0, 1, 0, 1, 1]
    by_trace, by_session = limited(state, 1, window="trace"), limited(state, 1, window="session")
    assert [runs(by_trace, 1, trace_id=name) for name in "aab"] == [True, False, True]
    assert [runs(by_session, 1, trace_id=t, session=s) for t, s in ("as", "bs", "bz")] == [True, False, True]


def test_racing_threads_hold_two_limits_at_once(state):
    counters = [{"name": "all", "window": "day"}, {"name": "own", "per": "context.user.id", "window": "1h"}]
    engine = engine_of(
        ALLOW_ALL, deny_unless("context.all < 30", "context.own < 20"), counters=counters, state=state
    )
    users = ["u1"] * 40 + ["u2"] * 40
    with ThreadPoolExecutor(16) as pool:
        decisions = list(pool.map(lambda user: decide(engine, call(user=user)), users))
    assert sorted(d.record.counters[0].ordinal for d in decisions if not d.blocked) == list(range(1, 31))
    assert max(d.record.counters[1].ordinal for d in decisions) <= 20


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_children_share_the_parents_total(state):
    engine = limited(state, 21)
    assert runs(engine, 1)
    children = []
    for _ in range(4):
        children.append(os.fork())
        if not children[-1]:
            try:
                os._exit(sum(runs(engine, 1) for _ in range(10)))
            finally:
                os._exit(99)
    ran = sum(runs(engine, 1) for _ in range(10))
    assert ran + sum(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children) == 20


@pytest.mark.parametrize("span", ["trace", "session"])
def test_history_is_shared_between_writers(state, span):
    rules = ALLOW_ALL, deny_unless(f"succeeded('verify', '{span}')", target="action.name == 'pay'")
    one, other = engine_of(*rules, state=state), engine_of(*rules, state=open_state(load_settings()))
    verify = call(tool="verify", session="s1")
    one.finished(verify, decide(one, verify), ok=False)
    assert not runs(other, 1, session="s1")
    one.finished(verify, decide(one, verify), ok=True)
    assert runs(other, 1, session="s1")
    assert runs(other, 1, session="s1", trace_id="t2") == (span == "session")
    assert not runs(other, 1, session="s2", trace_id="t3")


def test_of_two_racing_first_calls_one_sees_the_other(state, monkeypatch):
    rules = ALLOW_ALL, deny_unless("!attempted('pay', 'session')")
    one, other = engine_of(*rules, state=state), engine_of(*rules, state=open_state(load_settings()))

    def judge_then_lose(*arguments):
        judgement = judge(*arguments)
        monkeypatch.setattr("execproof.policies.engine.judge", judge)
        assert runs(other, 1, session="s")
        return judgement

    monkeypatch.setattr("execproof.policies.engine.judge", judge_then_lose)
    assert not runs(one, 1, session="s")


def test_another_process_can_give_an_addition_back(state):
    engine, step = limited(state, 10, count="successes"), call({"x": 10})
    decision = decide(engine, step)
    assert limited(open_state(load_settings()), 10, count="successes").finished(step, decision, ok=False)
    assert [runs(engine, 10), runs(engine, 1)] == [True, False]


def test_history_ignores_blocked_and_unrecorded_calls(state):
    rule = deny_unless("!attempted('pay', 'session')", "action.params.x > 0")
    engine = engine_of(ALLOW_ALL, rule, state=state)
    assert not runs(engine, 0, session="s")
    engine.undo(decide(engine, call({"x": 1}, session="s")))
    assert [runs(engine, 1, session="s"), runs(engine, 1, session="s")] == [True, False]


def test_the_record_does_not_show_what_a_key_is_made_of(state, tmp_path):
    step = call({"x": 1, "card": "4111111111111111"})
    elsewhere = open_state(load_settings(state=str(tmp_path / "other.db")))
    records = [decide(limited(each, 1, per="action.params.card"), step).record for each in (state, elsewhere)]
    assert b"4111111111111111" not in to_json(records)
    assert records[0].counters[0].key != records[1].counters[0].key


def test_forgetting_removes_one_users_state_and_no_one_elses(state, home):
    own, team = (
        limited(state, 1, per=["agent", "context.user.id"]),
        limited(state, 1, per="agent", window="1h"),
    )
    keys = [decide(own, call({"x": 1}, user=user)).record.counters[0].key for user in ("gone", "stays")]
    assert runs(team, 1, user="gone")
    queue = Approvals(state)
    for user in ("gone", "stays"):
        queue.request(call(user=user), {"address": f"street of {user}"}, ["p"], "", 60)
    assert state.forget("gone") == 2
    assert [approval.user_id for approval in queue.all()] == ["stays"]
    if hasattr(state, "path"):
        stored = b"".join(file.read_bytes() for file in state.path.parent.iterdir())
        assert [text.encode() in stored for text in (*keys, "gone", "stays")] == [False, True, False, True]
    assert [runs(own, 1, user="gone"), runs(own, 1, user="stays"), runs(team, 1)] == [True, False, False]


def test_expired_totals_leave_the_sqlite_file(home):
    state = open_state(load_settings())
    engine = limited(state, 1)
    old, new = (decide(engine, call({"x": 1}, now=NOW - age)).record.counters[0].key for age in (5 * DAY, 0))
    assert all(runs(engine, 0) for _ in range(1001))
    assert (state.read(old).total, state.read(new).total) == ("0", "1")


def test_an_unknown_format_denies_and_is_named(state, caplog):
    assert runs(limited(state, 10), 1)
    if hasattr(state, "path"):
        state.close()
        sqlite3.connect(state.path).execute("PRAGMA user_version = 9").connection.close()
    else:
        settings = load_settings()
        redis.Redis.from_url(settings.state).set(f"{settings.topic_prefix}:identity", "9:00")
    assert not runs(limited(state, 10), 1)
    assert "format version 9" in caplog.text


def test_an_emptied_server_does_not_split_a_total(own_valkey):
    old = limited(open_state(load_settings()), 1)
    assert runs(old, 1)
    redis.Redis.from_url(own_valkey.url).flushall()
    assert runs(limited(open_state(load_settings()), 1), 1)
    assert [runs(old, 1), runs(old, 1), runs(old, 0)] == [False, False, True]


@pytest.mark.parametrize("loss", ["file", "server", "one total"])
def test_a_wiped_store_begins_new_totals_but_a_lost_total_does_not_add_up(request, home, loss):
    server = None if loss == "file" else redis.Redis.from_url(request.getfixturevalue("own_valkey").url)
    guard = guard_of(ALLOW_ALL, deny_unless("context.n < 9"), counters=[{"name": "n", "window": "day"}])
    assert attempt(guard, "pay") == attempt(guard, "pay") == []
    if server is None:
        guard.state.close()
        (home / "state" / "state.db").unlink()
    else:
        server.delete(*server.keys("*" if loss == "server" else "*:counter:*"))
    assert attempt(guard, "pay") == []
    evidence = Evidence(guard).read()
    totals = CounterTotals(evidence.sets.get)
    for event in (event for trace in evidence.traces.values() for event in trace):
        totals.add(event, event.position)
    assert (len(list(totals.discrepancies())), totals.checked) == (loss == "one total", 3)


def test_a_store_that_is_down_blocks_nothing_for_a_shadow_policy(own_valkey):
    own_valkey.kill()
    counters = [{"name": "n", "window": "day"}]
    rule = deny_unless("context.n < 5", mode="shadow")
    decision = decide(
        engine_of(ALLOW_ALL, rule, counters=counters, state=open_state(load_settings())), call()
    )
    assert (decision.verdict, decision.blocked, decision.record.store_down) == ("ALERT", False, True)


def test_rules_over_time_are_not_evaluable_without_a_clock(state):
    decision = decide(limited(state, 1), call({"x": 5}, now=None), enforce=False)
    assert (decision.verdict, decision.record.unevaluated) == ("ALLOW", ("rule",))


@pytest.mark.parametrize(("first", "second", "fits"), [(1, 9, 1), (9, 1, 9)])
def test_a_total_that_another_process_erased_and_rebuilt_is_read_afresh(state, first, second, fits):
    mine, other = limited(state, 10), limited(open_state(load_settings()), 10)
    assert runs(mine, first)
    other.state.forget("u1")
    assert runs(other, second)
    assert [runs(mine, fits + 1), runs(mine, fits), runs(mine, 1)] == [False, True, False]


def test_an_engine_is_remote_only_if_its_policies_use_a_server(state):
    history = engine_of(ALLOW_ALL, deny_unless("attempted('verify')"), state=state)
    assert limited(state, 1).remote == history.remote == (not hasattr(state, "path"))
    assert not engine_of(ALLOW_ALL, deny_unless("action.params.x < 1"), state=state).remote
