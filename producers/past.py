"""Recording steps that already happened elsewhere: judged and counted, but never blocked."""

import threading
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from execproof.producers.call import checked_name
from execproof.producers.guard import Guard
from execproof.producers.trace import Trace, new_trace_id
from execproof.schemas.events import IMPORTED, MAX_TIME, UNTIMED, WHOLE, Event
from execproof.spool.chain import Chain, Parts

if TYPE_CHECKING:
    from execproof.policies.engine import Engine
    from execproof.policies.sets import PolicySet


class _Draft:
    """Stands in for the spool until the trace is complete."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.events: list[Event] = []

    def append(self, chain: Chain, parts: Parts) -> int:
        self.events.append(chain.extend(*parts))
        return chain.position - 1

    def defer(self, chain: Chain, parts: Parts) -> None:
        self.append(chain, parts)

    def sign_ahead(self, chain: Chain) -> None:
        """It is signed whole, when it is kept."""


class PastTrace(Trace):
    """Its events reach the spool together when its `with` block ends, and not at all if that raises."""

    guard: "PastGuard"
    enforce = False
    source = ""
    variant = ""

    def __init__(self, *trace: Any) -> None:
        super().__init__(*trace)
        self._draft = _Draft()
        self._time = time.time_ns() // 1000

    @property
    def events(self) -> list[Event]:
        return self._draft.events

    def at(self, micros: int | None) -> None:
        """Give the next steps the source's time, or say that it has none."""
        if micros is not None and 0 <= micros <= MAX_TIME:
            self._time, self.flags = micros, self.flags & ~UNTIMED
        else:
            self.flags |= UNTIMED

    def now(self) -> int:
        return self._time

    def spool(self) -> _Draft:
        return self._draft

    def close(self, failed: bool = False) -> None:
        super().close()
        if not failed:
            if self._writer:  # calls that never got a result still hold it
                self._writer.holds = 1
                self.release(self._writer)
            with self._recording():
                self.guard.keep(self.events)

    def _start_detail(self) -> dict[str, Any]:
        return {"source": self.source} | ({"variant": self.variant} if self.variant else {})


class PastGuard(Guard):
    """Counts in memory, so that history never touches the totals of live agents."""

    def past_trace(
        self,
        trace_id: str,
        source: str,
        *,
        started: int | None = None,
        whole: bool = True,
        variant: str = "",
        agent: str | None = None,
        user: Mapping[str, Any] | str | None = None,
        session: str | None = None,
        context: Mapping[str, Any] | None = None,
    ) -> PastTrace:
        """`whole` says that this is all of the trace, so that workers drop a second import of its id.

        `variant` tells it from traces that differ only in masked values.
        """
        name = self.agent if agent is None else checked_name(agent, "an agent")
        trace = PastTrace(self, new_trace_id(trace_id), name, user, session, context)
        trace.source, trace.variant = source, variant
        trace.flags = IMPORTED | (WHOLE if whole else 0)
        trace.at(started)
        return trace

    def keep(self, events: list[Event]) -> None:
        self.recorder.writer.append_whole(events)

    def _make_engine(self, policies: "PolicySet") -> "Engine":
        from execproof.policies.engine import Engine
        from execproof.policies.state.memory import MemoryState

        return Engine(policies, MemoryState(), self.settings.opa)
