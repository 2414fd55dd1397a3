import gzip
import json
import random
import re
import tarfile
import time
from collections import Counter
from pathlib import Path
from unittest.mock import Mock

import pytest
from conformance.driver import CARD, recorded, steps
from evidence import rows
from in_process import command
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from services.gateway import running_gateway
from services.processes import wait_until

from execproof import Guard
from execproof.audit.erasure import erase_user
from execproof.gateway.span_recorder import RESULT_SECONDS, SpanRecorder
from execproof.policies.sets import PolicySet
from execproof.producers.importers import span_inbox
from execproof.producers.importers.genai import conversation_of
from execproof.producers.importers.spans import read_spans
from execproof.schemas.errors import InputError
from execproof.schemas.events import IMPORTED, hash_event
from execproof.spool.writer import SpoolWriter
from execproof.streams.access import open_store

TRACE, BOT = "ab" * 16, ("bot", False)
ASKS = {"role": "assistant", "parts": [{"type": "tool_call", "id": "c", "name": "wipe", "arguments": {}}]}


def tool(name, result="done", **arguments):
    found = {"tool.name": name, "tool.call.arguments": json.dumps(arguments), "tool.call.result": result}
    return {"gen_ai.operation.name": "execute_tool"} | {f"gen_ai.{key}": item for key, item in found.items()}


def span(number, attributes, root=False, **changes):
    start = 1_700_000_000 * 10**9 + number * 10**9
    return {
        "traceId": TRACE,
        "spanId": f"{number:016x}",
        "parentSpanId": "" if root else "f" * 16,
        "startTimeUnixNano": str(start),
        "endTimeUnixNano": str(start + 1000),
        "attributes": [{"key": key, "value": {"stringValue": item}} for key, item in attributes.items()],
    } | changes


def export(*spans):
    return {"resourceSpans": [{"scopeSpans": [{"spans": list(spans)}]}]}


def deliver(recorder, now, *spans):
    return recorder.inbox.add(*BOT, {TRACE: read_spans(export(*spans))}, now)


def calls(guard):
    """Without the copies that a replay of the outbox leaves, which workers drop by their hashes."""
    return steps({hash_event(event): event for event in recorded(guard)}.values(), "action", "observation")


def test_the_official_exporter_delivers_spans_that_are_audited(guard):
    with running_gateway(guard) as gateway:
        headers = {"authorization": f"Bearer {gateway.token('bot')}"}
        exporter = OTLPSpanExporter(f"{gateway.url}/v1/traces", headers=headers, compression=Compression.Gzip)
        provider = TracerProvider()
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        tracer = provider.get_tracer("test")
        with tracer.start_as_current_span("run", attributes={"gen_ai.agent.name": "someone else"}):
            for attributes in tool("wipe", disk="c"), tool("look_up", CARD):
                tracer.start_span("tool", attributes=attributes).end()
        provider.shutdown()
        events = wait_until(lambda: recorded(guard), "the trace to be recorded")
        on_disk = b"".join(file.read_bytes() for file in guard.settings.home.rglob("*") if file.is_file())
    verdicts = [(event.tool, event.verdict) for event in events if event.kind in ("action", "observation")]
    assert verdicts == [("wipe", "DENY"), ("wipe", "ALLOW"), ("look_up", "ALLOW"), ("look_up", "DENY")]
    assert all(event.agent == "bot" and event.flags & IMPORTED for event in events)
    assert CARD.encode() not in on_disk


def test_only_a_trusted_agent_chooses_the_trace_id(guard):
    with running_gateway(guard, trusted={"shop"}) as gateway:
        for agent in "shop", "bot", "other":
            assert (
                gateway.client(agent).post("/v1/traces", json=export(span(1, tool("a"), True))).json() == {}
            )
    ids = {event.agent: event.trace_id.hex() for event in recorded(guard)}
    assert ids["shop"] == TRACE and len(set(ids.values())) == 3


@pytest.mark.parametrize("seed", range(3))
def test_real_spans_in_any_order_with_retries_give_each_call_once(guard, shared, seed):
    recorder, rng, expected, now = SpanRecorder(guard), random.Random(seed), Counter(), 0
    for file in sorted((shared / "data/formats/otlp").glob("*.json")):
        spans = read_spans(json.loads(file.read_text()))
        for trace_id in sorted({each.trace_id for each in spans}):
            own = [each for each in spans if each.trace_id == trace_id]
            whole = conversation_of(own)
            expected.update(step.tool for step in (whole.steps if whole else ()) if step.kind == "action")
            for each in rng.sample(own * 2, 2 * len(own)):
                recorder.inbox.add(*BOT, {trace_id: [each]}, now := now + 3)  # longer than a trace settles
                recorder.catch_up(now)
    recorder.catch_up(now + RESULT_SECONDS)
    assert expected and Counter(step[1] for step in calls(guard) if step[0] == "action") == expected


