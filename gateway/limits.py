"""What the gateway accepts, what its operator can choose, and how it refuses."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Final

MIB: Final = 1 << 20
MAX_REQUEST_BYTES: Final = 8 * MIB
MAX_EXPANDED_BYTES: Final = 32 * MIB  # a request once unzipped, or a message from an MCP server
MAX_BATCH: Final = 100  # JSON-RPC messages
BODY_SECONDS: Final = 30
SMALL_BYTES: Final = 4096  # too little to keep the event loop long

# For each agent, so that one cannot crowd out another.
MAX_RUNNING: Final = 512  # requests, open streams among them
MAX_ARRIVING_BYTES: Final = 128 * MIB  # the bodies of those requests
MAX_HELD_BYTES: Final = 128 * MIB  # the requests behind its open calls, and again its open traces
ENTRY_BYTES: Final = 4096  # added for each, which bounds their number
MAX_REMEMBERED: Final = 20_000  # answers kept for retries


@dataclass(frozen=True, slots=True)
class Upstream:
    url: str
    token: str = field(default="", repr=False)


@dataclass(frozen=True, slots=True)
class Options:
    trusted: frozenset[str] = frozenset()  # agents that may state a trace's user, context and id
    hosts: frozenset[str] = frozenset()  # accepted in Host, besides loopback's names
    mcp: Mapping[str, Upstream] = field(default_factory=dict)
    rate: float = 500  # requests a second for each agent, in bursts of twice as many
    call_seconds: float = 600  # for a call's result
    trace_seconds: float = 900  # for a trace's next step
    envoy_skips_results: bool = False


class Refusal(Exception):
    """A request that was not decided. The message is for the client."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


FAULT: Final = "execproof failed, so this is denied. The gateway's log has the cause."
