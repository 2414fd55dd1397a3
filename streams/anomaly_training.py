"""Learns each agent's habits from its stored calls. History need not be clean: the fits are robust."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Final

import numpy
from scipy import stats

from execproof.schemas.events import ACTION, UNTIMED
from execproof.sinks.database import Database
from execproof.streams.anomaly import FIRST, VERSION, Habits, Model, Successors, Tally, ToolHabits

Call = tuple[str, object, int | None]  # tool, a stand-in for its arguments, time

MIN_TRACES: Final = 30  # for an agent, and for a tool to get limits of its own
MIN_LIMIT: Final = 5
TAIL: Final = 0.001  # the share of normal traces that may pass each limit
NEW_ORDERS: Final = 0.02  # the share of normal traces that may show a new order, at worst
MAX_CALLS_READ: Final = 10_000  # of one trace

_SPREADS: Final = float(stats.norm.isf(TAIL) / stats.norm.ppf(0.9))


def stored_calls(store: Database, limit: int, days: float | None) -> Iterator[tuple[str, list[Call]]]:
    """`(agent, calls)` for each agent's latest traces."""
    recent = "AND time >= now64(6) - toIntervalSecond({seconds:UInt64})" if days else ""
    rows = store.select(
        f"SELECT agent, groupArraySorted({MAX_CALLS_READ})((seq, toString(tool),"
        f" if(content = '', 0, cityHash64(content)),"
        f" if(bitAnd(flags, {UNTIMED}), 0, toUnixTimestamp64Micro(time))))"
        f" FROM event_rows FINAL WHERE kind = '{ACTION}' {recent}"
        " GROUP BY agent, trace_id ORDER BY max(started) DESC, trace_id LIMIT {limit:UInt64} BY agent",
        limit=limit,
        seconds=int((days or 0) * 86400),
    )
    for agent, calls in rows:
        yield agent, [(tool, arguments, time or None) for _, tool, arguments, time in calls]


def train(traces: Iterable[tuple[str, Sequence[Call]]]) -> tuple[Model, dict[str, int]]:
    """The model, and the number of traces of each agent that has too few to learn from."""
    histories: defaultdict[str, _History] = defaultdict(_History)
    for agent, calls in traces:
        if calls:
            histories[agent].add(calls)
    too_few = {agent: len(seen.calls) for agent, seen in histories.items() if len(seen.calls) < MIN_TRACES}
    habits = {agent: seen.habits() for agent, seen in histories.items() if agent not in too_few}
    return Model(VERSION, habits), too_few


def upper_limit(counts: Sequence[int]) -> int:
    """The count that only `TAIL` of traces should pass.

    The tail is taken as log-normal, through the median and the 90th percentile, so that runaways in the
    history itself do not raise it. Half a call is added, as counts are whole and often all equal.
    """
    median, high = numpy.quantile(counts, [0.5, 0.9])
    return max(MIN_LIMIT, math.ceil(2 * high), math.ceil(median * ((high + 0.5) / median) ** _SPREADS))


class _History:
    """One agent's traces: each list has a trace's peak."""

    def __init__(self) -> None:
        self.calls: list[int] = []
        self.in_minute: list[int] = []
        self.of_tool: defaultdict[str, list[int]] = defaultdict(list)
        self.identical: defaultdict[str, list[int]] = defaultdict(list)
        self.after: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def add(self, calls: Sequence[Call]) -> None:
        tally = Tally()
        peaks: dict[str, tuple[int, int]] = {}
        busiest = 0
        for call in calls:
            of_tool, identical, in_minute = tally.add(*call)
            peaks[call[0]] = of_tool, max(identical, peaks.get(call[0], (0, 0))[1])
            busiest = max(busiest, in_minute)
        self.calls.append(tally.calls)
        self.in_minute += [busiest] if busiest else []
        for tool, (of_tool, identical) in peaks.items():
            self.of_tool[tool].append(of_tool)
            self.identical[tool].append(identical)
        tools = [call[0] for call in calls]
        # Once a trace, or one loop would pass for a hundred independent cases.
        for previous, tool in set(zip([FIRST, *tools], tools, strict=False)):
            self.after[previous][tool] += 1

    def habits(self) -> Habits:
        rare = [tool for tool, counts in self.of_tool.items() if len(counts) < MIN_TRACES]
        pooled = [
            [count for tool in rare for count in peaks[tool]] for peaks in (self.of_tool, self.identical)
        ]
        shared = [upper_limit(counts) if len(counts) >= MIN_TRACES else MIN_LIMIT for counts in pooled]
        tools = {}
        for tool, counts in self.of_tool.items():
            limits = shared if len(counts) < MIN_TRACES else map(upper_limit, (counts, self.identical[tool]))
            tools[tool] = ToolHabits(len(counts), *limits)
        steps = sum(seen.total() for seen in self.after.values()) / len(self.calls)
        return Habits(
            traces=len(self.calls),
            median_calls=round(float(numpy.median(self.calls))),
            calls=upper_limit(self.calls),
            calls_a_minute=upper_limit(self.in_minute) if len(self.in_minute) >= MIN_TRACES else None,
            tools=tools,
            other_tool=ToolHabits(0, *shared),
            after={
                previous: Successors(seen.total(), frozenset(seen))
                for previous, seen in self.after.items()
                if _chance_of_new(seen) * steps < NEW_ORDERS
            },
        )


def _chance_of_new(seen: Counter[str]) -> float:
    """Good-Turing: the next successor is new about as often as the past ones were seen just once."""
    once = sum(count == 1 for count in seen.values())
    return float(stats.beta.median(once + 1, seen.total() - once + 1))
