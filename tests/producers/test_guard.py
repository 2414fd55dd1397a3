import asyncio
import errno
import functools
import inspect
import json
import os
import pickle
import socket
import traceback
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from decimal import Decimal
from importlib.resources import files

import pytest
from evidence import rows
from policy_helpers import ALLOW_ALL, Evidence, deny_unless, guard_of
from pydantic import BaseModel

from execproof import Denied, Guard, InputError

SHOP = files("execproof") / "demo_policies.yaml"
EMAIL = "customer@example.com"
CALLS = "SELECT kind, verdict, params, result FROM events WHERE tool != '' ORDER BY seq"


@pytest.fixture
def shop(home):
    return Guard(SHOP, agent="support")


@pytest.fixture
def recorder(home):
    return Guard(None)


def test_the_documented_story_is_decided_and_recorded(shop):
    ran = []

    @shop.tool
    def call_refund_api(order_id: str, amount: float) -> str:
        ran.append(amount)
        return "refunded"

    with shop.trace(user={"id": "u1"}, session="s1", context={"role": "senior"}) as trace:
        trace.instruction("Refund order 123")
        trace.thought("It arrived broken")
        with pytest.raises(PermissionError, match="At most 500") as denied:
            call_refund_api("123", 900)
        assert call_refund_api("123", amount=90) == "refunded"
        trace.answer("I cannot refund that much")

    assert ran == [90]
    assert pickle.loads(pickle.dumps(denied.value)).policy_ids == ["refund_amount_limit"]
    assert rows(
        "SELECT seq, kind, verdict, params || result || text FROM events WHERE seq > 0 ORDER BY seq", shop
    ) == [
        (1, "instruction", "", "Refund order 123"),
        (2, "thought", "", "It arrived broken"),
        (3, "action", "DENY", '{"order_id":"123","amount":900}'),
        (4, "action", "ALLOW", '{"order_id":"123","amount":90}'),
        (5, "observation", "", "refunded"),
        (6, "answer", "ALLOW", "I cannot refund that much"),
        (7, "end", "", ""),
    ]
    assert rows(
        "SELECT trace_id, seq, policy_id, effect, blocked, tool, agent, session, user_id FROM violations"
    ) == [(trace.id, 3, "refund_amount_limit", "DENY", True, "call_refund_api", "support", "s1", "u1")]
    assert rows("SELECT trace_id, user_id, events, length(root), status FROM traces") == [
        (trace.id, "u1", 8, 64, "complete")
    ]


def test_no_doubtful_amount_is_refunded(shop):
    ran = []

    @shop.tool(name="call_refund_api")
    def refund(order_id, amount):
        ran.append(amount)

    doubtful = [
        None,
        "900",
        "$900",
        "9",
        True,
        float("nan"),
        float("inf"),
        -float("inf"),
        -5,
        Decimal("NaN"),
        [1],
    ]
    with shop.trace(user="u1"):
        for arguments in [(), *((amount,) for amount in doubtful)]:
            with pytest.raises(Denied):
                refund("123", *arguments)
        refund("123", Decimal("499.99"))
    with pytest.raises(Denied):
        refund("123", 5)  # outside a trace there is no user to count it for
    assert ran == [Decimal("499.99")]
    assert rows("SELECT DISTINCT policy_id FROM violations WHERE policy_id LIKE '%mismatch'", shop) == []


def test_arguments_are_bound_by_name(recorder):
    class Shop:
        @recorder.tool
        def method(self, order, reason="broken"): ...

        @recorder.tool
        @staticmethod
        def static(order, /, *more, urgent=False, **extra): ...

    def whole(region, order): ...

    with recorder.trace():
        Shop().method(1)
        Shop().method(reason="late", order=2)
        Shop.static(3, 4, note="x")
        Shop.static(5, order=6)
        recorder.tool(functools.partial(whole, "eu"))(7)
    found = rows("SELECT tool, params FROM events WHERE kind = 'action' ORDER BY seq", recorder)
    assert [(tool, json.loads(params)) for tool, params in found] == [
        ("method", {"order": 1, "reason": "broken"}),
        ("method", {"order": 2, "reason": "late"}),
        ("static", {"order": 3, "more": [4], "urgent": False, "note": "x"}),
        ("static", {"order": 5, "more": [], "urgent": False, "extra": {"order": 6}}),
        ("whole", {"order": 7}),
    ]
    assert list(inspect.signature(Shop.method).parameters) == ["self", "order", "reason"]


