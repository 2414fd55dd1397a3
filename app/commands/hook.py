"""`execproof hook`: commands that a coding agent runs around its tool calls."""

import getpass
import json
import shlex
import signal
import sys
from pathlib import Path
from typing import Any

import click

from execproof.commands import options
from execproof.commands.guarding import chosen_guard
from execproof.schemas.errors import ExecproofError, InputError

app = options.Commands("hook", help="Guard and record Claude Code through its hooks.")

BLOCK = 2  # any other failing exit code lets the tool run
MAX_INPUT_BYTES = 64 << 20
_EVENTS = ("UserPromptSubmit", "PreToolUse", "PostToolUse", "PostToolUseFailure", "Stop", "SessionEnd")
_GATES = _EVENTS[:2]

_agent_option = click.option(
    "--agent", metavar="NAME", default="claude-code", help="The agent's name in policies and evidence."
)
_user_option = click.option("--user", metavar="ID", help="The user's id. Default: the login name.")


@app.command("claude-code")
@options.policies
@options.record_only
@_agent_option
@_user_option
@click.option("--home", type=options.PATH, metavar="DIRECTORY", help="Default: the setting `home`.")
def claude_code(
    policies: Path | None, record_only: bool, agent: str, user: str | None, home: Path | None
) -> None:
    """Answer the hook event on stdin. If anything fails, the tool does not run.

    \b
    Example: execproof hook claude-code --policies coding.yaml < event.json
    """
    given: Any = None
    try:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so a waiting approval is withdrawn
        text = sys.stdin.buffer.read(MAX_INPUT_BYTES + 1)
        if len(text) > MAX_INPUT_BYTES:
            raise InputError(f"the hook's input is over {MAX_INPUT_BYTES} bytes")
        given = json.loads(text)
        from execproof.producers.adapters.claude_code import Hook, read_input

        event = read_input(given)
        guard = chosen_guard(policies, record_only, agent, home)
        reply = Hook(guard, event, user or getpass.getuser()).answer()
    except BaseException as error:
        reply = _fail_closed(given if isinstance(given, dict) else {}, error)
    print(json.dumps(reply))


def _fail_closed(given: dict[str, Any], error: BaseException) -> dict[str, Any]:
    from execproof.audit.text import printable

    cause = str(error) if isinstance(error, ExecproofError) else f"{type(error).__name__}: {error}"
    message, event = f"execproof could not check this: {printable(cause)}", given.get("hook_event_name")
    print(message, file=sys.stderr)
    if event == "PostToolUse":  # the tool has run, and an exit code would not hide its result
        from execproof.producers.adapters.claude_code import withhold

        return withhold(str(given.get("tool_name")), given.get("tool_response"), message)
    if event == "PostToolUseFailure":
        from execproof.producers.adapters.claude_code import stop

        return stop(message)
    sys.exit(3 if event in ("Stop", "SessionEnd") else BLOCK)  # blocking Stop means "go on"


@app.command("settings")
@options.policies
@options.record_only
@_agent_option
@_user_option
def print_settings(policies: Path | None, record_only: bool, agent: str, user: str | None) -> None:
    """Check the policies, and print the hooks for Claude Code's settings.json.

    \b
    Example: execproof hook settings --policies coding.yaml > .claude/settings.local.json
    """
    settings = chosen_guard(policies, record_only, agent).settings
    # Everything is absolute, so the folder that Claude works in cannot choose other settings or code.
    words = [sys.executable, "-P", "-m", "execproof", "hook", "claude-code", "--agent", agent]
    words += ["--record-only"] if record_only else ["--policies", str(settings.policies)]
    words += ["--home", str(settings.home), *(["--user", user] if user else [])]
    command = f"cd {shlex.quote(str(Path.cwd()))} && {shlex.join(words)}"
    hooks = {}
    for event in _EVENTS:
        hook: dict[str, Any] = {"type": "command", "command": command, "timeout": 60}
        if event in _GATES:
            timeout = int(settings.approval_seconds) + 60
            hook |= {"command": f"{command} || exit {BLOCK}", "timeout": timeout, "onFailure": "block"}
        hooks[event] = [{"hooks": [hook]}]
    print(json.dumps({"hooks": hooks}, indent=2))
