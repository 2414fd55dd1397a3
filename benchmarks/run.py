"""Run the benchmarks, or those that are named, each in a process of its own."""

import os
import platform
import subprocess
import sys
from pathlib import Path

USUAL = ("calls", "decision", "masking", "store", "pipeline", "adapters", "gateway")
ON_REQUEST = ("anomalies", "dashboard", "faults", "memory")  # these take many minutes, or measure no speed

if __name__ == "__main__":
    names = sys.argv[1:] or USUAL
    if unknown := set(names) - {*USUAL, *ON_REQUEST}:
        sys.exit(f"no benchmark {', '.join(unknown)}; there are {', '.join(USUAL + ON_REQUEST)}")
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    for name in names:
        print(f"\n=== {name}", flush=True)
        subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py")], check=True)
