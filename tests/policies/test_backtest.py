import json

from policy_helpers import ALLOW_ALL, attempt, deny_unless, guard_of, text_of

from execproof.audit.backtest import backtest
from execproof.policies.sets import PolicySet
from execproof.streams.access import open_store

PAY = "action.name == 'pay'"
SPENT = {"name": "spent", "target": PAY, "add": "action.params.x", "per": "context.user.id", "window": "24h"}


def limit(most):
    return ALLOW_ALL, deny_unless(f"context.spent + action.params.x <= {most}", target=PAY)


def test_retail_history_gives_the_same_violations_and_changes_nothing(home, shared, cli):
    cli("import", *sorted((shared / "data" / "traces").glob("*retail*")))
    tables = " UNION ALL ".join(
        f"SELECT '{name}', count(), sum(cityHash64(toString(tuple(*)))) FROM {name} FINAL"
        for name in ("event_rows", "violation_rows", "policy_rows", "log_rows")
    )
    stored = ["query", f"SELECT * FROM ({tables}) ORDER BY 1"]
    before = cli(*stored).stdout
    report = json.loads(cli("policy", "backtest", shared / "policies" / "retail.yaml", "--json").stdout)
    assert report["violations"] == {"confirm_first": 24, "items_change_once": 9, "identify_first": 1}
    assert (report["traces"], report["actions"], report["unevaluated"]) == (215, 1660, {})
    assert sum(len(change["fires"]) for change in report["changes"]) == 34
    shop = cli("policy", "backtest", shared / "policies" / "shop.yaml", "--limit", 2).stdout
    assert "1,660 steps would change: 1,660 newly blocked" in shop
    assert cli(*stored).stdout == before
    assert not (home / "state").exists()


def test_counters_replay_in_time_order_across_overlapping_traces(home, monkeypatch):
    monkeypatch.setattr("execproof.sinks.store.PAGE_ROWS", 4)
    guard = guard_of(*limit(10), counters=[SPENT])
    with guard.trace(user="u1") as slow:
        with guard.trace(user="u1") as quick:
            assert [attempt(guard, "pay", x=x) for x in (6, 5)] == [[], ["rule"]]
        assert attempt(guard, "pay", x=4) == []
    guard.flush()

    def changes(*policies, **options):
        report = backtest(store, PolicySet.parse(text_of(*policies, counters=[SPENT])), **options)
        found = [(change.trace_id, change.verdict_before, change.verdict_after) for change in report.changes]
        return found, report.newly_blocked, report.newly_allowed

    with open_store(guard.settings) as store:
        assert changes(*limit(10)) == ([], 0, 0)
        assert changes(*limit(7)) == ([(slow.id, "ALLOW", "DENY")], 1, 0)
        assert changes(*limit(11)) == ([(quick.id, "DENY", "ALLOW"), (slow.id, "ALLOW", "DENY")], 1, 1)
        assert changes(*limit(7), agent="other") == changes(*limit(7), until=1) == ([], 0, 0)
