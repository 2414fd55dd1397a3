"""The full fault run: kills, freezes and outages while two agents work, then exact accounting.

.venv/bin/python benchmarks/faults.py [--events 200000] [--seed 1]
"""

import argparse
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from services.faults import FaultRun
from stack import running_stack

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=200_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=4, help="how often, at least, each fault occurs")
    parser.add_argument("--seconds", type=int, default=240, help="how long the agents take")
    options, began = parser.parse_args(), time.monotonic()
    with running_stack(own_clickhouse=True) as stack:
        run = FaultRun(
            stack, options.seed, lambda line: print(f"{time.monotonic() - began:5.0f} s {line}", flush=True)
        )
        print("passed:", run.run(options.events, options.rounds, options.seconds))
