"""A worker's memory as events pass, and with many traces open.

.venv/bin/python benchmarks/memory.py [--events 1000000] [--open 100000]
"""

import argparse
import json

from rig import Rig, megabytes, wait_processed  # isort: skip (it puts tests/ on the path)
from services.records import signed_runs
from stack import running_stack

from execproof.schemas.keys import Keyring
from execproof.schemas.publisher import Publisher
from execproof.sinks.store import Store

START = [
    ("start", json.dumps({"user": {"id": "u1"}, "session": "s1"})),
    ("instruction", "Where is it? " * 10),
]
CALL = [("action", json.dumps({"order": "W123456"})), ("observation", "on its way " * 40)]
TRACE = [*START, *CALL * 11, ("end", "")]
SAMPLE_EVENTS = 100_000


def main(events, open_traces):
    with running_stack() as stack:
        with Rig(stack) as rig:
            key, publisher, (worker,) = (
                Keyring(rig.settings.home).writer_key(),
                Publisher(rig.settings),
                rig.workers(),
            )
            print(f"idle: {megabytes(worker.popen.pid):.0f} MB")
            for sent in range(SAMPLE_EVENTS, events + 1, SAMPLE_EVENTS):
                publisher.runs(signed_runs(key, TRACE)[0] for _ in range(SAMPLE_EVENTS // len(TRACE)))
                wait_processed([worker], sent)
                now, peak = (megabytes(worker.popen.pid, field) for field in ("VmRSS", "VmHWM"))
                print(f"{sent:>9,} events: {now:.0f} MB, peak {peak:.0f} MB", flush=True)
        with Rig(stack, EXECPROOF_IDLE_SECONDS="3600") as rig:
            (worker,) = rig.workers()
            Publisher(rig.settings).runs(signed_runs(key, START + CALL)[0] for _ in range(open_traces))
            wait_processed([worker], 4 * open_traces)
            statuses = dict(Store(rig.settings).select("SELECT status, count() FROM traces GROUP BY 1"))
            peak = megabytes(worker.popen.pid, "VmHWM")
            print(f"{open_traces:,} traces that no writer has ended: peak {peak:.0f} MB; {statuses}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=1_000_000)
    parser.add_argument("--open", type=int, default=100_000)
    options = parser.parse_args()
    main(options.events, options.open)