def test_any_value_is_recorded_and_passed_on_untouched(recorder):
    class Order(BaseModel):
        total: Decimal

    cycle = []
    cycle.append(cycle)
    echo = recorder.tool(lambda value: value, name="echo")
    with socket.socket() as client, recorder.trace():
        values = [
            Decimal("1.10"),
            datetime(2027, 1, 2, tzinfo=UTC),
            b"\xff",
            Order(total=3),
            cycle,
            client,
            "\ud800",
        ]
        for value in values:
            assert echo(value) is value
    found = rows("SELECT params FROM events WHERE kind = 'action' ORDER BY seq", recorder)
    assert len(found) == len(values)
    assert found[0] == ('{"value":1.10}',)
    assert found[3] == ('{"value":{"total":3}}',)


def test_an_error_reaches_the_caller_and_the_evidence(recorder):
    error = KeyError("no such order")

    @recorder.tool
    def broken():
        raise error

    with pytest.raises(KeyError) as raised:
        broken()
    assert raised.value is error
    assert rows("SELECT failed, result FROM events WHERE kind = 'observation'", recorder) == [
        (True, "KeyError: 'no such order'")
    ]


@pytest.mark.parametrize("kind", ["function", "coroutine", "generator", "async generator"])
def test_an_error_is_withheld_only_for_what_it_says(home, kind):
    conditions = ["size(pii(result)) == 0", "size(result) <= 5", "has(result.rows)", "result.status == 'ok'"]
    guard = guard_of(ALLOW_ALL, deny_unless(*conditions, stage="result"))

    def function(error):
        raise error

    async def coroutine(error):
        raise error

    def generator(error):
        yield function(error)

    async def async_generator(error):
        yield function(error)

    async def collect(error):
        return [item async for item in guard.tool(lambda: async_generator(error))()]

    run = {
        "function": lambda error: guard.tool(lambda: function(error))(),
        "coroutine": lambda error: asyncio.run(guard.tool(lambda: coroutine(error))()),
        "generator": lambda error: list(guard.tool(lambda: generator(error))()),
        "async generator": lambda error: asyncio.run(collect(error)),
    }[kind]
    harmless, private = LookupError("no such customer"), LookupError(f"duplicate key {EMAIL}")
    with guard.trace() as trace:
        with pytest.raises(LookupError) as passed:
            run(harmless)
        with pytest.raises(Denied) as withheld:
            run(private)
    assert (passed.value, withheld.value.ran) == (harmless, True)
    assert EMAIL not in "".join(traceback.format_exception(withheld.value))
    evidence = Evidence(guard)
    recorded = [event.value() for event in evidence.events(trace, "observation")]
    assert recorded == ["LookupError: no such customer", "LookupError: duplicate key [masked email]"]
    assert evidence.findings() == [("rule", True)]


def test_a_target_alone_can_object_to_an_error(home):
    guard = guard_of(ALLOW_ALL, deny_unless(stage="result", target="result.contains('salary')"))
    number = guard.tool(lambda text: int(text), name="number")
    with pytest.raises(ValueError, match="age"):
        number("age")
    with pytest.raises(Denied):
        number("salary")


def test_generators_stay_lazy_and_two_way(recorder):
    steps = []

    @recorder.tool
    def chunks():
        steps.append("started")
        try:
            steps.append((yield "4111 1111 "))
            yield "1111 1111"
        except ValueError:
            yield " caught"
        return None

    with recorder.trace():
        stream = chunks()
        assert not steps
        assert [next(stream), stream.send("sent"), stream.throw(ValueError())] == [
            "4111 1111 ",
            "1111 1111",
            " caught",
        ]
        stream.close()
    assert steps == ["started", "sent"]
    assert rows(CALLS, recorder)[1][3] == "[masked card] caught"


@pytest.mark.parametrize("kind", ["generator", "async generator", "returned generator", "returned coroutine"])
def test_no_part_of_a_withheld_stream_is_handed_over(shop, kind):
    def pieces(text):
        yield from (text[:12], text[12:])

    async def async_pieces(sql, text):
        for piece in pieces(text):
            yield piece

    def generator(sql, text):
        yield from pieces(text)

    async def whole(text):
        return text

    bodies = {
        "generator": generator,
        "async generator": async_pieces,
        "returned generator": lambda sql, text: pieces(text),
        "returned coroutine": lambda sql, text: whole(text),
    }
    tool, seen = shop.tool(bodies[kind], name="run_sql"), []

    async def consume(text):
        stream = tool("SELECT 1 FROM orders", text)
        if inspect.isasyncgen(stream):
            async for piece in stream:
                seen.append(piece)
        else:
            for piece in [await stream] if inspect.iscoroutine(stream) else stream:
                seen.append(piece)

    with pytest.raises(Denied) as denied:
        asyncio.run(consume("card 4111 1111 1111 1111"))
    assert (seen, denied.value.ran) == ([], True)
    asyncio.run(consume("nothing private here"))
    assert "".join(seen) == "nothing private here"


