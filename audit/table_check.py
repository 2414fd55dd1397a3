"""Checking that SQL users read the values which the verifier reads: definitions, and text that is text."""

import re
from collections import defaultdict

from execproof.schemas.errors import EvidenceError
from execproof.sinks.store import Store
from execproof.sinks.tables import VIEWS, statements, view_query

_TABLE = re.compile(r"CREATE TABLE IF NOT EXISTS (\w+) \(\n(.*?)\n\) ENGINE", re.DOTALL)
_COLUMN = re.compile(r"^ +([a-z_]+) (.+?)(?: (ALIAS) .*| (?:CODEC|DEFAULT).*)?,?$", re.MULTILINE)
_TEXTS = {
    "event_rows": "trace_id, kind, agent, tool, verdict, user_id, session, key_id",
    "trace_rows": "*",
    "violation_rows": "*",
}


def check_definitions(store: Store) -> None:
    """Columns may be added to a table. Any other change could show readers other values."""
    found: dict[str, dict[str, tuple[str, str]]] = defaultdict(dict)
    for table, name, kind, computed in store.select(
        "SELECT table, name, type, if(default_kind = 'ALIAS', default_kind, '') FROM system.columns"
        " WHERE database = {database:String} ORDER BY table, position",
        database=store.name,
    ):
        found[table][name] = kind, computed
    objects = store.select(
        "SELECT name, engine, formatQuerySingleLine(if(empty(as_select), 'SELECT 0', as_select))"
        " FROM system.tables WHERE database = {database:String}",
        database=store.name,
    )
    engines, queries = ({row[0]: row[column] for row in objects} for column in (1, 2))

    def check(what: str, name: str, same: bool) -> None:
        if not same:
            # This raises Unavailable for a user from whom the table is only hidden.
            change = "redefined" if store.value(f"EXISTS TABLE {name}") else "dropped"
            raise EvidenceError(f"the {what} {name} was {change}")

    for table, body in _TABLE.findall("\n".join(statements(0, store.name, False))):
        same = all(found[table].get(name) == tuple(rest) for name, *rest in _COLUMN.findall(body))
        check("table", table, same and engines[table].endswith("MergeTree"))
    due = [view_query(name, store.name) for name in VIEWS]
    spelled = store.value("SELECT arrayMap(q -> formatQuerySingleLine(q), {due:Array(String)})", due=due)
    for name, query in zip(VIEWS, spelled, strict=True):
        check("view", name, engines.get(name) == "View" and queries[name] == query)
        # A view may declare columns of its own, to which the engine converts what its query gives.
        columns = {row[0]: (row[1], "") for row in store.select(f"DESCRIBE TABLE ({query})")}
        check("view", name, _plain(found[name]) == _plain(columns))


def check_texts(store: Store) -> None:
    """The client reads what is not UTF-8 as hex, so the bytes 0x88 0x12 would pass for the user 8812."""
    parts = (
        f"(SELECT '{table}', trace_id FROM {table} WHERE NOT isValidUTF8(toString(tuple({columns}))) LIMIT 1)"
        for table, columns in _TEXTS.items()
    )
    for table, trace_id in store.select(" UNION ALL ".join(parts)):
        raise EvidenceError(
            f"trace {trace_id[:64]}: a text in {table} was replaced by bytes that are no text"
        )


def _plain(columns: dict[str, tuple[str, str]]) -> dict[str, tuple[str, str]]:
    """Versions of the engine differ in which results they call LowCardinality."""
    return {
        name: (re.sub(r"^LowCardinality\((.*)\)$", r"\1", kind), computed)
        for name, (kind, computed) in columns.items()
    }
