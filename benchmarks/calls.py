"""The cost of a guarded call: decided, masked, chained, written and signed, with its result."""

import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from workload import RETAIL, SHARED, compare, conversations, report, scratch_home

from execproof import Denied, Guard
from execproof.policies.sets import PolicySet

PEER = "AGT signed receipt, not stored"
PER_CALL_RULES = """
policies:
  - {policy_id: any, effect: ALLOW}
  - policy_id: known_reasons
    target: action.name == 'cancel_pending_order'
    conditions: ["action.params.reason in ['no longer needed', 'ordered by mistake']"]
    effect: DENY
  - policy_id: five_passengers
    target: action.name == 'book_reservation'
    conditions: [size(action.params.passengers) <= 5]
    effect: DENY
  - policy_id: small_transfers
    target: action.name == 'send_money'
    conditions: [action.params.amount <= 500]
    effect: DENY
"""
REFUNDS = """
policies:
  - {policy_id: any, effect: ALLOW}
  - {policy_id: limit, effect: DENY, conditions: [action.params.amount <= 500%s]}
%s"""


def counted(per, window):
    counter = f"counters: [{{name: spent, add: action.params.amount, per: {per}, window: {window}}}]"
    return REFUNDS % (", context.spent + action.params.amount <= 1e15", counter)


def replayer(guard, traces, shape):
    """Runs the recorded calls through decorated tools that return the recorded results."""
    result = None
    names = {name for calls in traces for name, _, _ in calls}
    tools = {name: guard.tool(lambda **arguments: result, name=name) for name in names}
    everything = [call for calls in traces for call in calls]

    def play(calls):
        nonlocal result
        for name, arguments, result in calls:  # noqa: B007 - the tool reads it
            try:  # noqa: SIM105 - suppress() would be timed too
                tools[name](**arguments)
            except Denied:
                pass

    def run():
        if shape == "bare":
            play(everything)
        else:
            for calls in traces if shape == "conversations" else [everything]:
                with guard.trace(user={"id": "u1"}, session="s1"):
                    play(calls)
        guard.flush()
        return len(everything)

    return run


def receipts(traces):
    from mcp_receipt_governed import McpReceiptAdapter

    adapter = McpReceiptAdapter("permit(principal, action, resource);", signing_key_hex=os.urandom(32).hex())
    calls = [call for calls in traces for call in calls]

    def run():
        for number, (name, arguments, _) in enumerate(calls):
            if not adapter.govern_tool_call("did:mesh:agent", name, arguments).signature:
                raise SystemExit("the peer signed nothing")
            if number % 50 == 0:  # it scans its store on every call
                adapter.store.clear()
        return len(calls)

    return run


def refunds(policies, result="ok", count=2000):
    guard = Guard(PolicySet.parse(policies))
    refund = guard.tool(lambda order_id, amount: result, name="refund")
    orders = [f"W{number}" for number in range(count)]

    def run():
        with guard.trace(user={"id": "u1"}):
            for number, order in enumerate(orders):
                refund(order, number % 400 + 0.5)
        guard.flush()
        return count

    return run


def real_calls():
    """Like the peer's, the first set reads only the call. retail.yaml adds durable history and a counter."""
    stateless, retail = Guard(PolicySet.parse(PER_CALL_RULES)), Guard(RETAIL)
    for title in ("retail", "airline", "agentdojo"):
        traces = list(conversations(f"*{title}*"))
        contenders = {
            PEER: receipts(traces),
            "four rules, a trace for each conversation": replayer(stateless, traces, "conversations"),
            "four rules, one long trace": replayer(stateless, traces, "long"),
            "four rules, a trace for each call": replayer(stateless, traces, "bare"),
        }
        if title == "retail":
            contenders["retail.yaml, a trace for each conversation"] = replayer(
                retail, traces, "conversations"
            )
        report(f"Real {title} calls and their results", compare(contenders), "us", PEER)


def small_calls():
    plain = "one condition"
    contenders = {
        PEER: receipts([[("refund", {"order_id": "W123", "amount": 20.5}, "ok")] * 2000]),
        plain: refunds(REFUNDS % ("", "")),
        "and a user's daily counter": refunds(counted("context.user.id", "day")),
        "and a user's counter over 24 hours": refunds(counted("context.user.id", "24h")),
        "and a daily counter for each of 2,000 orders": refunds(counted("action.params.order_id", "day")),
    }
    figures = compare(contenders)
    report("A refund with a short result", figures, "us", PEER)
    report("The same, against a call with no counter", figures, "us", plain)


def result_sizes():
    text = "".join(result for calls in conversations("*retail*") for _, _, result in calls if result) * 20
    sizes = {"1 KB": 10**3, "100 KB": 10**5, "10 MB": 10**7}
    contenders = {
        name: refunds(REFUNDS % ("", ""), text[:size], max(1, min(1000, 10**7 // size)))
        for name, size in sizes.items()
    }
    report("A call by the size of its result", compare(contenders, 3), "us")


def latency():
    guard = Guard(PolicySet.parse(REFUNDS % ("", "")))
    refund = guard.tool(lambda order_id, amount: "ok", name="refund")

    def caller(count):
        times = []
        with guard.trace(user={"id": "u1"}):
            for _ in range(count):
                start = time.perf_counter()
                with suppress(Denied):
                    refund("W123", 20.5)
                times.append((time.perf_counter() - start) * 1e6)
        return times

    figures = {}
    for threads in (1, 32):
        with ThreadPoolExecutor(threads) as pool:
            times = [each for found in pool.map(caller, [32_000 // threads] * threads) for each in found]
        cuts = statistics.quantiles(times, n=100)
        figures |= {f"{threads} threads, median": cuts[49], f"{threads} threads, 99th percentile": cuts[98]}
    report("Wall time of a call, with every thread calling flat out", figures, "us")


def start_up():
    otel = "OpenTelemetry SDK and one span"
    first_call = "from execproof import Guard; Guard({!r}).tool(lambda: 1, name='calculate')()"
    programs = {
        otel: "from opentelemetry.sdk.trace import TracerProvider\n"
        "from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter\n"
        "provider = TracerProvider()\n"
        "provider.add_span_processor(BatchSpanProcessor(ConsoleSpanExporter()))\n"
        "provider.get_tracer('agent').start_span('calculate').end()",
        "execproof, recording only": first_call.format(None),
        "execproof, under retail.yaml": first_call.format(str(RETAIL)),
        "execproof, a counted refund under shop.yaml": "from execproof import Guard\n"
        f"guard = Guard({str(SHARED / 'policies' / 'shop.yaml')!r})\n"
        "with guard.trace(user='u1'): guard.tool(lambda amount: 1, name='call_refund_api')(20)",
        "Python alone": "pass",
    }
    times = {name: [] for name in programs}
    for _ in range(21):
        for name, program in programs.items():
            start = time.perf_counter()
            subprocess.run([sys.executable, "-c", program], check=True, stdout=subprocess.DEVNULL)
            times[name].append((time.perf_counter() - start) * 1e3)
    report(
        "A process from start to exit", {name: statistics.median(times[name]) for name in times}, "ms", otel
    )


if __name__ == "__main__":
    for part in (real_calls, small_calls, result_sizes, latency, start_up):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            with scratch_home():
                part()