def test_tasks_and_threads_keep_their_own_traces(recorder):
    @recorder.tool
    async def lookup(user):
        await asyncio.sleep(0.001)
        return user

    @recorder.tool
    def work(user): ...

    async def serve(user):
        async with recorder.trace(user=user):
            await asyncio.gather(lookup(user), lookup(user))

    async def main():
        await asyncio.gather(*(serve(f"u{number}") for number in range(20)))

    asyncio.run(main())
    with recorder.trace(user="pool") as trace, ThreadPoolExecutor(16) as pool:
        list(pool.map(trace.bind(work), ["pool"] * 500))
    counts = """SELECT count(), countIf(user_id != JSONExtractString(params, 'user')), uniqExact(trace_id)
        FROM events WHERE kind = 'action'"""
    assert rows(counts, recorder) == [(540, 0, 21)]
    assert rows("SELECT DISTINCT status FROM traces") == [("complete",)]


def test_a_step_after_the_end_extends_the_trace_under_a_new_seal(recorder):
    with recorder.trace(user="u1") as trace:
        trace.thought("first")
    ((first_root,),) = rows("SELECT root FROM traces", recorder)
    trace.thought("late")
    ((events, root, status),) = rows("SELECT events, root, status FROM traces", recorder)
    assert (events, status) == (6, "complete")
    assert root != first_root


def test_a_second_guard_joins_the_active_trace(recorder):
    helper = Guard(None, agent="helper")
    search = helper.tool(lambda: None, name="search")
    with recorder.trace(user="u1") as trace:
        search()
        search()
    assert rows(
        "SELECT trace_id, agent, user_id, count() FROM events GROUP BY ALL ORDER BY agent", recorder
    ) == [
        (trace.id, "agent", "u1", 2),
        (trace.id, "helper", "u1", 6),
    ]


def test_a_full_disk_stops_calls_and_loses_no_result(shop, monkeypatch):
    real, full, ran = os.write, [], []

    def write(file, data):
        if full:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(file, data)

    @shop.tool
    def call_refund_api(amount):
        ran.append(amount)
        if len(ran) == 1:
            full.append(True)
        return "done"

    monkeypatch.setattr(os, "write", write)
    with shop.trace(user="u1"):
        assert call_refund_api(500) == "done"
        for _ in range(5):
            with pytest.raises(Denied, match="could not be recorded"):
                call_refund_api(500)
        full.clear()
        for _ in range(3):  # the refused calls used none of the day's 2000
            call_refund_api(500)
    assert len(ran) == 4
    assert [row[0] for row in rows(CALLS, shop)] == ["action", "observation"] * 4
    assert rows("SELECT count() FROM violations") == [(0,)]


def test_digest_level_keeps_only_hash_and_size(recorder):
    recorder.tool(lambda note: note * 2, name="private", record="digest")("confidential")
    action, observation = rows(CALLS, recorder)
    assert json.loads(action[2])["bytes"] == len('{"note":"confidential"}')
    assert json.loads(observation[3])["bytes"] == 24
    assert rows("SELECT count() FROM event_rows WHERE content LIKE '%confidential%'") == [(0,)]


def test_a_critical_call_is_synced_before_it_runs(recorder, monkeypatch):
    order, real = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: (order.append("sync"), real(file)))
    recorder.tool(lambda: order.append("ran"), name="ordinary")()
    assert order == ["ran"]
    recorder.tool(lambda: order.append("ran"), name="wire", record="critical")()
    assert order[1] == "sync"


@pytest.mark.parametrize(
    "misuse",
    [
        lambda guard: guard.trace(trace_id="xyz"),
        lambda guard: guard.trace(trace_id="0" * 32),
        lambda guard: guard.trace(context="senior"),
        lambda guard: guard.tool(record="everything"),
        lambda guard: guard.tool("refund"),
        lambda guard: guard.begin("x" * 2000, {}),
        lambda guard: Guard(None, agent=""),
        lambda guard: Guard("missing.yaml"),
    ],
)
def test_misuse_is_refused_at_once(recorder, misuse):
    with pytest.raises(InputError):
        misuse(recorder)


def test_the_home_is_private(recorder, home):
    recorder.tool(lambda: None, name="noop")()
    rows("SELECT 1", recorder)
    for path in [home, *home.iterdir(), *(home / "keys").iterdir(), *(home / "spool").iterdir()]:
        assert not path.stat().st_mode & 0o077, path
