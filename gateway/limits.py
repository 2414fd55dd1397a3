"""What the gateway accepts, what its operator can choose, and how it refuses."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Final

from execproof.producers.refusals import Denied
from execproof.schemas.errors import InputError, Unavailable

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

log = logging.getLogger("execproof")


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


def explain(error: Exception) -> tuple[int, str]:
    """The status and message for any error. One that was not foreseen is logged, not shown."""
    if isinstance(error, Refusal):
        return error.status, str(error)
    if isinstance(error, Denied):
        return 403, str(error)
    if isinstance(error, InputError):
        return 400, str(error)
    if isinstance(error, Unavailable):
        log.error("%s", error)
        return 503, FAULT
    log.error("the gateway failed", exc_info=error)
    return 500, FAULT


def leaves_evidence(error: Exception) -> bool:
    """A denial is recorded already, and a flood that is being turned away must not fill the disk."""
    return isinstance(error, InputError) or (isinstance(error, Refusal) and error.status != 429)
