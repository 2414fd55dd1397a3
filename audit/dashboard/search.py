"""Finding traces, newest first, in a time that does not grow with the store.

Events are stored in the order of their traces' starts. A search reads a slice of the newest, then
ever larger slices, until its page is full or its time is spent. Its cursor says where to go on.
"""

import re
import time
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Response
from pydantic import Field

from execproof.audit.dashboard.context import (
    Period,
    Reply,
    Shared,
    Term,
    sql_between,
    sql_equal,
    sql_time,
)
from execproof.schemas.events import BLOCKED, IMPORTED, to_json
from execproof.schemas.findings import to_datetime
from execproof.sinks.store import Store

BUDGET_SECONDS = 0.15  # no further slice is begun after this
SLICE_SECONDS = 0.15  # each slice is sized, from the speed of the last, to take about this long
FIRST_SLICE = 16_000  # events
LARGEST_SLICE = 16_000_000
MAX_GROWTH = 32
MAX_WORDS = 8  # that are looked up in the index; the whole text must match in any case
EXCERPT = 160

router = APIRouter(prefix="/api")

Hit = tuple[int, str, int]  # a trace's start, its id, and its first matching step


class Search(Period):
    user: Term = ""
    session: Term = ""
    agent: Term = ""
    tool: Term = ""
    verdict: Literal["", "ALLOW", "DENY", "REQUIRE_APPROVAL", "ALERT"] = ""
    text: Term = ""
    inside_words: bool = False
    violations: bool = False
    limit: int = Field(25, ge=1, le=200)
    cursor: str = Field("", pattern=r"^([0-9]{1,16}(-[0-9a-f]{32}|x[0-9]{1,8}))?$")

    def place(self) -> tuple[tuple[int, str], int]:
        """The start and id that results lie below, and the size of the next slice."""
        if "x" in self.cursor:
            moment, size = map(int, self.cursor.split("x"))
            return (moment, ""), min(size, LARGEST_SLICE)
        started, _, trace_id = self.cursor.partition("-")
        return (int(started or self.end), trace_id), FIRST_SLICE

    def parameters(self) -> dict[str, str]:
        escaped = to_json(self.text).decode()[1:-1]  # as it stands in JSON content
        named = self.model_dump(include={"session", "agent", "tool", "verdict", "text"})
        return named | {"user_id": self.user, "escaped": escaped}

    @property
    def unit(self) -> str:
        """The suffix of SQL's functions that count characters. ASCII is found faster by bytes."""
        return "" if self.text.isascii() else "UTF8"

    def text_position(self) -> str:
        plain, escaped = (
            f"positionCaseInsensitive{self.unit}(content, {{{name}:String}})" for name in ("text", "escaped")
        )
        return plain if self.parameters()["escaped"] == self.text else f"greatest({plain}, {escaped})"

    def step_conditions(self) -> list[str]:
        """Each must hold for some step of a trace. Tool and verdict describe the same step."""
        conditions = []
        if self.text:
            # As the column `words` parts them. They hold only letters and digits, so they can stand in SQL.
            words = re.findall("[A-Za-z0-9]+", re.sub(r"\\[nrt]", " ", self.text))
            indexed = [] if self.inside_words else sorted(words, key=len)[-MAX_WORDS:]
            whole = "".join(f" AND hasToken(words, '{word.lower()}')" for word in indexed)
            conditions.append(f"{self.text_position()} > 0{whole}")
        if self.tool or self.verdict:
            conditions.append(sql_equal({"tool": self.tool, "verdict": self.verdict}))
        if self.violations:
            conditions.append("notEmpty(findings)")
        return conditions


@router.get("/traces")
def list_traces(shared: Shared, search: Annotated[Search, Query()]) -> Response:
    with shared.access.use() as store:
        return Reply(find_traces(store, search))


def find_traces(store: Store, search: Search) -> dict[str, Any]:
    began = time.monotonic()
    before, size = search.place()
    end = min(search.end, before[0] + bool(before[1]))
    marks = _marks(store, search.start, end)
    overhead = time.monotonic() - began  # about what any query costs
    hits: list[Hit] = []
    cursor = reached = None
    while end > search.start and cursor is None:
        start, asked = _slice_start(marks, size, end) or search.start, time.monotonic()
        hits += _matches(store, search, start, end, before, search.limit + 1 - len(hits))
        end, now = start, time.monotonic()
        reading = max(now - asked - overhead, SLICE_SECONDS / MAX_GROWTH)
        size = min(max(int(size * SLICE_SECONDS / reading), FIRST_SLICE), LARGEST_SLICE)
        if len(hits) > search.limit:
            del hits[search.limit :]
            cursor = f"{hits[-1][0]}-{hits[-1][1]}"
        elif end > search.start and now - began > BUDGET_SECONDS:
            cursor, reached = f"{end}x{size}", to_datetime(end)
    return {"traces": _summaries(store, search, hits) if hits else [], "next": cursor, "searched_to": reached}


