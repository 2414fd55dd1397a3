"""Honest records replay cleanly, and each forged twin is caught."""

import copy
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from policy_helpers import ALLOW_ALL, CARD, Evidence, attempt, deny_unless, guard_of, text_of

from execproof.policies.explain import explain_recorded
from execproof.policies.sets import PolicySet
from execproof.policies.totals import CounterTotals
from execproof.schemas.events import BLOCKED, to_json

MISMATCH = "execproof.verdict_mismatch"
PAY = "action.name == 'pay'"
SPENT = {"name": "spent", "target": PAY, "add": "action.params.x", "window": "trace"}
RULE = deny_unless(
    "succeeded('verify')", "!attempted('quit')", "context.spent + action.params.x <= 10", target=PAY
)


@pytest.fixture
def story(home):
    """The evidence, and the events of a trace with its five payments."""
    guard = guard_of(ALLOW_ALL, RULE, counters=[SPENT])
    with guard.trace(user={"id": "u1"}) as trace:
        for tool, x in [
            ("pay", 1),
            ("verify", 0),
            ("pay", 6),
            ("pay", 5),
            ("pay", 1),
            ("quit", 0),
            ("pay", 1),
        ]:
            attempt(guard, tool, x=x)
    evidence = Evidence(guard)
    events = evidence.events(trace)
    return evidence, events, [event for event in events if (event.kind, event.tool) == ("action", "pay")]


def forge(event, allow=True, count=None, **record):
    detail = event.details()
    detail["policy"] |= record
    detail["policy"]["counters"][0] |= count or {}
    if allow:
        event.verdict, event.flags = "ALLOW", event.flags & ~BLOCKED
        detail["policy"].pop("fired", None)
    event.detail = to_json(detail)


def test_an_honest_trace_is_recomputed(story):
    evidence, events, _ = story
    assert evidence.findings(events) == [("rule", True)] * 3
    assert {step.outcome for step in evidence.replay(events) if step.event.kind == "action"} == {"recomputed"}


FACTS = {"succeeded:trace:verify": 1, "attempted:trace:quit": 0}


@pytest.mark.parametrize(
    ("payment", "forgery", "words"),
    [
        (2, {"count": {"ordinal": 2, "add": "5"}}, "the policies give DENY"),
        (0, {"facts": FACTS, "count": {"ordinal": 1, "add": "1"}}, "holds no such call"),
        (4, {"facts": FACTS, "count": {"ordinal": 3, "add": "1"}}, "holds such a call"),
        (2, {"count": {"ordinal": 2, "add": "5", "total": "1"}}, "not what this trace added"),
        (1, {"count": {"add": "1"}}, "not the step's amount"),
        (1, {"count": {"add": None}}, "not the step's amount"),
        (1, {"count": {"name": "other"}}, "was not read"),
        (1, {"count": {"total": "NaN"}}, "not a number"),
        (1, {"approved": True}, "claims an approval"),
        (1, {"store_down": True}, "the policies give DENY"),
        (2, {"allow": False, "fired": ["any"]}, "other policies fire"),
        (1, {"fired": 7, "allow": False}, "cannot be read"),
    ],
)
def test_a_forged_record_is_a_mismatch(story, payment, forgery, words):
    evidence, events, payments = story
    forge(payments[payment], **forgery)
    step = evidence.replay(events)[payments[payment].position]
    assert step.outcome == "mismatch"
    assert words in next(found.reason for found in step.findings if found.policy_id == MISMATCH)


def test_a_denied_call_that_ran_is_found(story):
    evidence, events, payments = story
    ran = copy.copy(events[payments[1].position + 1])
    ran.position, ran.detail = len(events), to_json({"id": payments[0].details()["id"]})
    assert evidence.findings([*events, ran])[-1] == ("execproof.denied_call_ran", False)
    payments[0].flags &= ~BLOCKED
    assert evidence.findings(events)[0] == ("execproof.denied_call_ran", False)


