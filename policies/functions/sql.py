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

_DIALECTS = ("sqlite", "postgres", "mysql", "tsql", "clickhouse")  # the first takes all kinds of quoting

_QUOTED = (
    r"""(?<![qQ])'(?!'')(?:[^'\\]|\\[^']|'')*+'|"(?!"")(?:[^"\\]|"")*+"|`[\w .$-]*+`(?!`)"""
    r"|\[(?:[\w ,:.]|'[\w .@-]*+')*+\](?!\])"  # a name in SQL Server, an array elsewhere
)
_COMMENT = (
    r"--(?:[ \t][^\r\n]*+)?(?=\r?\n|\Z)|/\*(?![!+]|M!)(?:[^*/]|\*(?!/)|/(?!\*))*+\*/"
    # Without a space, MySQL reads on. That is harmless if only plain words follow.
    r"|--(?:(?!(?i:from|join|into|for|lock)\b)[A-Za-z]++ *+)++(?=\r?\n(?!\s*+[(/-])|\Z)"
)
_DOUBT = (
    r"['\"`\\#{\[\0]|--|/\*|//|\$(?!\d)|\w@(?![>@])"
    r"|(?<!\w)\d[\d.]*+(?:[eE][+-]?\d++)?+[A-Za-z_]"  # `1from` is one word or two
)
_PIECES = re.compile(f"{_QUOTED}|(?P<comment>{_COMMENT})|(?P<doubt>{_DOUBT})")

# Harmless functions that sqlglot does not know. Any other could write, or read a table by its name.
_PLAIN_FUNCTIONS = re.compile(
    r"now|today|yesterday|get(?:utc)?date|sys(?:date|datetime)|cur(?:date|time)|utc_(?:date|timestamp)|age"
    r"|(?:date|time|timestamp)_?(?:time|part|name|add|sub|diff|format|fromparts)|(?:add|sub)date|eomonth"
    r"|julianday|unixepoch|time|strftime|from_unixtime|unix_timestamp|make_?(?:date|interval)|convert_tz"
    r"|(?:day|month)name|weekday|yearweek|(?:format|parse)_?(?:date|datetime|timestamp)|to_days|trunc"
    r"|to_?(?:char|date|datetime|timestamp|number|string|jsonb?|year|month|hour|yyyymm(?:dd)?|dayofweek)"
    r"|tostartof[a-z]+|to(?:u?int|float|decimal)\d+|(?:sum|avg|count|min|max|uniq)(?:if|exact|_big)?"
    r"|quantiles?|grouparray|multiif|total|mode|every|printf|len|datalength|isnull|isnumeric|nvl|field"
    r"|find_in_set|patindex|btrim|cardinality|regexp_(?:match|matches)|array_(?:position|to_string)"
    r"|typeof|row_to_json|jsonb?_(?:agg|array|array_length|build_object|build_array|valid|value|unquote|length)"
    r"|jsonextract[a-z]*"
)
# Reserved words that sqlglot would take for an alias. SQL Server needs no semicolon between statements.
_NOT_A_READ = (
    r"(?i)(?<![\w.])(?:table|into|delete|update|drop|exec|execute|shutdown|grant|reconfigure"
    r"|updlock|xlock|tablockx?)\b|\.nextval\b|:="
)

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
        elif isinstance(node, exp.In) and (column := _lone_column(node.expressions)):
            parts = column.parts  # and so does `x IN (users)` in ClickHouse
        else:
            continue
        if not parts or not all(isinstance(part, exp.Identifier) for part in parts):
            raise ValueError("tables() refuses table functions")
        if len(parts) > 1 or not _is_cte(parts[0], node):
            names.add(".".join(part.name.lower() for part in parts))
    return tuple(sorted(names))


def _lone_column(items: list[Any]) -> Any:
    from sqlglot import exp

    item = items[0] if len(items) == 1 else None
    while isinstance(item, exp.Unary | exp.Alias):
        item = item.this
    return item if isinstance(item, exp.Column) else None


