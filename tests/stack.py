"""Run a command against Kafka, ClickHouse and a time-stamp authority, all on loopback.

    .venv/bin/python tests/stack.py -- COMMAND [ARGUMENT...]

The command sees EXECPROOF_KAFKA, EXECPROOF_CLICKHOUSE, EXECPROOF_TSA_URL and EXECPROOF_TSA_CA, and,
unless they are set already, a fresh EXECPROOF_HOME and an EXECPROOF_STATE inside it. The servers and
their data are removed when it ends, and its exit code is returned.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

from services.authority import TimeStampAuthority
from services.clickhouse import SERVER_VARIABLE, Front, best_clickhouse
from services.kafka import best_broker


@contextmanager
def running_stack(clickhouse_url=None, own_clickhouse=False):
    """Yields `folder`, `broker`, `clickhouse`, `authority` and the `variables` that point at them."""
    with ExitStack() as started:
        folder = Path(started.enter_context(tempfile.TemporaryDirectory(prefix="execproof-stack-")))
        broker = started.enter_context(best_broker(folder / "kafka"))
        place = folder / "clickhouse"
        clickhouse = Front(place) if own_clickhouse else best_clickhouse(place, clickhouse_url)
        started.enter_context(clickhouse)
        authority = started.enter_context(TimeStampAuthority(folder / "authority"))
        variables = {
            "EXECPROOF_HOME": str(folder / "home"),
            "EXECPROOF_STATE": f"sqlite:///{folder}/home/state.db",
            "EXECPROOF_KAFKA": broker.address,
            "EXECPROOF_CLICKHOUSE": clickhouse.url,
            "EXECPROOF_TSA_URL": authority.url,
            "EXECPROOF_TSA_CA": str(authority.ca),
        }
        yield SimpleNamespace(
            folder=folder, broker=broker, clickhouse=clickhouse, authority=authority, variables=variables
        )


def run(command, variables):
    kept = {name: os.environ[name] for name in ("EXECPROOF_HOME", "EXECPROOF_STATE") if os.environ.get(name)}
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    try:
        child = subprocess.Popen(command, env=os.environ | variables | kept | {"PATH": path})
    except OSError as error:
        print(f"stack: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to the command as well
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: child.send_signal(received))
    code = child.wait()
    return code if code >= 0 else 128 - code


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--clickhouse",
        metavar="URL",
        help=f"use this server (default: {SERVER_VARIABLE}, else a front over chDB)",
    )
    parser.add_argument("command", nargs="+")
    options = parser.parse_args()
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        with running_stack(options.clickhouse) as stack:
            kafka = "Apache Kafka" if stack.broker.real else "mock Kafka"
            store = "the ClickHouse server given" if stack.clickhouse.real else "chDB behind an HTTP front"
            print(f"stack: {kafka} at {stack.broker.address}, {store}, OpenSSL time-stamps", file=sys.stderr)
            return run(options.command, stack.variables)
    except (RuntimeError, TimeoutError) as error:
        print(f"stack: {error}", file=sys.stderr)
        return 3


if __name__ == "__main__":
    sys.exit(main())