def test_a_result_that_skipped_its_policy_is_a_mismatch(home):
    guard = guard_of(ALLOW_ALL, deny_unless("result == 'fine'", stage="result"))
    with guard.trace() as trace:
        attempt(guard, "read", "fine")
    evidence = Evidence(guard)
    events = evidence.events(trace)
    assert evidence.findings(events) == []
    events[2].verdict, events[2].detail = "", to_json({"id": events[2].details()["id"]})
    assert evidence.findings(events) == [(MISMATCH, False)]


@pytest.mark.parametrize("depth", [300, 700, 100_000])
def test_deep_nesting_does_not_make_a_replay_raise(story, depth):
    evidence, events, payments = story
    payments[1].content = b'{"x":' + b"[" * depth + b"]" * depth + b"}"
    masked = [{"kind": "card", "at": "", "placeholder": "[masked card]"}]
    payments[1].detail = to_json(payments[1].details() | {"masked": masked})
    assert (MISMATCH, False) in evidence.findings(events)


def test_a_stored_step_is_explained_with_the_values_behind_it(story):
    evidence, events, payments = story
    (named,) = evidence.sets.values()
    permit, rule = explain_recorded(events[: payments[2].position + 1], named)
    assert (permit.status, rule.status) == ("permits", "fired")
    assert [part.outcome for part in rule.evaluations] == ["true", "true", "true", "false"]
    assert rule.evaluations[-1].values == {"context.spent": 6, "action.params.x": 5}
    other = PolicySet.parse(text_of(deny_unless("attempted('pay')", mode="audit")))
    statuses = [explain_recorded(events[: pay.position + 1], other)[0].status for pay in payments[:3]]
    assert statuses == ["fired", "fired", "passed"]
    assert explain_recorded(events, named) == []


def test_unregistered_and_unknown_sets_are_found(story):
    evidence, events, _ = story
    assert len(evidence.findings(events, registered=set(evidence.sets))) == 3
    assert (
        evidence.findings(events, registered={"other"}).count(("execproof.unregistered_policy", False)) == 7
    )
    evidence.sets.clear()
    assert evidence.findings(events).count(("execproof.unknown_policy", False)) == 7


def test_a_gap_or_an_erasure_is_never_a_mismatch(story):
    evidence, events, _ = story
    for lost in range(len(events)):
        erased = copy.deepcopy(events)
        erased[lost].erase()
        for damaged in (events[:lost] + events[lost + 1 :], erased):
            steps = evidence.replay(damaged)
            later = {s.outcome for s in steps if s.event.kind == "action" and s.event.position >= lost}
            assert later <= {"not recomputable"}
            assert {found.policy_id for step in steps for found in step.findings} <= {"rule"}


def test_only_a_verdict_that_reads_a_hidden_value_is_not_recomputable(home):
    guard = guard_of(ALLOW_ALL, deny_unless("action.params.note.startsWith('4')"))
    with guard.trace() as trace:
        attempt(guard, "pay", note=CARD)
        attempt(guard, "pay", note="4", card=CARD)
        guard.tool(lambda note: None, record="digest")("4")
    evidence = Evidence(guard)
    outcomes = [
        step.outcome for step in evidence.replay(evidence.events(trace)) if step.event.kind == "action"
    ]
    assert outcomes == ["not recomputable", "recomputed", "not recomputable"]
    assert evidence.findings() == []


def test_racing_threads_in_one_trace_raise_no_mismatch(home):
    guard = guard_of(ALLOW_ALL, RULE, counters=[SPENT | {"count": "successes"}])

    def work(n):
        with suppress(ZeroDivisionError, PermissionError):
            name = {20: "verify", 280: "quit"}.get(n, "pay")
            guard.tool(lambda x: 1 / ((n + 1) % 3 if name == "pay" else 1), name=name)(0.07)

    with guard.trace() as trace, ThreadPoolExecutor(12) as pool:
        list(pool.map(trace.bind(work), range(300)))
    assert set(Evidence(guard).findings()) == {("rule", True)}


