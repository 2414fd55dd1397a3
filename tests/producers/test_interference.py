"""Calls that other threads, signal handlers and other tools cut into."""

import asyncio
import functools
import itertools
import sys
import threading
import uuid

import pytest
from policy_helpers import ALLOW_ALL, CARD, Evidence, attempt, deny_unless, guard_of

from execproof import Denied
from execproof.schemas.events import hash_event

COUNTER = {"name": "spent", "add": "action.params.amount", "window": "day"}


class Interrupt(BaseException):
    pass


def at_line(number, files, handler, function):
    """Run the function, and the handler before its nth line in those files. False if it had fewer."""
    lines = itertools.count()

    def tracer(frame, event, _):
        if frame.f_code.co_filename.endswith(files):
            if event == "line" and next(lines) == number:
                handler()
            return tracer
        return None

    previous = sys.gettrace()
    sys.settrace(tracer)
    try:
        function()
    finally:
        sys.settrace(previous)
    return next(lines) > number


def assert_chains_are_whole(events):
    heads = {}
    for event in sorted(events, key=lambda event: event.position):
        assert (event.position, event.previous) == heads.get(event.writer, (0, bytes(32)))
        heads[event.writer] = event.position + 1, hash_event(event)


def test_an_exception_from_a_signal_handler_breaks_no_chain(home):
    guard = guard_of(ALLOW_ALL)

    def interrupt():
        raise Interrupt

    with guard.trace() as trace:
        attempt(guard, "first")
        for number in itertools.count():
            try:
                files = ("spool/chain.py", "spool/frames.py", "schemas/events.py")
                if not at_line(number, files, interrupt, lambda: attempt(guard, "pay")):
                    break
            except Interrupt:
                assert attempt(guard, "next") == []
    assert number > 20
    assert_chains_are_whole(Evidence(guard).events(trace))


def test_a_handler_may_flush_and_call_tools_at_any_point_of_a_counted_call(home):
    guard = guard_of(ALLOW_ALL, deny_unless("context.spent >= 0"), counters=[COUNTER])
    outcomes = []

    def pay():
        outcomes.append(attempt(guard, "pay", amount=1))

    def handler():
        guard.flush()
        pay()

    def pay_and_flush():
        pay()
        assert outcomes[-1] == []
        guard.flush()

    with guard.trace() as trace:
        pay()
        for number in itertools.count():
            if not at_line(number, ("spool/writer.py", "state/sqlite.py"), handler, pay_and_flush):
                break
        attempt(guard, "last", amount=0)
    events = Evidence(guard).events(trace)
    assert_chains_are_whole(events)
    (last,) = [event for event in events if (event.kind, event.tool) == ("action", "last")]
    assert last.details()["policy"]["counters"][0]["total"] == str(outcomes.count([]))


@pytest.mark.parametrize(("change", "refused_by"), [(5, []), (5000, ["execproof.arguments_changed"])])
def test_arguments_changed_while_the_store_answers_do_not_run(home, monkeypatch, change, refused_by):
    guard = guard_of(ALLOW_ALL, deny_unless("action.params.order.amount <= 500"), counters=[COUNTER])
    order, commit = {"amount": 5}, guard.state.commit

    def slow_commit(*arguments):
        other = threading.Thread(target=order.update, kwargs={"amount": change})
        other.start()
        other.join()
        return commit(*arguments)

    monkeypatch.setattr(guard.state, "commit", slow_commit)
    assert attempt(guard, "pay", order=order, amount=1) == refused_by
    assert Evidence(guard).findings() == []


@pytest.mark.parametrize("kind", ["function", "coroutine", "generator", "async generator"])
def test_tools_called_by_a_tool_outside_any_trace_share_its_trace(home, kind):
    counter = {"name": "sent", "target": "action.name == 'send'", "window": "trace"}
    guard = guard_of(ALLOW_ALL, deny_unless("context.sent < 1"), counters=[counter])

    def function():
        return [attempt(guard, "send"), attempt(guard, "send")]

    async def coroutine():
        return function()

    def generator():
        yield attempt(guard, "send")
        yield attempt(guard, "send")

    async def async_generator():
        for refusals in generator():
            yield refusals

    async def collect():
        return [item async for item in guard.tool(async_generator)() if not guard.current_trace()]

    run = {
        "function": guard.tool(function),
        "coroutine": lambda: asyncio.run(guard.tool(coroutine)()),
        "generator": lambda: [item for item in guard.tool(generator)() if not guard.current_trace()],
        "async generator": lambda: asyncio.run(collect()),
    }[kind]
    assert [run(), run()] == [[[], ["rule"]]] * 2
    assert len(Evidence(guard).read().traces) == 2


def test_what_a_generator_handed_over_before_it_failed_is_recorded(home):
    guard = guard_of(ALLOW_ALL)

    @guard.tool
    def rows():
        yield {"id": 1}
        raise KeyError

    with guard.trace() as trace, pytest.raises(KeyError):
        list(rows())
    (observed,) = Evidence(guard).events(trace, "observation")
    assert observed.value() == {"yielded": [{"id": 1}], "error": "KeyError: "}


def test_policies_see_every_argument_but_a_methods_receiver(home):
    guard = guard_of(ALLOW_ALL, deny_unless("action.params.cls == 'economy' && !has(action.params.force)"))

    def book(cls):
        return cls

    @guard.tool
    @functools.wraps(book)
    def with_retries(*args, retries=0, force=False):
        return book(*args)

    assert with_retries("economy", retries=2) == "economy"
    for refused in (lambda: with_retries("first"), lambda: with_retries("economy", force=True)):
        with pytest.raises(Denied):
            refused()


def test_any_scalar_is_a_users_id_and_a_null_user_is_none(home):
    guard = guard_of(ALLOW_ALL, deny_unless("!has(context.user) || size(context.user.id) == 36"))
    for identity in ({"user": uuid.uuid4()}, {"context": {"user": None}}):
        with guard.trace(**identity):
            assert attempt(guard, "pay") == []
    assert Evidence(guard).findings() == []


def test_a_card_number_reaches_no_file_or_log_through_a_verdicts_inputs(home, caplog):
    number = int(CARD.replace(" ", ""))
    ask = {"policy_id": "ask", "target": "action.name == 'close'", "effect": "REQUIRE_APPROVAL"}
    guard = guard_of(ALLOW_ALL, ask, deny_unless("!attempted(action.params.after)"), counters=[COUNTER])
    with guard.trace(user=CARD, session=CARD):
        attempt(guard, "pay", amount=number, after=CARD)
        for cost in (number, lambda params: float(params["card"])):
            guard.tool(lambda **_: CARD, name="pay", cost=cost, failed=int)(
                amount=number, after="", card=CARD
            )
        with pytest.raises(Denied) as pending:
            guard.tool(lambda after: None, name="close", wait=False)("")
        guard.approvals.reject(pending.value.approval_id, "desk", f"card {CARD} is stolen")
    guard.flush()
    written = caplog.text.encode() + b"".join(path.read_bytes() for path in home.rglob("*") if path.is_file())
    assert b"is stolen" in written
    assert CARD.encode() not in written and b"%d" % number not in written
    assert "execproof.verdict_mismatch" not in dict(Evidence(guard).findings())
    assert guard.state.forget(CARD) > 0
    assert guard.approvals.all() == []
