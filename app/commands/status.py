"""`execproof status`."""

import json
import logging
import sys

import click

from execproof.commands import options
from execproof.commands.terminal import print_table


@click.command()
@options.form("table", "json")
def status(form: str) -> None:
    """Say what is reachable, what waits, what was rejected and when the log was last anchored.

    Exits with 3 if something is down, 2 if a setting is wrong, and 1 if an anchor contradicts the log.

    \b
    Example: execproof status --format json
    """
    from execproof.audit.status import check_all
    from execproof.schemas.settings import load_settings

    for library in ("clickhouse_connect", "urllib3"):  # the table says it once
        logging.getLogger(library).setLevel(logging.CRITICAL)
    checks = check_all(load_settings())
    if form == "json":
        print(
            json.dumps({one.name: {"state": one.state, "detail": one.detail} | one.figures for one in checks})
        )
    else:
        print_table(("part", "state", "detail"), ((one.name, one.state, one.detail) for one in checks))
    states = {check.state for check in checks}
    sys.exit(1 if "alarm" in states else 2 if "wrong" in states else 3 if "down" in states else 0)