def _parse(sql: str) -> "exp.Query":
    import sqlglot
    from sqlglot import exp

    if any(piece["doubt"] for piece in _PIECES.finditer(sql)):
        raise ValueError(
            "tables() refuses quotes, escapes, numbers or comments that databases read differently"
        )
    sql = _PIECES.sub(lambda piece: " " if piece["comment"] else piece[0], sql).strip("; \t\r\n")
    code = _PIECES.sub(" ", sql)
    if ";" in code or not re.match(r"(?i)[\s(]*(?:select|with)\b", code) or re.search(_NOT_A_READ, code):
        raise ValueError("tables() needs exactly one read-only statement")
    for dialect in _DIALECTS:
        _parsing.set(True)
        try:  # without a limit, backtracking can be exponential
            (statement,) = sqlglot.parse(sql, read=dialect, max_nodes=2000 + 2 * len(sql))
        except Exception:  # its messages quote the statement, and odd input raises more than ParseError
            continue
        finally:
            _parsing.set(False)
        if not isinstance(statement, exp.Query):
            raise ValueError("tables() needs exactly one read-only statement")
        return statement
    raise ValueError("tables() cannot parse the statement")


def _refuse_unless_plain(node: Any) -> None:
    from sqlglot import exp

    if isinstance(node, exp.DML | exp.DDL | exp.Command | exp.Into | exp.Lock | exp.NextValueFor):
        raise ValueError("tables() needs exactly one read-only statement")
    if isinstance(node, exp.Aliases):  # how sqlglot misreads ClickHouse's function `in(x, table)`
        raise ValueError("tables() cannot parse the statement")
    if node.args.get("settings"):  # ClickHouse takes queries as the text of a setting
        raise ValueError("tables() refuses SETTINGS")
    is_source = isinstance(node.parent, exp.From | exp.Join | exp.Lateral) and node.arg_key == "this"
    is_source |= isinstance(node.parent, exp.In) and node.arg_key == "field"
    if is_source and not isinstance(node, exp.Table | exp.Subquery | exp.Values | exp.Lateral | exp.Column):
        raise ValueError("tables() refuses table functions")
    is_unknown = isinstance(
        node, exp.Anonymous | exp.AnonymousAggFunc | exp.CombinedAggFunc | exp.ParameterizedAgg
    )
    if (
        (is_unknown and not _PLAIN_FUNCTIONS.fullmatch(node.name.lower()))
        or isinstance(node, exp.ReadCSV | exp.ReadParquet)
        or (isinstance(node, exp.Func) and isinstance(node.parent, exp.Dot) and node.arg_key == "expression")
    ):
        raise ValueError("tables() refuses table functions, and functions not known to be read-only")


def _is_cte(name: Any, node: Any) -> bool:
    """Whether every database would take the name at `node` for a WITH clause's, rather than a table's.

    Some compare names by case and some fold unquoted ones, so only the very same spelling counts.
    """
    from sqlglot import exp

    below: list[Any] = []
    while (parent := node.parent) is not None:
        if isinstance(parent, exp.With):
            # In the first branch of a recursive query, some databases read the table of that name.
            recurs = parent.args.get("recursive") and isinstance(node.this, exp.Union)
            recurs = recurs and any(step is node.this.expression for step in below)
            visible = parent.expressions[: (node.index or 0) + bool(recurs)]
        else:
            clause = parent.args.get("with_")
            in_union = isinstance(parent.parent, exp.SetOperation)  # there, how far it reaches varies
            visible = clause.expressions if clause and clause is not node and not in_union else []
        for cte in visible:
            defined = cte.args["alias"].this
            is_query = isinstance(cte.this, exp.Query | exp.Values) and not cte.args.get("scalar")
            if defined and is_query and _spelling(defined) == _spelling(name):
                return "." not in name.name  # BigQuery reads `a.b` as a path
        below.append(node)
        node = parent
    return False


def _spelling(name: Any) -> tuple[str, bool]:
    return name.name, bool(name.args.get("quoted"))
