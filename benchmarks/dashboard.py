"""Times the dashboard's API over HTTP, on embedded stores of 1 and 10 million events.

The public retail conversations are imported for real. SQL then copies their rows, with new ids, times,
users and sessions, until the store has its size. A copy's signature no longer fits, so verification
is timed on the real traces that lie among them.

Run: make bench ONLY=dashboard
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import uvicorn
from workload import SHARED

from execproof.audit.dashboard.server import build_app
from execproof.audit.dashboard.sessions import Sessions
from execproof.schemas.settings import load_settings
from execproof.streams.access import StoreAccess

RUNS = 9
COPIES_AN_INSERT = 80
SECONDS_A_TRACE = 8  # so 10 million events span about a month
TRACES_A_USER = 10

LONG_TRACE = """
from execproof import Guard
guard = Guard(None, agent="long")
look_up = guard.tool(lambda order: {"order": order, "status": "delivered"}, name="look_up")
with guard.trace(session="long"):
    for order in range(2499):
        look_up(order)
"""


def record_real_traces(home, shared):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("EXECPROOF_")}
    files = sorted((shared / "data" / "traces").glob("*retail*"))
    importing = ["-m", "execproof", "import", *files, "--policies", shared / "policies" / "retail.yaml"]
    for arguments in (["-c", LONG_TRACE], importing):
        subprocess.run(
            [sys.executable, *arguments],
            env=environment | {"EXECPROOF_HOME": str(home)},
            check=True,
            capture_output=True,
        )


def add_copies(store, events):
    """Copy number `n` of a trace is older the larger `n` is. Its instructions end in a unique ticket."""
    store.command(
        "CREATE TABLE originals ENGINE = Memory AS SELECT trace_id AS original,"
        " row_number() OVER (ORDER BY trace_id) AS rank FROM traces WHERE session != 'long'"
    )
    ((size, traces),) = store.select("SELECT sum(events), count() FROM traces WHERE session != 'long'")
    copies, logged = events // size, store.log_size()
    n = f"(number * {traces} + rank)"
    start = f"started - toIntervalSecond({n} * {SECONDS_A_TRACE})"
    trace_id = f"lower(hex(MD5(toString({n}))))"
    who = (
        f"concat('user-', toString(cityHash64({n}) % {copies * traces // TRACES_A_USER})) AS user_id,"
        f" concat('session-', toString({n})) AS session, {trace_id} AS trace_id"
    )
    ticket = f"if(kind = 'instruction', concat(content, ' Ticket T', toString({n}), 'X.'), content)"
    changes = {
        "event_rows": f"{who}, {start} AS started, {start} AS time, {ticket} AS content",
        "trace_rows": f"{who}, {start} AS started",
        "violation_rows": f"{who}, {start.replace('started', 'time')} AS time,"
        f" lower(hex(MD5(concat(id, toString({n}))))) AS id",
        "log_rows": f"{logged} + {n} AS idx, replaceOne(statement, original, {trace_id}) AS statement",
    }
    for table, changed in changes.items():
        store.command(
            f"CREATE OR REPLACE TABLE copied ENGINE = Memory AS SELECT * FROM"
            f" (SELECT *, trace_id AS original FROM {table} FINAL) AS rows JOIN originals USING original"
        )
        for first in range(0, copies, COPIES_AN_INSERT):
            store.command(
                f"INSERT INTO {table} SELECT c.* EXCEPT (original, rank) REPLACE ({changed})"
                f" FROM numbers({first}, {min(COPIES_AN_INSERT, copies - first)}) AS n CROSS JOIN copied AS c"
                " SETTINGS prefer_column_name_to_alias = 1"
            )
    store.command("DROP TABLE copied")
    store.command("DROP TABLE originals")
    while store.value("SELECT count() FROM system.merges"):
        time.sleep(1)


@contextmanager
def served(access):
    """The server alone: `serve` would also start to work on the log, whose copied entries do not verify."""
    sessions = Sessions(access.settings.home, with_link=True)
    app = build_app(access, sessions, urlsplit("http://127.0.0.1"), None)
    server = uvicorn.Server(uvicorn.Config(app, port=0, lifespan="off", log_level="warning"))
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        while thread.is_alive() and not server.started:
            time.sleep(0.05)
        port = server.servers[0].sockets[0].getsockname()[1]
        headers = {"Authorization": f"Bearer {sessions.link_secret}"}
        with httpx.Client(base_url=f"http://127.0.0.1:{port}/api", headers=headers, timeout=300) as client:
            yield lambda path, **query: client.get(path, params=query).raise_for_status().json()
    finally:
        server.should_exit = True
        thread.join()


def workload(store, get):
    """By name: a function of the run's number. Each run asks for another user, session or trace."""
    count = store.value("SELECT count() FROM trace_rows FINAL WHERE startsWith(session, 'session-')")
    old = [count * (run + 1) // (RUNS + 1) for run in range(RUNS)]
    copied = store.select(
        "SELECT trace_id, user_id, session, toString(started) FROM traces"
        " WHERE session IN {names:Array(String)}",
        names=[f"session-{n}" for n in old],
    )
    real = store.select(f"SELECT trace_id, seq FROM violations WHERE user_id = '' ORDER BY id LIMIT {RUNS}")
    long = store.value("SELECT trace_id FROM traces WHERE session = 'long'")

    def search(expected, **query):
        """Until the page is full or the store is exhausted, as the browser does."""
        found, page = 0, {"next": "", "searched_to": True}
        while page["searched_to"] and found < 25:
            page = get("/traces", **query, cursor=page["next"], limit=25 - found)
            found += len(page["traces"])
        assert found in expected, (query, found)

    def verify(trace_id, step):
        assert get(f"/traces/{trace_id}/verification", step=step)["status"] == "verified"

    day = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(time.time() - 86400))
    return {
        "search: newest": lambda run: search([25]),
        "search: by time": lambda run: search([25], until=copied[run][3]),
        "search: by user": lambda run: search(range(1, 26), user=copied[run][1]),
        "search: by session": lambda run: search([1], session=copied[run][2]),
        "search: by agent": lambda run: search([25], agent="imported"),
        "search: by tool": lambda run: search([25], tool="modify_user_address"),
        "search: by verdict": lambda run: search([25], verdict="ALERT"),
        "search: tool never called": lambda run: search([0], tool="no_such_tool"),
        "search: common text": lambda run: search([25], text="gift card"),
        "search: text in one old trace": lambda run: search([1], text=f"T{old[run]}X"),
        "search: inside words, first reply": lambda run: get("/traces", text="zqz", inside_words=True),
        "trace: steps": lambda run: get(f"/traces/{copied[run][0]}"),
        "trace: one step, explained": lambda run: get("/traces/{}/steps/{}".format(*real[run])),
        "trace: verification": lambda run: verify(*real[run]),
        "5,000-step trace: steps": lambda run: get(f"/traces/{long}"),
        "5,000-step trace: verification": lambda run: verify(long, 1),
        "violations": lambda run: get("/violations"),
        "overview of 24 hours": lambda run: get("/overview", since=day),
    }


