import csv
import sys
from typing import Any

import click

from execproof.audit.text import printable, spreadsheet_cell
from execproof.commands import options
from execproof.commands.terminal import current_store, print_table


@click.command()
@click.argument("sql")
@options.form("table", "json", "csv")
def query(sql: str, form: str) -> None:
    """Run read-only SQL on the views events, violations, traces and rejected.

    SQL is one ClickHouse statement.

    \b
    Example: execproof query "SELECT policy_id, count() FROM violations GROUP BY 1"
    """
    import json

    from execproof.audit.sql import run_query

    with current_store() as store:
        columns, rows = run_query(store, sql)

    def flat(value: Any) -> Any:
        return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict | bool) else value

    if form == "json":
        print(json.dumps([dict(zip(columns, row, strict=True)) for row in rows]))
    elif form == "csv":
        lines = ([spreadsheet_cell(flat(value)) for value in row] for row in [columns, *rows])
        if sys.stdout.isatty():
            lines = ([printable(str(value)) for value in line] for line in lines)
        csv.writer(sys.stdout).writerows(lines)
    else:
        print_table(columns, ([flat(value) for value in row] for row in rows))
