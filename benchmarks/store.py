"""The embedded store on the real traces: ingest, verify, backtest, disk, growth and command start-up."""

import gzip
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from workload import RETAIL, conversations, report, scratch_home, trace_files

from execproof import Denied, Guard
from execproof.audit.backtest import backtest
from execproof.audit.export import export_trace
from execproof.audit.store_check import verify_store
from execproof.policies.sets import load_policies
from execproof.producers.importers.files import read_conversations
from execproof.producers.importers.recording import Importer
from execproof.schemas.settings import load_settings
from execproof.streams.access import StoreAccess, open_store


def cpu(work):
    start = time.process_time()
    work()
    return (time.process_time() - start) * 1e6


def one_round():
    """Every real trace, into a new store. Returns CPU microseconds an event, and bytes on disk."""
    with scratch_home(), StoreAccess.shared(load_settings()) as access, access.use() as store:
        importer = Importer(RETAIL, access.settings)
        importer.run(read_conversations(trace_files(), int), lambda _: {})
        importer.flush()
        times = {
            "ingest": cpu(access.catch_up),
            "verify": cpu(lambda: verify_store(store)),
            "backtest": cpu(lambda: backtest(store, load_policies(RETAIL))),
        }
        events = store.value("SELECT count() FROM events")
        disk = store.value(
            "SELECT sum(bytes_on_disk) FROM system.parts WHERE active AND database = 'execproof'"
        )
        return {name: spent / events for name, spent in times.items()}, disk / events, events


def real_traces():
    rounds = [one_round() for _ in range(4)][1:]
    times = {name: statistics.median(found[name] for found, _, _ in rounds) for name in rounds[0][0]}
    _, disk, events = rounds[-1]
    report(f"CPU for each of {events:,} events", times, "us", "ingest")
    raw = sum(len(gzip.decompress(file.read_bytes())) for file in trace_files()) / events
    report("Bytes for each event", {"raw JSON": raw, "all tables, proofs included": disk}, "B", "raw JSON")


def traces_of(length):
    """About 100,000 events in traces of this length."""
    with scratch_home(), StoreAccess.shared(load_settings()) as access, access.use() as store:
        guard = Guard(RETAIL)
        look_up = guard.tool(lambda order_id: "delivered", name="get_order_details")
        traces = []

        def record():
            for _ in range(100_000 // length):
                with guard.trace(user="u1") as trace:
                    for number in range(length // 2 - 1):
                        look_up(f"#W{number}")
                traces.append(trace.id)
            guard.flush()

        steps = {"record": record, "ingest": access.catch_up, "verify": lambda: verify_store(store)}
        times = {name: cpu(step) / 100_000 for name, step in steps.items()}
        return times | {"export one": cpu(lambda: export_trace(store, traces[0])) / length}


def trace_lengths():
    for length in (10, 10_000, 100_000):
        report(f"CPU for each event, in traces of {length:,}", traces_of(length), "us")


def replay_through(guard):
    results, tools = [], {}
    for number, calls in enumerate(conversations()):
        with guard.trace(user={"id": f"user-{number}"}):
            for name, arguments, result in calls:
                if name not in tools:
                    tools[name] = guard.tool(lambda **_: results[-1], name=name)
                results[:] = [result]
                with suppress(Denied):
                    tools[name](**arguments)
    guard.flush()


def peak_of_verify():
    # Through a small parent, since a child's peak starts at that of the process which forked it.
    program = (
        "import resource, subprocess, sys;"
        "subprocess.run([sys.executable, '-m', 'execproof', 'verify'], check=True, capture_output=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10)"
    )
    return int(subprocess.check_output([sys.executable, "-c", program]))


def growth():
    peaks = {}
    with scratch_home():
        guard = Guard(RETAIL)
        for replays in (1, 3, 12, 16):
            for _ in range(replays):
                replay_through(guard)
            with open_store(load_settings()) as store:
                events = store.value("SELECT count() FROM events")
            peaks[f"{events:,} events"] = peak_of_verify()
    report("Peak memory of execproof verify", peaks, "MiB")


def commands():
    command = str(Path(sys.executable).parent / "execproof")
    with scratch_home() as home:
        subprocess.run([command, "demo", "--home", home], check=True, capture_output=True)
        trace_id = subprocess.check_output(
            [command, "query", "SELECT trace_id FROM traces"], text=True
        ).split()[-1]
        lines = {
            "--help": ["--help"],
            "policy check": ["policy", "check", RETAIL],
            "approvals list": ["approvals", "list"],
            "keys list": ["keys", "list"],
            "trust": ["trust", "--out", home / "trust.json"],
            "verify FILE": ["verify", home / "proof.json", "--trust", home / "trust.json"],
            "query": ["query", "SELECT count() FROM events"],
            "show": ["show", trace_id],
            "export": ["export", trace_id, "--out", home / "again.json"],
            "verify": ["verify"],
            "status": ["status"],
        }

        def wall(arguments):
            start = time.perf_counter()
            subprocess.run([command, *arguments], check=True, capture_output=True)
            return (time.perf_counter() - start) * 1e3

        times = {
            name: statistics.median(wall(arguments) for _ in range(3)) for name, arguments in lines.items()
        }
        report("A command from start to exit, on the demo's store", times, "ms")


if __name__ == "__main__":
    for part in (real_traces, trace_lengths, growth, commands):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()