def timed(ask, run):
    """Milliseconds by the clock, and of this process's CPU, which holds client, server and store."""
    clock, cpu = time.perf_counter(), time.process_time()
    ask(run)
    return (time.perf_counter() - clock) * 1000, (time.process_time() - cpu) * 1000


def measure(home, shared, events):
    fresh = not home.exists()
    if fresh:
        record_real_traces(home, shared)
    with StoreAccess.shared(load_settings(home=home)) as access, access.use() as store:
        if fresh:
            add_copies(store, events)
        stored, medians = store.value("SELECT count() FROM event_rows"), {}
        with served(access) as get:
            for name, ask in workload(store, get).items():
                times = [timed(ask, run) for run in range(RUNS)]
                medians[name] = "{:,.0f} ({:,.0f})".format(*map(statistics.median, zip(*times, strict=True)))
                print(f"{stored:,} events, {name}: {medians[name]}", file=sys.stderr)
    return stored, medians


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--events", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--keep", type=Path, help="build the stores here, and use them again next time")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).absolute()
        results = [measure(folder / str(events), SHARED, events) for events in options.events]
    print(
        f"| Median of {RUNS}, ms (CPU ms) |", " | ".join(f"{stored:,} events" for stored, _ in results), "|"
    )
    print("|---|" + "---:|" * len(results))
    for name in results[0][1]:
        print(f"| {name} |", " | ".join(medians[name] for _, medians in results), "|")


if __name__ == "__main__":
    main()
