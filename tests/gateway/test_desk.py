import asyncio
import threading

from conformance.driver import POLICIES
from opentelemetry.sdk.trace import TracerProvider

from execproof import Guard
from execproof.gateway.desk import Client, Desk
from execproof.gateway.limits import SMALL_BYTES, Options

BOT, OTHER = Client("bot"), Client("other")


async def stays_on_the_loop(desk, client, size=0):
    return await desk.run(client, size, lambda _: threading.get_ident()) == threading.get_ident()


def test_only_work_that_cannot_take_long_stays_on_the_event_loop(guard, monkeypatch):
    async def check(desk):
        assert await stays_on_the_loop(desk, BOT, SMALL_BYTES)
        assert not await stays_on_the_loop(desk, BOT, SMALL_BYTES + 1)

        call = desk.begin(BOT, SMALL_BYTES + 1, None, "unlock", {"door": 1})  # result policies read it again
        assert [await stays_on_the_loop(desk, each) for each in (BOT, OTHER)] == [False, True]
        desk.end_call(BOT, call.id, "done", False)
        assert await stays_on_the_loop(desk, BOT)

        done = threading.Event()
        slow = asyncio.create_task(desk.run(BOT, SMALL_BYTES + 1, lambda _: done.wait(60)))
        await asyncio.sleep(0)
        assert not await stays_on_the_loop(desk, OTHER)
        done.set()
        assert await slow and await stays_on_the_loop(desk, OTHER)

    asyncio.run(check(Desk(guard, Options())))
    monkeypatch.setenv("EXECPROOF_STATE", "redis://127.0.0.1:1")  # which is never asked
    assert not asyncio.run(stays_on_the_loop(Desk(Guard(POLICIES), Options()), BOT))


def test_a_span_around_the_request_does_not_choose_the_trace(guard):
    desk = Desk(guard, Options())
    with TracerProvider().get_tracer("server").start_as_current_span("request") as span:
        trace_id, _ = asyncio.run(desk.run(BOT, 0, desk.open_trace, 0))
    desk.close()
    assert int(trace_id, 16) != span.get_span_context().trace_id
