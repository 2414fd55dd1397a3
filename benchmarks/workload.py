"""Real tool calls for the benchmarks, and the way that they are timed."""

import gzip
import json
import os
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

SHARED = Path(__file__).resolve().parents[2] / "shared"
RETAIL = SHARED / "policies" / "retail.yaml"


def trace_files(pattern="*"):
    files = sorted((SHARED / "data" / "traces").glob(f"{pattern}.jsonl.gz"))
    if not files:
        raise SystemExit("the benchmarks need the public traces in ../shared/data")
    return files


def conversations(pattern="*"):
    """For each conversation, its calls as (tool, arguments, result)."""
    for file in trace_files(pattern):
        with gzip.open(file, "rt") as lines:
            for line in lines:
                messages = json.loads(line)["messages"]
                asked = [call["function"] for message in messages for call in message.get("tool_calls") or ()]
                results = [message["content"] for message in messages if message["role"] == "tool"]
                pairs = zip(asked, results, strict=False)
                if calls := [(call["name"], json.loads(call["arguments"]), result) for call, result in pairs]:
                    yield calls


@contextmanager
def scratch_home():
    """An empty home, under default settings."""
    for name in [name for name in os.environ if name.startswith("EXECPROOF_")]:
        del os.environ[name]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["EXECPROOF_HOME"] = folder
        yield Path(folder)


def compare(contenders, rounds=7):
    """Median CPU microseconds an operation, over all threads. Each contender returns its count of them.

    They take turns within each round, so that a noisy spell falls on all alike.
    """
    times = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, contender in contenders.items():
            start = time.process_time()
            count = contender()
            times[name].append((time.process_time() - start) / count * 1e6)
    return {name: sorted(found[1:])[rounds // 2] for name, found in times.items()}


def report(title, figures, unit, against=None):
    print(f"\n{title}")
    for name, figure in figures.items():
        ratio = f"{figure / figures[against]:8.2f}x" if against else ""
        print(f"  {name:<58}{figure:12,.1f} {unit}{ratio}")
