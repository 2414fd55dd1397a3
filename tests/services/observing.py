"""Looking at a running cluster from a test or a benchmark."""

import re

import httpx

from execproof.sinks.store import Store
from services.processes import wait_until


def endpoint(worker):
    """The base URL of a worker's health and metrics."""
    found = worker.wait_until(lambda: re.findall(r"metrics at (http://[\d.:]+)", worker.output()), "its port")
    return found[-1]


def wait_ready(worker):
    url = endpoint(worker)
    worker.wait_until(lambda: httpx.get(f"{url}/ready", timeout=60).is_success, "it was ready")
    return worker


def metrics(worker):
    """Each sample by its name and labels, as written."""
    lines = httpx.get(f"{endpoint(worker)}/metrics", timeout=60).text.splitlines()
    return {line.rpartition(" ")[0]: float(line.rpartition(" ")[2]) for line in lines if line[0] != "#"}


def partitions_of(worker):
    """What the worker was last assigned, as `events/0` or `seals/0`."""
    latest = re.findall(r"assigned ([^\"\n]*)", worker.output())[-1:]
    return set(re.findall(r"\w+/\d+", "".join(latest)))


def wait_sealed(settings, traces, events=None, timeout=120):
    """Until the store has that many traces, all sealed, under a checkpoint of the whole log."""
    sql = "SELECT count(), sum(events), countIf(status = 'open') FROM traces"
    store, seen = Store(settings), None

    def settled():
        nonlocal seen
        (seen,) = store.select(sql)
        if seen[0] != traces or seen[2] or events not in (None, seen[1]):
            return False
        checkpoint = store.latest_checkpoint()
        return checkpoint and checkpoint.size == store.log_size()

    try:
        wait_until(settled, f"{traces} sealed traces of {events} events", timeout, interval=0.2)
    except TimeoutError as error:
        raise TimeoutError(f"{error}; (traces, events, open) = {seen}") from None
    return store
