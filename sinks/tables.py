"""The database's tables and views, and bringing a database up to this release's version."""

import re
from importlib.resources import files
from typing import TYPE_CHECKING

from execproof.schemas import events
from execproof.schemas.errors import InputError

if TYPE_CHECKING:
    from execproof.sinks.database import Database

# Version N is reached by running the Nth file. Every statement may safely run twice.
MIGRATIONS = ("1-tables.sql", "2-progress.sql")
_VERSIONS = """CREATE TABLE IF NOT EXISTS schema_versions (version UInt32)
    ENGINE = ReplacingMergeTree ORDER BY version"""


def _has(flag: int) -> str:
    return f"toBool(bitAnd(flags, {flag}))"


# The views only rename signed columns, so what users query is what was signed.
VIEWS = {
    "events": f"""
        SELECT trace_id, seq, time, kind, agent, session, user_id, tool, verdict,
            if(kind = 'action', content, '') AS params,
            if(kind = 'observation', content, '') AS result,
            if(kind IN ('action', 'observation'), '', content) AS text,
            {_has(events.BLOCKED)} AS blocked, {_has(events.FAILED)} AS failed,
            {_has(events.IMPORTED)} AS imported, {_has(events.DIGEST)} AS digest_only,
            toBool(empty(salt)) AS erased, detail, started
        FROM {{database}}.event_rows FINAL""",
    "violations": """
        SELECT trace_id, seq, time, policy_id, effect, blocked, tool, agent, session, user_id, reason, id
        FROM {database}.violation_rows FINAL""",
    "traces": """
        SELECT trace_id, CAST(t.agent, 'String') AS agent, CAST(t.session, 'String') AS session,
            CAST(t.user_id, 'String') AS user_id, toDateTime64(t.started, 6, 'UTC') AS started,
            toUInt64(t.events) AS events, t.seal.3 AS root,
            multiIf(t.seal.1 < t.events, 'open', empty(t.seal.4), 'complete', t.seal.4) AS status
        FROM {database}.trace_rows AS t FINAL WHERE t.events > 0""",
    "rejected": "SELECT id, time, reason, origin, trace_id FROM {database}.rejected_rows FINAL",
}


def view_query(name: str, database: str) -> str:
    return VIEWS[name].format(database=database)


def statements(version: int, database: str, replicated: bool) -> list[str]:
    """What brings a database from that version to the latest."""
    scripts = [(files("execproof.sinks") / "sql" / name).read_text("utf-8") for name in MIGRATIONS[version:]]
    tables = [statement for script in (*scripts, _VERSIONS) for statement in script.split(";\n")]
    if replicated:  # a Replicated database supplies each table's Keeper path and replica name
        tables = [re.sub(r"ENGINE = (\w*MergeTree)", r"ENGINE = Replicated\1", table) for table in tables]
    views = [f"CREATE OR REPLACE VIEW {name} AS {view_query(name, database)}" for name in VIEWS]
    return list(filter(str.strip, tables + views))


def migrate(database: "Database") -> None:
    """Needs the right to create tables only where there is something to do."""
    version = 0
    if database.value("EXISTS TABLE schema_versions"):
        version = database.value("SELECT max(version) FROM schema_versions")
    if version > len(MIGRATIONS):
        raise InputError(f"database {database.name} has version {version}, which needs a newer release")
    if version == len(MIGRATIONS):
        return
    for statement in statements(version, database.name, database.replicated):
        database.command(statement)
    database.insert("schema_versions", ["version"], [len(MIGRATIONS)])
