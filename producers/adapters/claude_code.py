"""Answering Claude Code's hooks. Each event is a new process, and a session is one trace.

Between processes, the home's `hooks` folder keeps each session's latest prompt, masked, and a ticket
for each call that is running.
"""

import time
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

import msgspec

from execproof.producers.adapters.suspended import SuspendedCall, Ticket
from execproof.producers.call import Call
from execproof.producers.capture import capture
from execproof.producers.guard import Guard
from execproof.producers.masking import mask
from execproof.producers.refusals import Denied
from execproof.producers.trace import Trace
from execproof.schemas.errors import InputError
from execproof.schemas.events import to_json
from execproof.schemas.files import private_folder, write_whole

VERSION = 1
KEEP_SECONDS = 86_400  # for what a session that never ended left behind
_SHAPE_KEYS = ("type", "mode", "status")

Reply = dict[str, Any]


class HookInput(msgspec.Struct):
    hook_event_name: str
    session_id: str
    cwd: str | None = None
    permission_mode: str | None = None
    agent_type: str | None = None
    tool_name: str = ""
    tool_input: dict[str, Any] | None = None
    tool_use_id: str = ""
    tool_response: Any = None
    error: str = ""
    prompt: str = ""
    last_assistant_message: str | None = None
    stop_hook_active: bool = False


class ToolError(Exception):
    """A failure of which Claude Code gives only the text."""


class _Kept(msgspec.Struct):
    version: int
    prompt: str | None = None
    ticket: Ticket | None = None


def read_input(given: Any) -> HookInput:
    try:
        event = msgspec.convert(given, HookInput)
    except msgspec.ValidationError as error:
        raise InputError(f"the hook's input: {error}") from None
    if not event.session_id:
        raise InputError("the hook's input has an empty session_id")
    if "ToolUse" in event.hook_event_name and not (event.tool_name and event.tool_input is not None):
        raise InputError(f"the input of {event.hook_event_name} needs tool_name and tool_input")
    return event


def _digest(text: str) -> str:
    return sha256(b"execproof/claude-code/v1\0" + text.encode(errors="replace")).hexdigest()[:32]