def _marks(store: Store, start: int, end: int) -> Iterator[Sequence[int]]:
    """From the primary index, newest first: moments, and about how many events each stands for."""
    sql = (
        "SELECT toUnixTimestamp64Micro(min(started)) AS first, sum(rows_in_granule)"
        f" FROM mergeTreeIndex('{store.name}', 'event_rows') WHERE {sql_between('started')}"
        " GROUP BY part_name, intDiv(mark_number, 8) ORDER BY first DESC LIMIT 20000"
    )
    return iter(store.select(sql, start=start, end=end))


def _slice_start(marks: Iterator[Sequence[int]], size: int, end: int) -> int | None:
    for started, events in marks:
        size -= events
        if size <= 0 and started < end:
            return started
    return None


def _matches(
    store: Store, search: Search, start: int, end: int, before: tuple[int, str], limit: int
) -> Sequence[Any]:
    who = sql_equal({"user_id": search.user, "session": search.session, "agent": search.agent})
    rows = f"FROM event_rows WHERE {sql_between('started')} AND {who}"
    first, *others = search.step_conditions() or ["seq = 0" if who == "1" else "1"]
    also = "".join(f" AND (started, trace_id) IN (SELECT started, trace_id {rows} AND {c})" for c in others)
    # A replayed row only repeats itself, so grouping makes FINAL needless.
    return store.select(
        f"SELECT toUnixTimestamp64Micro(started), trace_id, min(seq) {rows} AND {first}{also}"
        " GROUP BY started, trace_id"
        f" HAVING (started, trace_id) < ({sql_time('before')}, {{before_id:String}})"
        f" ORDER BY started DESC, trace_id DESC LIMIT {limit:d}",
        start=start,
        end=end,
        before=before[0],
        before_id=before[1],
        **search.parameters(),
    )


def _summaries(store: Store, search: Search, hits: Sequence[Hit]) -> list[dict[str, Any]]:
    excerpt = "''"
    if search.text:
        at = search.text_position()
        excerpt = (
            f"argMinIf(substring{search.unit}(content, greatest(1, {at} - 20), {EXCERPT}), seq, {at} > 0)"
        )
    columns = {
        "trace_id": "trace_id",
        "agent": "argMin(agent, seq)",
        "user_id": "argMin(user_id, seq)",
        "session": "argMin(session, seq)",
        "events": "uniqExact(seq)",
        "calls": "uniqExactIf(seq, kind = 'action')",
        "blocked": f"uniqExactIf(seq, bitAnd(flags, {BLOCKED}) > 0)",
        "violations": "length(arrayFlatten(arrayMap(found -> JSONExtractArrayRaw(found.2),"
        " groupUniqArrayIf((seq, findings), notEmpty(findings)))))",
        "tools": "arraySlice(arrayDistinct(groupArrayIf(tool, kind = 'action')), 1, 5)",
        "seconds": "(toUnixTimestamp64Micro(max(time)) - toUnixTimestamp64Micro(min(time))) / 1e6",
        "imported": f"toBool(max(bitAnd(flags, {IMPORTED})))",
        "erased": "toBool(max(empty(salt)))",
        "instruction": f"toValidUTF8(argMinIf(left(content, {2 * EXCERPT}), seq, kind = 'instruction'))",
        "excerpt": f"toValidUTF8({excerpt})",
    }
    starts = ", ".join(f"fromUnixTimestamp64Micro({started:d}, 'UTC')" for started, _, _ in hits)
    rows = store.select(
        f"SELECT {', '.join(columns.values())} FROM event_rows"
        f" WHERE started IN ({starts}) AND trace_id IN {{ids:Array(String)}} GROUP BY trace_id",
        ids=[trace_id for _, trace_id, _ in hits],
        **search.parameters(),
    )
    found = {row[0]: dict(zip(columns, row, strict=True)) for row in rows}
    matched = bool(search.step_conditions())
    return [
        found[trace_id] | {"started": to_datetime(started), "step": seq if matched else None}
        for started, trace_id, seq in hits
        if trace_id in found
    ]
