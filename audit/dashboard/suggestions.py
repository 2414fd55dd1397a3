"""Names, fields and values seen in recent events, for filters and the rule form."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from decimal import Decimal
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Query, Response

from execproof.audit.dashboard.context import Reply, Shared
from execproof.audit.dashboard.rules import FIELD
from execproof.schemas.events import DIGEST, JSON
from execproof.sinks.store import Store

RECENT_EVENTS = 200_000
SAMPLED = 200
MAX_NAMES = 500
MAX_FIELDS = 100
MAX_VALUES = 12
MAX_DEPTH = 4
MAX_BYTES = 64 << 10

router = APIRouter(prefix="/api")

_decode = msgspec.json.Decoder(float_hook=Decimal).decode
_RECENT = f"""started >= (SELECT min(started) FROM
    (SELECT started FROM event_rows ORDER BY started DESC LIMIT {RECENT_EVENTS}))"""


@router.get("/names")
def names(shared: Shared) -> Response:
    def commonest(store: Store, column: str, rows: str) -> list[str]:
        sql = f"SELECT {column} FROM {rows} GROUP BY {column} ORDER BY count() DESC LIMIT {MAX_NAMES}"
        return sorted(row[0] for row in store.select(sql))

    newest = f"(SELECT policy_id FROM violation_rows ORDER BY time DESC LIMIT {RECENT_EVENTS})"
    with shared.access.use() as store:
        return Reply(
            {
                "tools": commonest(store, "tool", f"event_rows WHERE {_RECENT} AND kind = 'action'"),
                "agents": commonest(store, "agent", f"event_rows WHERE {_RECENT}"),
                "policies": commonest(store, "policy_id", newest),
            }
        )


@router.get("/fields")
def fields(shared: Shared, tool: Annotated[list[str], Query(max_length=100)] = []) -> Response:  # noqa: B006
    seen: defaultdict[str, Counter[tuple[str, str]]] = defaultdict(Counter)
    with shared.access.use() as store:
        calls = _sample(
            store, "kind = 'action' AND (empty({t:Array(String)}) OR tool IN {t:Array(String)})", t=tool
        )
        starts = _sample(store, "kind = 'start'")
    values: list[tuple[str, Any]] = [("action.params", params) for params in calls]
    for start in starts:
        values += [("context", start.get("context")), ("context.user", start.get("user"))]
    for root, value in values:
        for name, kind, text in _leaves(root, value or {}, MAX_DEPTH):
            if name in seen or len(seen) < MAX_FIELDS:
                seen[name][kind, text] += 1
    return Reply({"fields": [_describe(name, seen[name]) for name in sorted(seen)]})


def _sample(store: Store, where: str, **parameters: Any) -> list[dict[str, Any]]:
    found = []
    for (content,) in store.select(
        f"SELECT content FROM event_rows WHERE {_RECENT} AND {where}"
        f" AND bitAnd(flags, {JSON | DIGEST}) = {JSON}"
        f" AND length(content) BETWEEN 2 AND {MAX_BYTES} ORDER BY started DESC LIMIT {SAMPLED}",
        **parameters,
    ):
        try:
            found.append(_decode(content))
        except (ValueError, ArithmeticError, RecursionError, msgspec.DecodeError):
            continue  # any enrolled writer can sign malformed JSON
    return [value for value in found if isinstance(value, dict)]


def _leaves(name: str, value: Any, depth: int) -> Iterator[tuple[str, str, str]]:
    if isinstance(value, dict) and depth:
        for key, inner in value.items():
            if "." not in key and re.fullmatch(FIELD, f"{name}.{key}"):
                yield from _leaves(f"{name}.{key}", inner, depth - 1)
    elif isinstance(value, bool):
        yield name, "boolean", str(value).lower()
    elif isinstance(value, int | Decimal):
        yield name, "number", str(value)
    elif isinstance(value, str):
        yield name, "text", value
        if address := re.match(r"https?://([\w.-]+)(?:[/:?]|$)", value):
            yield f"host({name})", "text", address[1].lower()
    elif isinstance(value, list):
        yield f"size({name})", "number", str(len(value))


def _describe(name: str, seen: Counter[tuple[str, str]]) -> dict[str, Any]:
    kinds = Counter(kind for kind, _ in seen.elements())
    kind = kinds.most_common(1)[0][0]
    values = [text for (of, text), _ in seen.most_common() if of == kind and len(text) <= 80]
    return {"field": name, "type": kind, "values": values[:MAX_VALUES]}
