"""What the benchmarks of the cluster share: fresh topics and a database on the test stack. Linux only."""

import os
import secrets
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from services.observing import metrics, partitions_of, wait_ready
from services.processes import EXECPROOF, Process, wait_until

from execproof.schemas.settings import load_settings


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def megabytes(pid, field="VmRSS"):
    """`VmRSS` is now, `VmHWM` the peak."""
    return int(Path(f"/proc/{pid}/status").read_text().partition(f"{field}:")[2].split()[0]) / 1024


class Rig:
    """A context manager that stops the processes which it started."""

    def __init__(self, stack, **variables):
        self.stack, self.name, self.processes = stack, f"bench_{secrets.token_hex(4)}", []
        own = {"EXECPROOF_TOPIC_PREFIX": self.name, "EXECPROOF_DATABASE": self.name}
        # A long session, since workers are paused while a backlog is prepared for them.
        own["EXECPROOF_KAFKA"] = f"{stack.broker.address}?session_seconds=300"
        os.environ.update(stack.variables | own | variables)
        self.settings = load_settings()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()

    def start(self, *command):
        log = self.stack.folder / f"{self.name}-{len(self.processes)}.log"
        self.processes.append(Process(command, log, dict(os.environ)).start())
        return self.processes[-1]

    def workers(self, count=1):
        workers = [self.start(EXECPROOF, "worker") for _ in range(count)]

        def shared_out():
            held = [partitions_of(worker) for worker in workers]
            return all(held) and sum(map(len, held)) == 5

        wait_until(shared_out, "the group to form")
        return [wait_ready(worker) for worker in workers]


def wait_processed(workers, events):
    """Until the workers have stored that many events and logged every seal."""
    began = time.monotonic()
    names = ("events_total", "log_entries_total", 'records_total{topic="seals"}')
    while (spent := time.monotonic() - began) < 1800:
        read = [metrics(worker) for worker in workers]
        stored, sealed, logged = (sum(each.get(f"execproof_{name}", 0) for each in read) for name in names)
        if stored >= events and logged >= sealed:
            return
        # Each look costs a worker milliseconds of the CPU that is being measured, so most are near the end.
        left = spent * (events - stored) / max(stored, 1)
        time.sleep(max(0.25, min(left / 2, spent)))
    raise TimeoutError(f"the workers did not process {events} events")
