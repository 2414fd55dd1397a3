"""Users' own SQL, read-only."""

import re
from typing import Any, NamedTuple

import msgspec
from clickhouse_connect.driver.exceptions import DatabaseError, OperationalError

from execproof.schemas.errors import InputError
from execproof.sinks.database import open_client, reaching_clickhouse
from execproof.sinks.store import Store
from execproof.sinks.tables import VIEWS

_SESSION = {
    "date_time_output_format": "iso",
    "output_format_json_quote_64bit_integers": 0,
    "output_format_json_validate_utf8": 1,
    "readonly": 1,  # last: no setting can change after it
}


class Answer(NamedTuple):
    columns: list[str]
    rows: list[list[Any]]


def run_query(store: Store, sql: str) -> Answer:
    """Run one statement. Values come back as JSON has them, with times in ISO 8601."""
    client = open_client(store.settings, **_SESSION)
    try:
        client.database = store.name
        with reaching_clickhouse():
            try:
                # The embedded engine runs several statements, and writes files, even when read-only.
                shape = client.raw_query(
                    "SELECT normalizeQuery(formatQuerySingleLine({sql:String}))", {"sql": sql}
                )
                if re.search(rb"\bINTO OUTFILE\b", shape):
                    raise InputError("a query cannot write a file; redirect its output instead")
                lines = client.raw_query(sql.rstrip("; \t\r\n"), fmt="JSONCompactEachRowWithNames")
            except OperationalError:
                raise
            except DatabaseError as error:
                raise InputError(f"the query failed: {_cause(error)}") from None
    finally:
        client.close()
    columns, *rows = msgspec.json.Decoder().decode_lines(lines) or [[]]
    return Answer(columns, rows)


def _cause(error: DatabaseError) -> str:
    message = str(error).rpartition("DB::Exception: ")[2]
    cause = re.split(r"\.? Expected one of: |: In scope SELECT normalizeQuery|: while executing", message)[0]
    if "(UNKNOWN_IDENTIFIER)" in message or "(UNKNOWN_TABLE)" in message:
        cause += f"\nThe views are {', '.join(VIEWS)}. To list a view's columns, query: DESCRIBE events"
    return cause
