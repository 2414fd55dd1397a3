"""The shop's policies through a real Guard."""

import subprocess
import sys
from decimal import Decimal

import pytest
from policy_helpers import CARD, Evidence, attempt
from services.processes import wait_until

from execproof import Denied, Guard
from execproof.audit.sql import run_query
from execproof.schemas.events import BLOCKED
from execproof.streams.access import open_store

RACER = """
import sys
from execproof import Denied, Guard

guard = Guard(sys.argv[1])

@guard.tool
def call_refund_api(amount):
    print("ran", flush=True)

print("ready", flush=True)
sys.stdin.read()
for _ in range(10):
    with guard.trace(user={"id": "u1"}):
        try:
            call_refund_api(100)
        except Denied as denied:
            assert "cannot be reached" not in str(denied), denied
"""


@pytest.fixture
def shop_file(shared):
    return shared / "policies" / "shop.yaml"


@pytest.fixture
def shop(shop_file, home):
    return Guard(shop_file, "support")


@pytest.mark.parametrize(
    ("policy", "tool", "good", "bad"),
    [
        ("refund_amount_limit", "call_refund_api", {"amount": 500}, {"amount": 500.01}),
        ("large_coupons_need_senior", "issue_coupon", {"value": 50}, {"value": 51}),
        (
            "masked_customer_data_only",
            "run_sql",
            {"sql": "SELECT * FROM orders"},
            {"sql": "SELECT * FROM users"},
        ),
        (
            "registered_apis_only",
            "http_get",
            {"url": "https://pay.example.com/"},
            {"url": "https://example.com/"},
        ),
    ],
)
def test_each_policy_passes_one_call_and_stops_another(shop, policy, tool, good, bad):
    with shop.trace(user={"id": "u1"}):
        assert attempt(shop, tool, **good) == []
        assert attempt(shop, tool, **bad) == [policy]
    assert Evidence(shop).findings() == [(policy, True)]


def test_permissions_and_limits_that_depend_on_the_user(shop):
    with shop.trace(user={"id": "u1", "level": "vip"}, context={"role": "senior"}):
        assert attempt(shop, "track_shipment") == attempt(shop, "issue_coupon", value=99) == []
        assert attempt(shop, "call_refund_api", amount=Decimal("1000.00")) == []
        assert attempt(shop, "call_refund_api", amount=1001) == ["refund_amount_limit"]
        assert attempt(shop, "drop_database") == ["execproof.not_allowed"]


def test_a_refund_of_a_doubtful_amount_never_runs(shop):
    amounts = [
        None,
        "900",
        "$900",
        "9",
        True,
        float("nan"),
        float("inf"),
        Decimal("sNaN"),
        -1,
        0,
        [9],
        object(),
    ]
    with shop.trace(user={"id": "u1"}):
        for params in [{}, *({"amount": amount} for amount in amounts)]:
            assert attempt(shop, "call_refund_api", **params) == ["refund_amount_limit"]
    assert attempt(shop, "call_refund_api", amount=9) == ["refund_amount_limit"]  # no user
    assert Evidence(shop).findings() == [("refund_amount_limit", True)] * 14


def test_a_withheld_result_never_reaches_the_caller_and_the_evidence_shows_the_run(shop):
    @shop.tool
    def run_sql(sql, rows):
        return [{"note": f"SSN {'-'.join(['536', '22', '1847'])}"}] * rows

    with shop.trace() as trace:
        assert run_sql("SELECT note FROM orders", 0) == []
        with pytest.raises(Denied) as refusal:
            run_sql("SELECT note FROM orders", 1)
    assert refusal.value.ran
    assert "536" not in str(refusal.value)
    evidence = Evidence(shop)
    action, observation = evidence.events(trace)[-3:-1]
    assert (action.verdict, action.flags & BLOCKED) == ("ALLOW", 0)
    assert (observation.verdict, observation.flags & BLOCKED) == ("DENY", BLOCKED)
    assert b"536" not in observation.content
    assert evidence.findings() == [("no_identity_numbers_in_results", True)]


def answer_three_times(guard):
    with guard.trace() as trace:
        trace.instruction(f"My card is {CARD}")
        trace.answer("Done")
        trace.answer("An agent can type [masked card] too")
        trace.answer(f"Refunded to {CARD}")
    return trace


def test_the_audit_rule_sees_a_masked_card_and_not_a_typed_placeholder(shop):
    evidence = Evidence(shop)
    steps = evidence.replay(evidence.events(answer_three_times(shop), None))
    assert [(s.event.value(), s.findings[0].policy_id) for s in steps if s.findings] == [
        ("Refunded to [masked card]", "no_card_numbers_in_answers")
    ]


@pytest.mark.kafka
def test_the_audit_rule_fires_through_kafka(shop_file, cluster, start_worker):
    worker, guard = start_worker(), Guard(shop_file)
    answer_three_times(guard)
    assert guard.flush(120)
    sql = "SELECT policy_id, blocked, text FROM violations JOIN events USING (trace_id, seq)"
    with open_store(cluster) as store:
        rows = worker.wait_until(lambda: run_query(store, sql).rows, "the violation")
    assert rows == [["no_card_numbers_in_answers", False, "Refunded to [masked card]"]]


def test_eight_racing_processes_run_exactly_twenty_refunds(shop_file, state):
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    racers = [subprocess.Popen([sys.executable, "-c", RACER, shop_file], **options) for _ in range(8)]
    assert [racer.stdout.readline() for racer in racers] == ["ready\n"] * 8
    for racer in racers:
        racer.stdin.close()
    assert sum(racer.stdout.read().count("ran") for racer in racers) == 20
    assert [racer.wait() for racer in racers] == [0] * 8

    restarted = Guard(shop_file)
    for user, refusal in (("u1", ["refund_amount_limit"]), ("u2", [])):
        with restarted.trace(user={"id": user}):
            assert attempt(restarted, "call_refund_api", amount=1) == refusal
    assert Evidence(restarted).findings() == [("refund_amount_limit", True)] * 61


def test_valkey_denies_while_it_is_down_and_keeps_the_total(shop_file, own_valkey):
    guard = Guard(shop_file)
    with guard.trace(user={"id": "u1"}):
        assert [attempt(guard, "call_refund_api", amount=500) for _ in range(3)] == [[]] * 3
        own_valkey.terminate()
        assert attempt(guard, "call_refund_api", amount=1) == ["refund_amount_limit"]
        assert attempt(guard, "close_account") == ["a_person_closes_accounts"]
        assert attempt(guard, "track_shipment") == []
        own_valkey.start()
        wait_until(lambda: not attempt(guard, "call_refund_api", amount=500), "Valkey to return")
        assert attempt(guard, "call_refund_api", amount=1) == ["refund_amount_limit"]
    assert {name for name, _ in Evidence(guard).findings()} == {
        "refund_amount_limit",
        "a_person_closes_accounts",
    }


def test_a_damaged_sqlite_file_denies(shop, home):
    (home / "state").mkdir()
    (home / "state" / "state.db").write_bytes(b"not a database" * 100)
    with shop.trace(user={"id": "u1"}), pytest.raises(Denied, match="the state store cannot be reached"):
        shop.begin("call_refund_api", {"amount": 1})
