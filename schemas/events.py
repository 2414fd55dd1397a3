"""Events, their hashes, and the signed runs in which they travel (format version 1).

An event has a header, which is kept for ever, and a body (salt, detail and content), which can be
erased. The header holds a salted commitment to the body and the hash of the writer's previous event,
so one signature over the last hash of a run covers the whole run.
"""

import struct
from functools import lru_cache
from hashlib import sha256
from typing import Any, Final

import msgspec

VERSION: Final = 1

START: Final = "start"  # a writer joins a trace; content: {"user", "session", "context"}
INSTRUCTION: Final = "instruction"
THOUGHT: Final = "thought"
ACTION: Final = "action"  # content: the parameters
OBSERVATION: Final = "observation"  # content: the result, or the error
ANSWER: Final = "answer"
APPROVAL: Final = "approval"
USAGE: Final = "usage"  # content: a model call's tokens and cost
NOTICE: Final = "notice"  # about execproof itself, such as a policy file that failed to reload
END: Final = "end"  # the writer leaves the trace
POLICY: Final = "policy"  # content: a policy set's text; belongs to no trace

ALLOW: Final = "ALLOW"
DENY: Final = "DENY"
REQUIRE_APPROVAL: Final = "REQUIRE_APPROVAL"
ALERT: Final = "ALERT"

BLOCKED: Final = 1  # the call did not run, or its result or text was withheld
IMPORTED: Final = 2  # recorded after the fact, from another system's log
JSON: Final = 4  # the content is JSON rather than plain text
FAILED: Final = 8  # the tool raised, or returned what it calls a failure
DIGEST: Final = 16  # the content is only {"sha256", "bytes"} of the real content
UNTIMED: Final = 32  # the source gave no time, so `time` is that of the import
WHOLE: Final = 64  # its writer holds the whole trace, so a second such writer is a repeated import
CRITICAL: Final = 128  # synced to disk before the tool ran; sealed and anchored without waiting

NO_HASH: Final = bytes(32)
SALT_BYTES: Final = 16
MAX_NAME_BYTES: Final = 1024
MAX_CONTENT_BYTES: Final = 64 << 20
MAX_RUN_BYTES: Final = 512 << 10  # a run ends here, unless it is a single event
MAX_TIME: Final = 9_000_000_000_000_000  # the year 2255, inside ClickHouse's DateTime64

_BODY: Final = struct.Struct(">18s16sQ")
_HEADER: Final = struct.Struct(">19s16s8sQQB32s32s")
_RUN: Final = struct.Struct(">17s32sQ?")

to_json: Final = msgspec.json.Encoder(decimal_format="number").encode
from_json: Final = msgspec.json.Decoder().decode


class Event(msgspec.Struct, array_like=True, gc=False):
    """One step of one writer. `(trace_id, writer, position)` is its identity."""

    trace_id: bytes  # 16 bytes
    writer: bytes  # 8 bytes, new each time that a process joins a trace
    position: int  # in the writer's chain, from 0
    time: int  # microseconds since 1970, by the writer's clock
    kind: str
    agent: str
    tool: str
    verdict: str  # empty where no policy stage applies
    flags: int
    salt: bytes  # empty once erased
    detail: bytes  # a JSON object or empty: what was masked, the verdict's inputs, the call's id
    content: bytes  # UTF-8
    previous: bytes = NO_HASH
    commitment: bytes = NO_HASH

    @property
    def erased(self) -> bool:
        return not self.salt

    def details(self) -> dict[str, Any]:
        found = _parse(self.detail) if self.detail else None
        return found if isinstance(found, dict) else {}

    def value(self) -> Any:
        """The content as a Python value; None once erased."""
        if self.erased:
            return None
        return _parse(self.content) if self.flags & JSON else self.content.decode(errors="replace")

    def erase(self) -> None:
        self.salt = self.detail = self.content = b""


class Run(msgspec.Struct, array_like=True, gc=False):
    """Consecutive events of one writer under one signature."""

    events: list[Event]
    key_id: str
    recovered: bool  # signed by a successor, after the writer died
    signature: bytes


def _parse(text: bytes) -> Any:
    # Any enrolled writer can sign malformed JSON. It stays evidence, and readers get it as text.
    try:
        return from_json(text)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return text.decode(errors="replace")


def commit_to_body(event: Event) -> bytes:
    detail = event.detail
    prefix = _BODY.pack(b"execproof/body/v1\0", event.salt, len(detail))
    return sha256(prefix + detail + event.content).digest()


@lru_cache(maxsize=4096)
def _pack_names(*names: str) -> bytes:
    encoded = [name.encode() for name in names]
    if max(map(len, encoded)) > MAX_NAME_BYTES:
        raise ValueError(f"the name of an agent or tool is limited to {MAX_NAME_BYTES} bytes")
    return b"".join(len(name).to_bytes(2) + name for name in encoded)


def hash_event(event: Event) -> bytes:
    """The hash of the header. It is the event's link in its chain and its leaf data in its trace."""
    header = _HEADER.pack(
        b"execproof/event/v1\0",
        event.trace_id,
        event.writer,
        event.position,
        event.time,
        event.flags,
        event.previous,
        event.commitment,
    )
    return sha256(header + _pack_names(event.kind, event.agent, event.tool, event.verdict)).digest()


def link(event: Event, previous: bytes) -> bytes:
    """Chain the event to its predecessor's hash, and return its own."""
    event.previous = previous
    event.commitment = commit_to_body(event)
    return hash_event(event)


def run_message(last_hash: bytes, first_position: int, recovered: bool) -> bytes:
    """What a run's signature covers."""
    return _RUN.pack(b"execproof/run/v1\0", last_hash, first_position, recovered)


def policy_digest(text: str) -> str:
    """The name under which decisions refer to a policy set's text."""
    return sha256(b"execproof/policy/v1\0" + text.encode()).hexdigest()


def identity_of(start: Event) -> tuple[str, str]:
    """The user's id and the session that a `start` event declares."""
    declared = start.value() if start.flags & JSON else None
    if not isinstance(declared, dict):
        return "", ""
    user = declared.get("user")
    user_id = user.get("id") if isinstance(user, dict) else None
    session = declared.get("session")
    return "" if user_id is None else str(user_id), "" if session is None else str(session)
