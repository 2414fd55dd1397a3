"""Scores a trace's calls against its agent's habits, as `execproof anomaly train` learnt them.

A model is JSON: plain limits that a person can read. Scoring is pure and depends only on the trace's own
events, so a replay finds the same. Reasons name tools and counts, never a recorded value.
"""

import logging
import math
from hashlib import sha256
from heapq import heappop, heappush
from pathlib import Path
from typing import Final

import msgspec

from execproof.schemas.errors import InputError
from execproof.schemas.events import ACTION, ALERT, UNTIMED, Event
from execproof.schemas.files import write_whole
from execproof.schemas.findings import Finding

VERSION: Final = 1
PREFIX: Final = "execproof.anomaly."
FIRST: Final = ""  # what a trace's first call follows
MINUTE: Final = 60_000_000
NEW_ORDERS: Final = 0.02  # new steps are reported once the product of their doubts is below this
REMEMBERED: Final = 4096  # different calls, and different tools, in each trace

log = logging.getLogger("execproof")


class ToolHabits(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    traces: int  # how many of the learnt traces used the tool
    calls: int  # this and the next are the most that is normal in one trace
    identical_calls: int


class Successors(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    seen: int
    tools: frozenset[str]
    doubt: float  # about how often a normal trace would have a new step that is as unlikely as one here


class Habits(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    traces: int
    median_calls: int
    calls: int
    calls_with_other_tools: int  # a trace with a tool that history lacks may be another kind of task
    calls_a_minute: int | None  # None where history had no times
    tools: dict[str, ToolHabits]
    other_tool: ToolHabits
    after: dict[str, Successors]  # only where a new successor would be a surprise
    unsettled: frozenset[str] | None  # tools too rare to have a known place; None for a fixed routine

    def is_new_step(self, previous: str, tool: str) -> bool:
        if previous not in self.after or tool in self.after[previous].tools:
            return False
        return self.unsettled is None or (tool in self.tools and tool not in self.unsettled)


class Model(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    version: int
    agents: dict[str, Habits]


class Tally:
    """The counts that training learns and scoring judges."""

    __slots__ = ("by_call", "by_tool", "calls", "minute")

    def __init__(self) -> None:
        self.calls = 0
        self.by_tool: dict[str, int] = {}
        self.by_call: dict[int, int] = {}
        self.minute: list[int] = []  # a heap, as several writers' times may interleave

    def add(self, tool: str, arguments: object, time: int | None) -> tuple[int, int, int]:
        """Count a call. Returns the calls so far of this tool, with these arguments, and in this minute."""
        self.calls += 1
        if len(self.by_call) >= REMEMBERED:
            self.by_call.clear()
        if len(self.by_tool) >= REMEMBERED:
            self.by_tool.clear()
        of_tool = self.by_tool[tool] = self.by_tool.get(tool, 0) + 1
        identical = 1
        if arguments:  # erased arguments are empty, and would all look alike
            call = hash((tool, arguments))
            identical = self.by_call[call] = self.by_call.get(call, 0) + 1
        if time is None:
            return of_tool, identical, 0
        heappush(self.minute, time)
        while self.minute[0] <= time - MINUTE:
            heappop(self.minute)
        return of_tool, identical, len(self.minute)


class Scorer:
    """Judges one trace. Each kind of anomaly is reported once for each agent, at its first call."""

    __slots__ = ("_agents", "_model", "_source")

    def __init__(self, model: Model, source: str) -> None:
        self._model = model
        self._source = source
        self._agents: dict[str, _Course] = {}

    def feed(self, event: Event) -> list[Finding]:
        if event.kind != ACTION or (habits := self._model.agents.get(event.agent)) is None:
            return []
        course = self._agents.get(event.agent) or self._agents.setdefault(event.agent, _Course(habits))
        reasons = course.add(event.tool, event.content, None if event.flags & UNTIMED else event.time)
        new = [kind for kind in reasons if kind not in course.reported]
        course.reported += tuple(new)
        return [Finding(PREFIX + kind, ALERT, False, reasons[kind], self._source) for kind in new]


class _Course:
    """What one agent has done in one trace."""

    __slots__ = ("habits", "just_strayed", "most_calls", "new_steps", "previous", "reported", "tally")

    def __init__(self, habits: Habits) -> None:
        self.habits = habits
        self.tally = Tally()
        self.most_calls = habits.calls
        self.previous = FIRST
        self.new_steps: tuple[tuple[str, str], ...] = ()
        self.just_strayed = False
        self.reported: tuple[str, ...] = ()

    def add(self, tool: str, arguments: bytes, time: int | None) -> dict[str, str]:
        """The reason for each kind of anomaly that the trace shows with this call."""
        habits = self.habits
        of_tool, identical, in_minute = self.tally.add(tool, arguments, time)
        usual = habits.tools.get(tool)
        if usual is None:
            usual, self.most_calls = habits.other_tool, habits.calls_with_other_tools
        reasons = {}
        if identical > usual.identical_calls:
            reasons["loop"] = (
                f"{tool} was called {identical} times with the same arguments; "
                f"up to {usual.identical_calls} is normal"
            )
        if of_tool > usual.calls:
            reasons["burst"] = (
                f"{tool} was called {of_tool} times; up to {usual.calls} is normal, "
                f"and {usual.traces} of {habits.traces} learnt traces used it at all"
            )
        if self.tally.calls > self.most_calls:
            reasons["runaway"] = (
                f"the trace has made {self.tally.calls} calls; the median is {habits.median_calls}, "
                f"and up to {self.most_calls} is normal"
            )
        if habits.calls_a_minute and in_minute > habits.calls_a_minute:
            reasons["rate"] = f"{in_minute} calls in a minute; up to {habits.calls_a_minute} is normal"
        if "order" not in self.reported and (reason := self._order(tool)):
            reasons["order"] = reason
        return reasons

    def _order(self, tool: str) -> str:
        """One new step is enough where history is settled; elsewhere it takes several."""
        habits, previous = self.habits, self.previous
        self.previous = tool
        # For a roaming agent, the steps into and out of one misplaced call are one surprise.
        is_same_surprise = self.just_strayed and habits.unsettled is not None
        self.just_strayed = habits.is_new_step(previous, tool) and not is_same_surprise
        if not self.just_strayed or (previous, tool) in self.new_steps:
            return ""
        self.new_steps += ((previous, tool),)
        if math.prod(habits.after[before].doubt for before, _ in self.new_steps) >= NEW_ORDERS:
            return ""
        place = f"after {previous}" if previous else "first"
        reason = f"{tool} came {place}, which it never did in {habits.after[previous].seen} learnt cases"
        count = len(self.new_steps)
        return f"{reason}; that makes {count} such steps in this trace" if count > 1 else reason


class ModelFile:
    """The home's current model. Earlier ones stay beside it, named by the digest that findings cite."""

    def __init__(self, home: Path) -> None:
        self.path = home / "anomaly" / "model.json"
        self.model: Model | None = None
        self.digest = ""
        self._stamp: object = None

    def scorer(self) -> Scorer | None:
        return Scorer(self.model, self.digest) if self.model else None

    def refresh(self) -> None:
        """Follow the file. One that cannot be read is logged once, and the last good model stays."""
        try:
            status = self.path.stat()
            stamp: object = status.st_ino, status.st_mtime_ns, status.st_size
        except OSError:
            stamp = None
        if stamp != self._stamp:
            self._stamp = stamp
            try:
                self.load()
            except InputError as error:
                log.error("%s", error)

    def load(self) -> None:
        try:
            data = self.path.read_bytes()
            fields = msgspec.json.decode(data.decode("utf-8-sig"), type=dict)
            if fields.get("version") != VERSION:
                raise ValueError(
                    f"it has format version {fields.get('version')!r}; this release reads {VERSION}"
                )
            self.model, self.digest = msgspec.convert(fields, Model), _digest(data)
        except FileNotFoundError:
            self.model, self.digest = None, ""
        except (OSError, ValueError, msgspec.DecodeError) as error:
            raise InputError(f"{self.path}: cannot read the anomaly model: {error}") from None

    def save(self, model: Model) -> None:
        data = msgspec.json.format(msgspec.json.encode(model, order="deterministic")) + b"\n"
        write_whole(self.path.with_name(f"{_digest(data)}.json"), data)
        write_whole(self.path, data)
        self.load()


def _digest(data: bytes) -> str:
    return sha256(b"execproof/anomaly/v1\0" + data).hexdigest()