def test_a_workers_own_set_reports_and_says_what_it_cannot_evaluate(story):
    evidence, events, _ = story
    counters = [SPENT | {"add": 1}, {"name": "today", "window": "day"}]
    policies = [
        deny_unless("context.spent < 1", policy_id="once", target=PAY),
        deny_unless("context.today < 1", policy_id="daily", target=PAY, mode="audit"),
        deny_unless("action.params.x != 5"),
    ]
    own = [PolicySet.parse(text_of(*policies, counters=counters))]
    assert [found for found in evidence.findings(events, audit=own) if found != ("rule", True)] == [
        ("once", False)
    ] * 3
    assert {step.unevaluated for step in evidence.replay(events, own)} == {(), ("daily",)}
    assert evidence.findings(events, audit=list(evidence.sets.values())) == evidence.findings(events)


def test_audit_policies_read_recorded_totals_and_session_history(home):
    rule = deny_unless("context.n < 2 || succeeded('verify', 'session')", mode="audit", target=PAY)
    guard = guard_of(ALLOW_ALL, rule, counters=[{"name": "n", "target": PAY, "window": "day"}])
    for tool in ("pay", "pay", "pay", "verify", "pay"):
        with guard.trace(session="s1"):
            assert attempt(guard, tool) == []
    assert Evidence(guard).findings() == [("rule", False)]


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 2**70)
    | st.sampled_from(["", "rule", "1e999", "-1", "spent"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["kind", "id", "x", "user"]), inner)
    ),
    max_leaves=4,
)
PLACES = ["id", "masked", "instruction", "cost", "approval", "finding", "policy", "content", "kind", "flags"]
PLACES += [f"policy.{name}" for name in ("set", "fired", "also_met", "facts", "opa", "unfit", "counters")]
PLACES += [f"count.{name}" for name in ("name", "key", "ordinal", "total", "add", "of")]


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.tuples(st.integers(0, 12), st.sampled_from(PLACES), JSON, st.integers(0, 255)), max_size=4)
)
def test_no_signed_nonsense_makes_a_replay_raise(story, edits):
    evidence, events = story[0], copy.deepcopy(story[1])
    for index, place, value, number in edits:
        event = events[index]
        detail = event.details()
        if place == "content":
            event.content = to_json(value)
        elif place == "kind":
            event.kind = ("action", "observation", "approval", "notice", "usage", "instruction", "start")[
                number % 7
            ]
        elif place == "flags":
            event.flags = number
        with suppress(KeyError, TypeError, IndexError):
            holder = detail["policy"] if "." in place else detail
            (holder["counters"][0] if place.startswith("count") else holder)[place.rpartition(".")[2]] = value
        event.detail = to_json(detail)
    own = PolicySet.parse(text_of(RULE, counters=[SPENT | {"count": "successes"}]))
    for step in evidence.replay(events, [own], registered=set()):
        assert len({found.policy_id for found in step.findings}) == len(step.findings)
        msgspec.json.encode(step.findings)
    for index, *_ in edits:
        explain_recorded(events[: index + 1], next(iter(evidence.sets.values())))


@pytest.mark.parametrize("window", ["day", "1h"])
@pytest.mark.parametrize(
    ("forgery", "words"),
    [
        ({}, None),
        ({"total": "2"}, "not the sum"),
        ({"ordinal": 4, "total": "2"}, "one ordinal"),
        (None, None),
    ],
)
def test_totals_add_up_across_traces(home, window, forgery, words):
    guard = guard_of(ALLOW_ALL, counters=[SPENT | {"window": window, "count": "successes"}])
    for x in (1, 2, 3, 4):
        guard.tool(lambda x: x, name="pay", failed=lambda x: x == 2)(x)
    evidence = Evidence(guard).read()
    events = sorted((event for trace in evidence.traces.values() for event in trace), key=lambda e: -e.time)
    last, third = [event for event in events if event.kind == "action"][:2]
    if forgery is None:
        third.erase()
    else:
        forge(last, count=forgery)
    totals = CounterTotals(evidence.sets.get)
    for event in events:
        totals.add(event, event.position)
    found = [(each.trace_id, words in each.reason) for each in totals.discrepancies()]
    assert found == ([(last.trace_id.hex(), True)] if words else [])
    assert (totals.checked, totals.gaps) == ((4, 1) if forgery is None else (5, 0))
