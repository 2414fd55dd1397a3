"""Reading back what a test's agents recorded."""

import subprocess
import sys
import textwrap

from execproof.audit.sql import run_query
from execproof.schemas.settings import load_settings
from execproof.streams.access import open_store


def rows(sql, *guards):
    """The query's rows as tuples, once the guards' events are stored."""
    for guard in guards:
        guard.flush()
    with open_store(load_settings()) as store:
        return [tuple(row) for row in run_query(store, sql).rows]


def run_agent(source, *args, code=0):
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source), *map(str, args)],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == code, done.stderr
    return done.stdout.strip()
