"""Whole-store verification beside ingest, on the embedded store, as the store grows.

    .venv/bin/python benchmarks/verification.py [--rounds 4]

Each round replays all the public conversations through a Guard. Times are CPU microseconds an event and
include the engine. Peak memory is that of a fresh `execproof verify`.
"""

import argparse
import subprocess
import sys
import time
from contextlib import suppress

from workload import RETAIL, conversations, scratch_home

from execproof import Denied, Guard
from execproof.audit.store_check import verify_store
from execproof.schemas.settings import load_settings
from execproof.streams.access import StoreAccess


def record(guard):
    results = []
    tools = {}
    for number, calls in enumerate(conversations()):
        with guard.trace(user={"id": f"user-{number}"}):
            for name, arguments, result in calls:
                if name not in tools:
                    tools[name] = guard.tool(lambda **_: results[-1], name=name)
                results[:] = [result]
                with suppress(Denied):
                    tools[name](**arguments)
    guard.flush()


def timed(work):
    start = time.process_time()
    return work(), time.process_time() - start


def peak_mebibytes():
    # Through a small parent, since a child's peak starts at that of the process which forked it.
    program = (
        "import resource, subprocess, sys;"
        "subprocess.run([sys.executable, '-m', 'execproof', 'verify'], check=True, capture_output=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10)"
    )
    return int(subprocess.check_output([sys.executable, "-c", program]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=4, help="each doubles the store")
    rounds = parser.parse_args().rounds
    print(f"{'events':>10}{'ingest us':>12}{'verify us':>12}{'peak MiB':>10}")
    with scratch_home():
        guard, ingest = Guard(policies=RETAIL), 0
        for number in range(rounds):
            for _ in range(2 ** max(number - 1, 0)):
                record(guard)
            with StoreAccess.shared(load_settings()) as access, access.use() as store:
                ingest += timed(access.catch_up)[1]
                report, seconds = timed(lambda: verify_store(store))
            each = 1e6 / report.events
            print(f"{report.events:10,}{ingest * each:12.1f}{seconds * each:12.1f}{peak_mebibytes():10,}")


if __name__ == "__main__":
    main()
