"""Kafka to ClickHouse on real traces, beside a plain Faust pipeline and the bare steps.

    .venv/bin/python benchmarks/pipeline.py [--copies 8] [--json]

The retail conversations are imported under their policies, then copied under new trace ids. Each
contender finds its whole backlog waiting. Rates are events a CPU-second: of the pipeline's process, and
of that together with ClickHouse. A worker also recomputes verdicts, seals traces and sequences the log.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from itertools import zip_longest
from pathlib import Path

from rig import Rig, cpu_seconds, wait_processed  # isort: skip (it puts tests/ on the path)
from confluent_kafka import Consumer, TopicPartition
from msgspec.structs import replace
from services.processes import EXECPROOF, free_ports
from services.records import read_topic
from stack import running_stack

from execproof import Denied, Guard
from execproof.schemas import wire
from execproof.schemas.events import NO_HASH, Run, link, run_message
from execproof.schemas.keys import Keyring, SigningKey
from execproof.schemas.publisher import Publisher
from execproof.schemas.stored import RunSignature, StoredEvent
from execproof.schemas.topics import ensure_topics
from execproof.sinks.store import Store
from execproof.streams.core import check_run

HERE = Path(__file__).resolve().parent
SHARED = HERE.parents[1] / "shared"
ROUNDS = 5  # of the bare steps and of one worker, which take only a second or two
AT_ONCE = 200  # traces whose records are interleaved


class Corpus:
    def __init__(self, stack, shared):
        with Rig(stack) as rig:
            files = sorted((shared / "data" / "traces").glob("*retail*"))
            command = [EXECPROOF, "import", *files, "--policies", shared / "policies" / "retail.yaml"]
            subprocess.run(command, check=True, capture_output=True)
            runs = [wire.decode_run(message.value()) for message in read_topic(rig.settings, "events")]
        self.key = SigningKey(os.urandom(32))  # another home's, as in a real deployment
        Keyring(rig.settings.home).enroll(self.key.public)
        self.policy = next(run for run in runs if run.events[0].kind == "policy")
        self.traces = {}
        for run in runs:
            if run.events[0].kind != "policy":
                self.traces.setdefault(run.events[0].trace_id, []).extend(run.events)

    def runs(self, copies, per_run):
        traces = [self._copy(events, per_run) for _ in range(copies) for events in self.traces.values()]
        groups = (zip_longest(*traces[at : at + AT_ONCE]) for at in range(0, len(traces), AT_ONCE))
        return [run for group in groups for turn in group for run in turn if run]

    def _copy(self, events, per_run):
        trace_id, head, runs = os.urandom(16), NO_HASH, []
        for first in range(0, len(events), per_run):
            part = [
                replace(event, trace_id=trace_id, salt=os.urandom(16))
                for event in events[first : first + per_run]
            ]
            for event in part:
                head = link(event, head)
            runs.append(Run(part, self.key.id, False, self.key.sign(run_message(head, first, False))))
        return runs


@contextmanager
def metered(stack, pids, runs):
    """Yields a dict that holds the rates once the block has ended."""
    rates, events = {}, sum(len(run.events) for run in runs)
    pids = [*pids, stack.clickhouse.process.popen.pid]
    before, began = [cpu_seconds(pid) for pid in pids], time.monotonic()
    yield rates
    spent = [cpu_seconds(pid) - start for pid, start in zip(pids, before, strict=True)]
    rates |= {"own": events / sum(spent[:-1]), "with_clickhouse": events / sum(spent)}
    rates["wall"] = events / (time.monotonic() - began)


@contextmanager
def backlog_for(processes, stack, settings, runs):
    for process in processes:
        process.popen.send_signal(signal.SIGSTOP)
    Publisher(settings).runs(runs)
    with metered(stack, [process.popen.pid for process in processes], runs) as rates:
        for process in processes:
            process.popen.send_signal(signal.SIGCONT)
        yield rates


def ours(stack, corpus, runs, count=1):
    with Rig(stack) as rig:
        workers, events = rig.workers(count), sum(len(run.events) for run in runs)
        with backlog_for(workers, stack, rig.settings, [corpus.policy, *runs]) as rates:
            wait_processed(workers, events + 4)
        store = Store(rig.settings)
        assert store.value("SELECT sum(events) FROM traces WHERE status = 'complete'") == events
        assert store.value("SELECT count() FROM violations") * len(corpus.traces) == 34 * store.value(
            "SELECT count() FROM traces"
        )
    return rates


def plain(stack, runs):
    with Rig(stack) as rig:
        ensure_topics(rig.settings)
        process = rig.start(sys.executable, HERE / "plain_pipeline.py")
        process.wait_until(lambda: "stored 0\n" in process.output(), "it started")
        with backlog_for([process], stack, rig.settings, runs) as rates:
            process.wait_until(lambda: f"stored {len(runs)}\n" in process.output(), "it finished", 1800)
    return rates


def bare(stack, runs):
    """Decode, verify, hash and insert, with no Kafka and nothing else."""
    with Rig(stack) as rig:
        store, keys = Store(rig.settings), Keyring(rig.settings.home).accepted_writers()
        values, rows = [wire.encode_run(run) for run in runs], []
        with metered(stack, [os.getpid()], runs) as rates:
            for value in values:
                check_run(run := wire.decode_run(value), keys)
                signed = RunSignature(run.events[0].position, run.key_id, False, run.signature)
                last = run.events[-1]
                rows += [
                    StoredEvent(e, 0, e.position, "", "", signed if e is last else None, ())
                    for e in run.events
                ]
                if len(rows) >= 15_000 or value is values[-1]:  # as many as a worker's inbox holds
                    store.add_events(rows)
                    rows = []
    return rates


def delay(stack, calls_a_second=100, seconds=15):
    """From a guarded call to its violation in a consumer's hands. One call in five is denied."""
    with Rig(stack) as rig:
        rig.workers()
        guard, delays = Guard(policies=HERE.parent / "deploy" / "policies.yaml", agent="bench"), []

        @guard.tool
        def refund(amount):
            return "done"

        def work():
            began = time.monotonic()
            for number in range(calls_a_second * seconds):
                time.sleep(max(0, began + number / calls_a_second - time.monotonic()))
                with suppress(Denied):
                    refund(900 if number % 5 == 0 else 10)

        consumer = Consumer({"bootstrap.servers": stack.broker.address, "group.id": rig.name})
        consumer.assign([TopicPartition(rig.settings.topic("violations"), 0, 0)])
        threading.Thread(target=work).start()
        while len(delays) < calls_a_second * seconds // 5:
            violation = wire.decode_violation(consumer.poll(60).value())
            delays.append(1000 * (time.time() - violation.time.timestamp()))
        consumer.close()
        guard.recorder.close()  # or its shipper would write in the home while that is removed
    percentiles = statistics.quantiles(delays[len(delays) // 10 :], n=100)  # the first include connecting
    return {"p50_ms": percentiles[49], "p99_ms": percentiles[98]}


AGENT = """
import time
from execproof import Guard
call = Guard(policies=None, agent="bench").tool(lambda number: None, name="call")
call(0), time.sleep(1)
times = []
for number in range(20_000):
    began = time.perf_counter()
    call(number)
    times.append(time.perf_counter() - began)
print(sorted(times)[len(times) // 2] * 1e6, time.time())
"""


def outage(stack):
    """An agent's median call and its exit, with Kafka up and with Kafka refusing connections."""
    results = {}
    for name, address in [("up", stack.broker.address), ("down", f"127.0.0.1:{free_ports(1)[0]}")]:
        with Rig(stack, EXECPROOF_KAFKA=address, EXECPROOF_HOME=str(stack.folder / name)):
            done = subprocess.run([sys.executable, "-c", AGENT], check=True, capture_output=True)
        call, ended = map(float, done.stdout.split())
        results[name] = {"call_us": call, "exit_seconds": time.time() - ended}
    return results


def medians(rounds):
    return {kind: statistics.median(rates[kind] for rates in rounds) for kind in rounds[0]}


def measure(copies, shared):
    with running_stack(own_clickhouse=True) as stack:
        corpus = Corpus(stack, shared)
        whole, calls = corpus.runs(copies, 10_000), corpus.runs(max(copies // 2, 1), 2)
        # In turns, so that a noisy spell falls on both.
        rounds = [(bare(stack, whole), ours(stack, corpus, whole)) for _ in range(ROUNDS)]
        bare_rates, worker_rates = map(medians, zip(*rounds, strict=True))
        return {
            "plain": plain(stack, corpus.runs(max(copies // 2, 1), 1)),
            "bare": bare_rates,
            "worker": worker_rates,
            "worker, one call a record": ours(stack, corpus, calls),
            "two workers": ours(stack, corpus, whole, 2),
            "delay": delay(stack),
            "outage": outage(stack),
        }


def show(results):
    print(f"{'events a second':28}{'own CPU':>10}{'with ClickHouse':>17}{'wall':>10}")
    for name, rates in results.items():
        if "own" in rates:
            print(f"{name:28}{rates['own']:10,.0f}{rates['with_clickhouse']:17,.0f}{rates['wall']:10,.0f}")
    for top, bottom, goal in [
        ("worker", "plain", 5),
        ("worker", "bare", 0.5),
        ("worker, one call a record", "plain", 2),
    ]:
        own, both = (results[top][kind] / results[bottom][kind] for kind in ("own", "with_clickhouse"))
        print(f"{top} / {bottom}: {own:.2f}, or {both:.2f} with ClickHouse (goal: at least {goal})")
    gain, waits = results["two workers"]["wall"] / results["worker"]["wall"], results["delay"]
    print(f"two workers / one, by the wall clock: {gain:.2f}")
    print(f"event to violation: {waits['p50_ms']:.0f} ms median, {waits['p99_ms']:.0f} ms at p99")
    for name, agent in results["outage"].items():
        print(
            f"agent with Kafka {name}: {agent['call_us']:.1f} us a call, exit {agent['exit_seconds']:.2f} s"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--copies", type=int, default=8, help="of the 215 conversations")
    parser.add_argument("--shared", type=Path, default=SHARED, help="the folder with data/ and policies/")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    results = measure(options.copies, options.shared)
    print(json.dumps(results)) if options.json else show(results)
