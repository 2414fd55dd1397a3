"""Violations, newest first, as pages and as CSV."""

import csv
import io
from collections.abc import Iterator
from itertools import chain
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Response
from fastapi.responses import StreamingResponse
from pydantic import Field

from execproof.audit.dashboard.context import (
    Context,
    Period,
    Reply,
    Shared,
    Term,
    download,
    sql_between,
    sql_equal,
    sql_time,
)
from execproof.audit.text import spreadsheet_cell
from execproof.schemas.events import START
from execproof.schemas.findings import to_datetime, to_micros
from execproof.sinks.store import IDS_A_QUERY, Store

COLUMNS = (
    "time", "policy_id", "effect", "blocked", "reason", "tool", "agent", "user_id", "session",
    "trace_id", "seq", "id",
)  # fmt: skip
CSV_PAGE = IDS_A_QUERY
CONTEXT_BYTES = 1000

router = APIRouter(prefix="/api")


class Filter(Period):
    policy: Term = ""
    agent: Term = ""
    user: Term = ""
    session: Term = ""
    tool: Term = ""
    effect: Literal["", "DENY", "REQUIRE_APPROVAL", "ALERT"] = ""
    blocked: bool | None = None


class Page(Filter):
    brief: bool = False  # without content and context, which makes polling cheap
    limit: int = Field(50, ge=1, le=1000)
    cursor: str = Field("", pattern=r"^([0-9]{1,16}-[0-9a-f]{32})?$")


@router.get("/violations")
def list_violations(shared: Shared, page: Annotated[Page, Query()]) -> Response:
    rows, cursor = _page(shared, page, page.cursor, page.limit, page.brief)
    return Reply({"violations": rows, "next": cursor})


@router.get("/violations.csv")
def export_violations(shared: Shared, wanted: Annotated[Filter, Query()]) -> Response:
    chunks = _csv(shared, wanted)
    # The first page is read now, so that a store that is down is an error and not an empty file.
    return StreamingResponse(chain([next(chunks)], chunks), 200, download("violations.csv"), "text/csv")


def _csv(shared: Context, wanted: Filter) -> Iterator[str]:
    text = io.StringIO()
    text.write("\ufeff")  # by which Excel knows UTF-8
    writer = csv.writer(text, quoting=csv.QUOTE_ALL)
    writer.writerow((*COLUMNS, "content", "context"))
    cursor: str | None = ""
    while cursor is not None:
        rows, cursor = _page(shared, wanted, cursor, CSV_PAGE)
        for row in rows:
            writer.writerow(map(spreadsheet_cell, (row | {"time": row["time"].isoformat()}).values()))
        yield text.getvalue()
        text.seek(0)
        text.truncate()


def _page(
    shared: Context, wanted: Filter, cursor: str, limit: int, brief: bool = False
) -> tuple[list[dict[str, Any]], str | None]:
    values = wanted.model_dump(include={"agent", "session", "tool", "effect"})
    values |= {"policy_id": wanted.policy, "user_id": wanted.user}
    where = [sql_between("time"), sql_equal(values)]
    if wanted.blocked is not None:
        where.append("blocked" if wanted.blocked else "NOT blocked")
    micros, _, last_id = cursor.partition("-")
    before = int(micros or wanted.end)
    where.append(f"(time, id) < ({sql_time('before')}, {{last_id:String}})")
    with shared.access.use() as store:
        # FINAL would read the whole table to give its newest rows.
        found = store.select(
            f"SELECT toUnixTimestamp64Micro(time), {', '.join(COLUMNS[1:])} FROM violation_rows"
            f" WHERE {' AND '.join(where)} ORDER BY time DESC, id DESC LIMIT {limit + 1:d}",
            start=wanted.start,
            end=min(wanted.end, before + 1),
            before=before,
            last_id=last_id,
            **values,
        )
        unique = {row[-1]: (to_datetime(row[0]), *row[1:]) for row in found[:limit]}
        rows = [dict(zip(COLUMNS, row, strict=True)) for row in unique.values()]
        if rows and not brief:
            _add_context(store, rows)
    return rows, f"{to_micros(rows[-1]['time'])}-{rows[-1]['id']}" if len(found) > limit else None


def _add_context(store: Store, rows: list[dict[str, Any]]) -> None:
    """The start of the step's own content, and of the user and context that its writer declared."""
    found = store.select(
        f"SELECT trace_id, seq, hex(writer), kind, toValidUTF8(left(content, {CONTEXT_BYTES}))"
        " FROM event_rows WHERE (started, trace_id) IN (SELECT toDateTime64(max(started), 6, 'UTC'), trace_id"
        " FROM trace_rows WHERE trace_id IN {ids:Array(String)} GROUP BY trace_id)"
        " AND (kind = 'start' OR notEmpty(findings))",
        ids=list({row["trace_id"] for row in rows}),
    )
    steps = {(trace_id, seq): (writer, text) for trace_id, seq, writer, _, text in found}
    starts = {(trace_id, writer): text for trace_id, _, writer, kind, text in found if kind == START}
    for row in rows:
        writer, row["content"] = steps.get((row["trace_id"], row["seq"]), ("", ""))
        row["context"] = starts.get((row["trace_id"], writer), "")
