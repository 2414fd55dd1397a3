"""The numbers of the first page, and the state of the log and its anchors."""

import time
from collections import Counter, defaultdict
from typing import Annotated, Any

from fastapi import APIRouter, Query, Response

from execproof.anchoring.anchors.registry import Registry
from execproof.audit.dashboard.context import Period, Reply, Shared, sql_between
from execproof.schemas.events import ALLOW, BLOCKED
from execproof.schemas.findings import to_datetime
from execproof.schemas.settings import Settings
from execproof.sinks.store import Store

TOP = 8
MAX_BUCKETS = 90
_MINUTE, _HOUR, _DAY = 60, 3600, 86400
_WIDTHS = (1, 5, 15, _MINUTE, 5 * _MINUTE, 30 * _MINUTE, 2 * _HOUR, 6 * _HOUR, _DAY, 7 * _DAY, 30 * _DAY)
_BUCKET = "intDiv(toUnixTimestamp64Micro(time), {width:Int64})"

router = APIRouter(prefix="/api")


@router.get("/overview")
def overview(shared: Shared, period: Annotated[Period, Query()]) -> Response:
    with shared.access.use() as store:
        found = _activity(store, period)
        found["log"] = _log(store)
    return Reply(found | {"anchors": _anchors(shared.settings)})


def _activity(store: Store, period: Period) -> dict[str, Any]:
    now = time.time_ns() // 1000
    start, end = period.start, period.end if period.until else now + 1
    if period.since is None:
        first = store.value("SELECT toUnixTimestamp64Micro(started) FROM event_rows ORDER BY started LIMIT 1")
        start = min(first or end, end - 60_000_000)
    span = max(end - start, 1) / 1e6
    seconds = next((w for w in _WIDTHS if span / w <= MAX_BUCKETS), int(span / MAX_BUCKETS) + 1)
    width = seconds * 1_000_000
    bounds = {"start": period.start, "end": period.end, "width": width}
    first_bucket, last_bucket = start // width, max(start, end - 1) // width

    series: defaultdict[int, Counter[str]] = defaultdict(Counter)
    totals: Counter[str] = Counter(dict.fromkeys(("traces", "calls", "blocked", "violations"), 0))
    tools: defaultdict[str, Counter[str]] = defaultdict(Counter)
    policies: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def bucket(number: int) -> Counter[str]:  # a writer's clock may be ahead of this one
        return series[min(max(number, first_bucket), last_bucket)]

    for number, tool, verdict, traces, calls, blocked in store.select(
        f"SELECT {_BUCKET} AS bucket, tool, verdict, countIf(seq = 0), countIf(kind = 'action'),"
        f" countIf(kind = 'action' AND bitAnd(flags, {BLOCKED}) > 0) FROM event_rows FINAL"
        f" WHERE {sql_between('time')} AND (kind = 'action' OR seq = 0) GROUP BY bucket, tool, verdict",
        **bounds,
    ):
        totals.update(traces=traces, calls=calls, blocked=blocked)
        if calls:
            bucket(number)[verdict or ALLOW] += calls
            tools[tool].update(count=calls, blocked=blocked)
    for number, policy_id, count, blocked in store.select(
        f"SELECT {_BUCKET} AS bucket, policy_id, count(), countIf(blocked) FROM violation_rows FINAL"
        f" WHERE {sql_between('time')} GROUP BY bucket, policy_id",
        **bounds,
    ):
        totals["violations"] += count
        bucket(number).update(violations=count, violations_blocked=blocked)
        policies[policy_id].update(count=count, blocked=blocked)
    return {
        "totals": totals,
        "bucket_seconds": seconds,
        "series": [
            {"time": to_datetime(n * width), **series[n]} for n in range(first_bucket, last_bucket + 1)
        ],
        "tools": _top(tools),
        "policies": _top(policies),
    }


def _top(counts: dict[str, Counter[str]]) -> list[dict[str, Any]]:
    names = sorted(counts, key=lambda name: (-counts[name]["count"], name))[:TOP]
    return [{"name": name, **counts[name]} for name in names]


def _log(store: Store) -> dict[str, Any]:
    signed = store.select(
        "SELECT size, toUnixTimestamp64Micro(time) FROM checkpoint_rows ORDER BY size DESC LIMIT 1"
    )
    return (
        {"size": signed[0][0], "signed": to_datetime(signed[0][1])} if signed else {"size": 0, "signed": None}
    )


def _anchors(settings: Settings) -> list[dict[str, Any]]:
    registry, found = Registry(settings.home), []
    for configured in registry.active():
        status = registry.status(configured.name)
        found.append(
            {
                "name": configured.name,
                "kind": configured.anchor.kind,
                "state": status.state,
                "time": to_datetime(int(status.succeeded * 1e6)) if status.succeeded else None,
                "size": status.size,
                "reference": status.reference,
                "error": status.error,
            }
        )
    return found