class Hook:
    def __init__(self, guard: Guard, event: HookInput, user: str) -> None:
        self._guard, self._event, self._user = guard, event, user
        self._trace_id = _digest(event.session_id)
        self._folder = private_folder(guard.settings.home / "hooks")
        self._prompt_file = self._folder / f"{self._trace_id}.prompt"
        self._ticket_file = self._folder / f"{self._trace_id}.{_digest(event.tool_use_id)}"

    def answer(self) -> Reply:
        """The JSON to print. It never says "allow", which would skip Claude Code's own permission prompt."""
        handlers = {
            "UserPromptSubmit": self._prompt,
            "PreToolUse": self._before,
            "PostToolUse": self._after,
            "PostToolUseFailure": self._after,
            "Stop": self._stop,
            "SessionEnd": self._end,
        }
        return handlers.get(self._event.hook_event_name, dict)()

    def _trace(self) -> Trace:
        event, kept = self._event, _load(self._prompt_file)
        known = {"cwd": event.cwd, "permission_mode": event.permission_mode, "agent_type": event.agent_type}
        context = {name: value for name, value in known.items() if value is not None}
        asked = kept.prompt if kept else None
        return self._guard.trace(
            self._user, event.session_id, context, trace_id=self._trace_id, instruction=asked
        )

    def _prompt(self) -> Reply:
        self._sweep(session_ended=False)
        try:
            self._trace().instruction(self._event.prompt)
        except Denied as denied:
            return {"decision": "block", "reason": str(denied)}
        masked = mask(capture(self._event.prompt))[0].decode()
        write_whole(self._prompt_file, to_json(_Kept(VERSION, prompt=masked)))
        return {}

    def _begin(self) -> Call:
        event = self._event
        params = event.tool_input or {}
        return self._guard.begin(event.tool_name, params, trace=self._trace(), call_id=event.tool_use_id)

    def _before(self) -> Reply:
        self._abandon(self._ticket_file)  # a deferred call comes again under the same id
        try:
            ticket = SuspendedCall.ticket(self._begin())
        except Denied as denied:
            verdict = {"permissionDecision": "deny", "permissionDecisionReason": str(denied)}
            return {"hookSpecificOutput": {"hookEventName": "PreToolUse"} | verdict}
        write_whole(self._ticket_file, to_json(_Kept(VERSION, ticket=ticket)))
        return {}

    def _after(self) -> Reply:
        event, ticket = self._event, _claim(self._ticket_file)
        returned = event.hook_event_name == "PostToolUse"
        try:
            # With no ticket the call was never decided, so it is decided now, for its result's sake.
            call = SuspendedCall.redeem(ticket, self._trace(), event.tool_input) if ticket else self._begin()
            if returned:
                call.finish(event.tool_response)
            else:  # not as `told`, or a policy on a result's shape would stop the turn at every failure
                call.raised(ToolError(event.error))
        except Denied as denied:
            return (
                withhold(event.tool_name, event.tool_response, str(denied)) if returned else stop(str(denied))
            )
        return {}

    def _stop(self) -> Reply:
        try:
            if self._event.last_assistant_message:
                self._trace().answer(self._event.last_assistant_message)
        except Denied as denied:
            if not self._event.stop_hook_active:  # else asking again could go on for ever
                return {"decision": "block", "reason": str(denied)}
        return {}

    def _end(self) -> Reply:
        self._sweep(session_ended=True)
        return {}

    def _sweep(self, session_ended: bool) -> None:
        oldest = time.time() - KEEP_SECONDS
        for file in self._folder.glob("[0-9a-f]*"):
            with suppress(FileNotFoundError):
                if (session_ended and file.stem == self._trace_id) or file.stat().st_mtime < oldest:
                    self._abandon(file)

    def _abandon(self, file: Path) -> None:
        """End the chain of a call that never reported, as when the user refused it at the prompt."""
        if ticket := _claim(file):
            SuspendedCall.redeem(ticket, self._guard.trace(trace_id=ticket.trace_id), {}).release()


def withhold(tool: str, response: Any, reason: str) -> Reply:
    """Claude Code keeps a built-in tool's output unless the replacement has the same shape."""
    is_mcp = tool.startswith("mcp__")
    replacement = [{"type": "text", "text": reason}] if is_mcp else _blank(response, reason)
    output = {"hookEventName": "PostToolUse", "updatedToolOutput": replacement}
    reply: Reply = {"decision": "block", "reason": reason, "hookSpecificOutput": output}
    # Only Bash's shape is documented. For the others, the turn also stops before the model is asked again.
    return reply if is_mcp or tool == "Bash" else reply | stop(reason)


def stop(reason: str) -> Reply:
    return {"continue": False, "stopReason": reason}


def _blank(value: Any, text: str = "") -> Any:
    if isinstance(value, dict):
        return {
            key: item if key in _SHAPE_KEYS and _is_tag(item) else _blank(item, text)
            for key, item in value.items()
        }
    if isinstance(value, str):
        return text
    return value if value is None or isinstance(value, bool) else type(value)()


def _is_tag(value: Any) -> bool:
    return isinstance(value, str) and len(value) <= 32 and value.replace("_", "").isalpha()


def _load(file: Path) -> _Kept | None:
    try:
        kept = msgspec.json.decode(file.read_bytes(), type=_Kept)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError as error:
        raise InputError(f"{file}: {error}; it is safe to remove") from None
    if kept.version != VERSION:
        raise InputError(f"{file} has format version {kept.version}; this release reads {VERSION}")
    return kept


def _claim(file: Path) -> Ticket | None:
    """Of racing processes, only the one that removes the file has the ticket."""
    kept = _load(file)
    try:
        file.unlink()
    except FileNotFoundError:
        return None
    return kept.ticket if kept else None