def test_a_call_waits_for_the_span_of_its_tool_and_a_late_one_is_kept(guard):
    recorder = SpanRecorder(guard)
    deliver(
        recorder,
        0,
        span(1, {"gen_ai.input.messages": "[]", "gen_ai.output.messages": json.dumps([ASKS])}, True),
    )
    recorder.catch_up(RESULT_SECONDS - 1)
    assert calls(guard) == []
    recorder.catch_up(RESULT_SECONDS)
    assert calls(guard) == [("action", "wipe", "ok", {})]
    deliver(recorder, 400, span(2, tool("wipe", "wiped")), span(3, tool("wipe", "again")))
    recorder.catch_up(410)
    assert [step[3] for step in calls(guard)] == [{}, {}, "again"]
    assert "wiped" in steps(recorded(guard), "notice")[0][3]


def test_an_acknowledged_span_survives_restarts_and_a_full_disk_and_counts_once(guard, monkeypatch):
    refunds = [span(n, tool("refund", amount=400) | {"user.id": "u1"}, True) for n in (1, 2, 3)]
    deliver(SpanRecorder(guard), 0, *refunds[:2])
    with monkeypatch.context() as patch, pytest.raises(OSError):
        recorder = SpanRecorder(guard)
        recorder._auditor.announce(recorder._auditor.engine())
        patch.setattr(SpoolWriter, "_write", Mock(side_effect=OSError("no space left")))
        recorder.catch_up(10)
    assert calls(guard) == []
    for now in 20, 30, span_inbox.KEEP_SECONDS + 100:
        recorder = SpanRecorder(guard)
        recorder.catch_up(now)
        recorder.catch_up(now)
        deliver(recorder, now, *refunds[:2])
    deliver(recorder, now, refunds[2])
    recorder.catch_up(now + 10)
    actions = {hash_event(event): event.verdict for event in recorded(guard) if event.kind == "action"}
    assert list(actions.values()) == ["ALLOW", "ALLOW", "DENY"]
    assert rows("SELECT count() FROM events WHERE kind = 'action'") == [(3,)]
    command("verify")
    recorder.inbox.tidy(now + 2 * span_inbox.REMEMBER_SECONDS)
    assert recorder.inbox._db.execute("SELECT count(*) FROM spans").fetchone() == (0,)


def test_what_cannot_be_kept_is_not_acknowledged(guard, monkeypatch):
    with running_gateway(guard) as gateway:
        bot = gateway.client("bot")

        def send(content, kind="application/json", encoding="identity"):
            headers = {"content-type": kind, "content-encoding": encoding}
            return bot.post("/v1/traces", content=content, headers=headers).status_code

        assert send(gzip.compress(b" " * (33 << 20), 1), encoding="gzip") == 413
        assert (
            send(gzip.compress(b"{}")[:-9], encoding="gzip") == send(b"\xff", "application/x-protobuf") == 400
        )
        assert send(b"[]") == send(b'{"resourceSpans": 1}') == send(b'{"resourceLogs": []}') == 400
        assert send(b"{}", "text/plain") == send(b"{}", encoding="br") == 415
        assert send(b"{}") == send(b"", "application/x-protobuf") == 200
        bad = [
            span(2, tool("a"), traceId="0" * 32),
            span(3, tool("a" * 2000)),
            span(4, tool("a"), endTimeUnixNano=str(time.time_ns() + 10**14)),
            span(5, {"gen_ai.input.messages": "[1]"}),
        ]
        answer = bot.post("/v1/traces", json=export(span(1, tool("good"), True), *bad)).json()
        assert answer["partialSuccess"]["rejectedSpans"] == "4"
        monkeypatch.setattr(span_inbox, "MAX_TRACE_BYTES", 1)
        assert "limited" in bot.post("/v1/traces", json=export(span(6, tool("a")))).text
        monkeypatch.setattr(span_inbox, "MAX_AGENT_BYTES", 1)
        assert bot.post("/v1/traces", json=export(span(6, tool("a")))).status_code == 429
    assert [step[1] for step in calls(guard)] == ["good", "good"]


def test_an_inbox_of_another_version_is_refused_by_name(guard):
    SpanRecorder(guard).inbox._db.execute("PRAGMA user_version = 9")
    with pytest.raises(InputError, match="version 9"):
        SpanRecorder(guard)


def decrypted(recorder):
    """All that the key beside the inbox would give a reader of its files."""
    query = "SELECT sealed FROM spans UNION ALL SELECT sealed FROM outbox UNION ALL SELECT marks FROM traces"
    return [recorder.inbox._open(sealed) for (sealed,) in recorder.inbox._db.execute(query) if sealed]


