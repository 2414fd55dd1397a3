"""The policy function `tables(sql)`.

The database is unknown, so text that dialects would split into strings, comments and code differently
is refused before parsing. What remains reads the same everywhere.
"""

import logging
import re
from contextvars import ContextVar
from functools import lru_cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sqlglot import exp

MAX_SQL_CHARS = 100_000

_QUOTED_OR_COMMENT = re.compile(
    r"""(?<![qQ])'(?!'')(?:[^'\\]|\\[^']|'')*+'|"(?!"")(?:[^"\\]|"")*+"|`[\w .$-]*+`(?!`)"""
    r"|--(?:[ \t][^\r\n]*+)?(?=\r?\n|\Z)|/\*(?![!+]|M!)(?:[^*/]|\*(?!/)|/(?!\*))*+\*/"
    r"|(?P<doubt>['\"`\\#{\0]|--|/\*|//|\$(?!\d)|\[(?![\w ,:.]*+\]))"
)
# Harmless functions that sqlglot does not know. Any other could write, or read a table by its name.
_PLAIN_FUNCTIONS = re.compile(
    r"now|getdate|sysdate|age|date_?(?:time|part|add|sub|diff|format)|julianday|unixepoch|time|strftime"
    r"|total|printf|len|to_(?:char|date|timestamp)|from_unixtime|unix_timestamp|curdate|isnull|nvl"
    r"|jsonb?_(?:agg|array|array_length|build_object|valid)|make_date|btrim|cardinality"
)

# Reserved words that sqlglot would take for an alias. SQL Server needs no semicolon between statements.
_NOT_A_READ = r"(?i)(?<![\w.\[])(?:table|into|delete|update|drop|exec|execute|shutdown|grant)\b|:="

# sqlglot's warnings quote the statement, which is not masked yet.
_parsing = ContextVar("execproof.parsing_sql", default=False)
logging.getLogger("sqlglot").addFilter(lambda record: not _parsing.get())


def tables(sql: object) -> list[str]:
    """The tables that one read-only statement reads: sorted, lower case, with their schema if given."""
    if not isinstance(sql, str):
        raise ValueError("tables() needs a string")
    if len(sql) > MAX_SQL_CHARS:
        raise ValueError(f"tables() reads at most {MAX_SQL_CHARS:,} characters")
    return list(_tables(sql))


@lru_cache(maxsize=256)
def _tables(sql: str) -> tuple[str, ...]:
    from sqlglot import exp

    names = set()
    for node in _parse(sql).walk():
        _refuse_unless_plain(node)
        if isinstance(node, exp.Table):
            parts = node.parts
        elif isinstance(node, exp.In) and isinstance(node.args.get("field"), exp.Column):
            parts = node.args["field"].parts  # `x IN users` reads a table in SQLite and ClickHouse
        else:
            continue
        if not parts or not all(isinstance(part, exp.Identifier) for part in parts):
            raise ValueError("tables() refuses table functions")
        if len(parts) > 1 or not _is_cte(parts[0], node):
            names.add(".".join(part.name.lower() for part in parts))
    return tuple(sorted(names))


def _parse(sql: str) -> "exp.Query":
    import sqlglot
    from sqlglot import exp

    if any(match["doubt"] for match in _QUOTED_OR_COMMENT.finditer(sql)):
        raise ValueError("tables() refuses quotes, escapes or comments that databases read differently")
    code = _QUOTED_OR_COMMENT.sub(" ", sql).strip().rstrip("; \t\r\n")
    if ";" in code or not re.match(r"(?i)[\s(]*(?:select|with)\b", code) or re.search(_NOT_A_READ, code):
        raise ValueError("tables() needs exactly one read-only statement")
    _parsing.set(True)
    try:
        # This dialect takes all three kinds of quoting. Without a limit, backtracking can be exponential.
        statement = sqlglot.parse(sql, read="sqlite", max_nodes=2000 + 2 * len(sql))[0]
    except Exception:  # its messages quote the statement, and odd input raises more than ParseError
        raise ValueError("tables() cannot parse the statement") from None
    finally:
        _parsing.set(False)
    if not isinstance(statement, exp.Query):
        raise ValueError("tables() needs exactly one read-only statement")
    return statement


def _refuse_unless_plain(node: Any) -> None:
    from sqlglot import exp

    if isinstance(node, exp.DML | exp.DDL | exp.Command | exp.Into | exp.Lock | exp.NextValueFor):
        raise ValueError("tables() needs exactly one read-only statement")
    is_source = isinstance(node.parent, exp.From | exp.Join | exp.Lateral) and node.arg_key == "this"
    is_source |= isinstance(node.parent, exp.In) and node.arg_key == "field"
    if is_source and not isinstance(node, exp.Table | exp.Subquery | exp.Values | exp.Lateral | exp.Column):
        raise ValueError("tables() refuses table functions")
    if isinstance(node, exp.Anonymous | exp.AnonymousAggFunc) and not _PLAIN_FUNCTIONS.fullmatch(
        node.name.lower()
    ):
        raise ValueError("tables() refuses table functions, and functions not known to be read-only")
    if isinstance(node, exp.ReadCSV | exp.ReadParquet) or (
        isinstance(node, exp.Func) and isinstance(node.parent, exp.Dot)
    ):
        raise ValueError("tables() refuses table functions, and functions not known to be read-only")


def _is_cte(name: Any, node: Any) -> bool:
    """Whether a WITH clause that is visible from `node` defines the name."""
    from sqlglot import exp

    while (parent := node.parent) is not None:
        if isinstance(parent, exp.With):
            visible = parent.expressions[: (node.index or 0) + bool(parent.args.get("recursive"))]
        else:
            clause = parent.args.get("with_")
            visible = clause.expressions if clause and clause is not node else []
        if any(_folded(cte.args["alias"].this) == _folded(name) for cte in visible):
            return True
        node = parent
    return False


def _folded(name: Any) -> tuple[bool, str]:
    quoted = bool(name and name.args.get("quoted"))
    return quoted, "" if name is None else name.name if quoted else name.name.lower()
