"""Scores a trace's calls against its agent's habits, as `execproof anomaly train` learnt them.

A model is JSON: plain limits that a person can read. Scoring is pure and depends only on the trace's own
events, so a replay finds the same. Reasons name tools and counts, never a recorded value.
"""

import logging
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
REMEMBERED: Final = 4096  # different calls, and different tools, in each trace

log = logging.getLogger("execproof")


class ToolHabits(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    traces: int  # how many of the learnt traces used the tool
    calls: int  # this and the next are the most that is normal in one trace
    identical_calls: int


class Successors(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    seen: int
    tools: frozenset[str]


class Habits(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    traces: int
    median_calls: int
    calls: int
    calls_a_minute: int | None  # None where history had no times
    tools: dict[str, ToolHabits]
    other_tool: ToolHabits
    after: dict[str, Successors]  # only for tools whose successors history has all but exhausted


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

    __slots__ = ("_agents", "_model", "_reported", "_source")

    def __init__(self, model: Model, source: str) -> None:
        self._model = model
        self._source = source
        self._agents: dict[str, tuple[Tally, str]] = {}
        self._reported: tuple[tuple[str, str], ...] = ()

    def feed(self, event: Event) -> list[Finding]:
        if event.kind != ACTION or (habits := self._model.agents.get(event.agent)) is None:
            return []
        tool = event.tool
        tally, previous = self._agents.get(event.agent) or (Tally(), FIRST)
        self._agents[event.agent] = tally, tool
        of_tool, identical, in_minute = tally.add(
            tool, event.content, None if event.flags & UNTIMED else event.time
        )
        usual = habits.tools.get(tool, habits.other_tool)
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
        if tally.calls > habits.calls:
            reasons["runaway"] = (
                f"the trace has made {tally.calls} calls; the median is {habits.median_calls}, "
                f"and up to {habits.calls} is normal"
            )
        if habits.calls_a_minute and in_minute > habits.calls_a_minute:
            reasons["rate"] = f"{in_minute} calls in a minute; up to {habits.calls_a_minute} is normal"
        if (successors := habits.after.get(previous)) and tool not in successors.tools:
            place = f"after {previous}" if previous else "first"
            reasons["order"] = f"{tool} came {place}, which it never did in {successors.seen} learnt cases"
        if not reasons:
            return []
        new = [kind for kind in reasons if (event.agent, kind) not in self._reported]
        self._reported += tuple((event.agent, kind) for kind in new)
        return [Finding(PREFIX + kind, ALERT, False, reasons[kind], self._source) for kind in new]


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