@pytest.mark.parametrize("restarted", [False, True])
def test_cards_and_credentials_are_masked_before_spans_wait_and_are_still_judged(guard, restarted):
    arguments = {"password": 'hun"ter2-swordfish', "card": int(CARD.replace(" ", ""))}
    call = {"type": "tool_call", "id": "c", "name": "look_up", "arguments": json.dumps(arguments)}
    asks = {"gen_ai.output.messages": json.dumps([{"role": "assistant", "parts": [call]}])}
    recorder = SpanRecorder(guard)
    deliver(recorder, 0, span(1, asks | {"gen_ai.input.messages": "[]"}, True))
    deliver(recorder, 0, span(2, tool("look_up", f"pays with {CARD}", **arguments)))
    recorder = SpanRecorder(guard) if restarted else recorder
    recorder.catch_up(10)
    deliver(recorder := SpanRecorder(guard), 20, span(3, tool("unlock", door=1)))
    recorder.catch_up(30)
    held = b"".join(decrypted(recorder))
    assert b"pays with" in held and not re.search(rb"4111 ?1111|4242 ?4242|swordfish", held)
    assert [step[3] for step in calls(guard)] == [
        {"password": "[masked secret]", "card": "[masked card]"},
        "pays with [masked card]",
        {"door": 1},
        "done",
    ]
    assert next(event.verdict for event in recorded(guard) if event.kind == "observation") == "DENY"


NO_EMAILS = """
policies:
  - {policy_id: tools, effect: ALLOW}
  - {policy_id: private, effect: DENY, stage: result, target: "action.name == 'look_up'",
     conditions: ["pii(result) == []"]}
"""


@pytest.mark.parametrize("name", ["look_up", "send"])
def test_spans_leave_the_disk_once_a_policy_has_withheld_personal_data(home, name):
    recorder = SpanRecorder(Guard(PolicySet.parse(NO_EMAILS)))
    deliver(recorder, 0, span(1, tool(name, "ann@example.com"), True))
    (sealed,) = recorder.inbox._db.execute("SELECT sealed FROM spans").fetchone()
    recorder.catch_up(10)
    files = b"".join(file.read_bytes() for file in (home / "gateway").iterdir())
    assert (sealed[:40] in files) == (b"ann@" in b"".join(decrypted(recorder))) == (name == "send")


def test_late_spans_of_such_a_trace_count_once_even_after_a_restart(home):
    recorder = SpanRecorder(guard := Guard(PolicySet.parse(NO_EMAILS)))
    for number in 1, 2, 3:
        recorder = SpanRecorder(guard) if number == 3 else recorder
        deliver(
            recorder,
            10 * number,
            *(span(n + 1, tool("look_up", "ann@example.com"), True) for n in range(number)),
        )
        recorder.catch_up(10 * number + 5)
        assert b"ann@" not in b"".join(decrypted(recorder))
        assert [step[3] for step in calls(guard)] == [{}, "[masked email]"] * number


def test_an_inbox_that_the_release_wrote_opens_whole(guard):
    """It holds a span that is recorded as far as the outbox, and a masked one that still waits."""
    with tarfile.open(Path(__file__).parents[1] / "fixtures" / "inbox" / "v2.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # it came in Python 3.11.4
        archive.extractall(guard.settings.home)
    deliver(recorder := SpanRecorder(guard), 30, span(1, tool("unlock", door=1), True))  # a retry
    recorder.catch_up(100)
    assert [step[3] for step in calls(guard)] == [{"door": 1}, "done", {"card": "[masked card]"}, "done"]


def test_policies_judge_the_real_values_of_masked_spans(home):
    rule = "policies: [{policy_id: visa, effect: ALLOW, target: \"action.params.card.startsWith('4111')\"}]"
    recorder = SpanRecorder(guard := Guard(PolicySet.parse(rule)))
    deliver(recorder, 0, span(1, tool("pay", card=CARD), True), span(2, tool("pay", card="5555555555554444")))
    recorder.catch_up(10)
    assert [event.verdict for event in recorded(guard) if event.kind == "action"] == ["ALLOW", "DENY"]


def test_erasing_a_user_reaches_their_spans_and_the_counters_of_those(guard):
    recorder, now = SpanRecorder(guard), time.time() - 100
    refunds = [span(n, tool("refund", amount=400) | {"user.id": "u1"}, True) for n in (1, 2, 3)]
    deliver(recorder, now, *refunds[:2])
    recorder.catch_up(now + 10)
    for trace_id, user in ("cd" * 16, "u1"), ("ef" * 16, "u2"):  # not yet recorded
        waiting = span(1, tool("look_up", f"of {user}") | {"user.id": user}, traceId=trace_id)
        recorder.inbox.add(*BOT, {trace_id: read_spans(export(waiting))}, now + 20)
    sealed = [row[0] for row in recorder.inbox._db.execute("SELECT sealed FROM spans ORDER BY rowid")]
    with open_store(guard.settings) as store:
        erase_user(store, "u1")
    files = b"".join(file.read_bytes() for file in (guard.settings.home / "gateway").iterdir())
    assert [each[:40] in files for each in sealed] == [False, False, False, True]
    (kept,) = decrypted(recorder)
    assert b"of u2" in kept
    deliver(recorder, now + 20, *refunds)
    recorder.catch_up(now + 30)
    assert [event.verdict for event in recorded(guard) if event.kind == "action"] == ["ALLOW"]
