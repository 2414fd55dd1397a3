"""Learns each agent's habits from its stored calls. History need not be clean: the fits are robust."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Final

import numpy
from scipy import stats

from execproof.schemas.events import ACTION, UNTIMED
from execproof.sinks.database import Database
from execproof.streams.anomaly import FIRST, NEW_ORDERS, VERSION, Habits, Model, Successors, Tally, ToolHabits

Call = tuple[str, object, int | None]  # tool, a stand-in for its arguments, time

MIN_TRACES: Final = 30  # for an agent, and for a tool to get limits of its own
MIN_LIMIT: Final = 5
TAIL: Final = 0.001  # the share of normal traces that may pass each limit
SETTLED_TRACES: Final = 300  # a limit from fewer traces is widened
MAX_WIDENING: Final = 3.5
ROUTINE: Final = 0.01  # a routine is fixed if at most this share of traces has a step that no other has
MAX_DOUBT: Final = 0.5  # past this, a new step says nothing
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
        self.of_any_tool: list[int] = []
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
        self.of_any_tool.append(max(of_tool for of_tool, _ in peaks.values()))
        self.in_minute += [busiest] if busiest else []
        for tool, (of_tool, identical) in peaks.items():
            self.of_tool[tool].append(of_tool)
            self.identical[tool].append(identical)
        tools = [call[0] for call in calls]
        # Once a trace, or one loop would pass for a hundred independent cases.
        for previous, tool in set(zip([FIRST, *tools], tools, strict=False)):
            self.after[previous][tool] += 1

    def habits(self) -> Habits:
        traces = len(self.calls)
        calls, any_tool = (_widened(upper_limit(peaks), traces) for peaks in (self.calls, self.of_any_tool))
        unknown = _widened(MIN_LIMIT, 0)

        def limit(peaks: list[int], widest: int) -> int:
            fitted = upper_limit(peaks) if len(peaks) >= MIN_TRACES else MIN_LIMIT
            return max(fitted, min(widest, _widened(fitted, len(peaks))))

        pairs = [count for seen in self.after.values() for count in seen.values()]
        steps = sum(pairs) / traces
        is_routine = pairs.count(1) <= ROUTINE * traces
        rare = frozenset(tool for tool, peaks in self.of_tool.items() if len(peaks) < MIN_TRACES)
        return Habits(
            traces=traces,
            median_calls=round(float(numpy.median(self.calls))),
            calls=calls,
            calls_with_other_tools=2 * calls,
            calls_a_minute=limit(self.in_minute, calls) if len(self.in_minute) >= MIN_TRACES else None,
            tools={
                tool: ToolHabits(
                    len(peaks), limit(peaks, any_tool), limit(self.identical[tool], min(any_tool, unknown))
                )
                for tool, peaks in self.of_tool.items()
            },
            other_tool=ToolHabits(0, unknown, unknown),
            after={
                previous: Successors(seen.total(), frozenset(seen), round(doubt, 6))
                for previous, seen in self.after.items()
                if (doubt := _doubt(seen, steps, is_routine)) < MAX_DOUBT
            },
            unsettled=None if is_routine else rare,
        )


def _widened(limit: int, traces: int) -> int:
    """The error of an estimate falls with the square root of its evidence."""
    return round(limit * min(MAX_WIDENING, max(1, math.sqrt(SETTLED_TRACES / max(1, traces)))))


def _doubt(seen: Counter[str], steps: float, is_routine: bool) -> float:
    """Good-Turing: the next successor is new about as often as the past ones were seen just once.

    An agent with no fixed routine may just not have met another kind of task yet, so there one new step
    is enough only once the place is settled.
    """
    once = sum(count == 1 for count in seen.values())
    doubt = steps * float(stats.beta.median(once + 1, seen.total() - once + 1))
    return doubt if is_routine else max(doubt, NEW_ORDERS * SETTLED_TRACES / seen.total())
