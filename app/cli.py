"""The `execproof` command."""

import logging
import os
import signal
import sys
from importlib import import_module
from io import TextIOWrapper
from typing import Any

import click

from execproof.commands.completion import install_completion, show_completion
from execproof.commands.options import Commands
from execproof.schemas.errors import ExecproofError, InputError

# name: (module in execproof.commands, its command or group, heading in --help)
COMMANDS = {
    "demo": ("demo", "demo", "Start"),
    "import": ("importing", "import_", "Start"),
    "query": ("query", "query", "Read"),
    "show": ("show", "show", "Read"),
    "watch": ("watch", "watch", "Read"),
    "serve": ("serve", "serve", "Read"),
    "verify": ("verify", "verify", "Prove"),
    "export": ("export", "export", "Prove"),
    "report": ("report", "report", "Prove"),
    "trust": ("trust", "trust", "Prove"),
    "anchor": ("anchor", "app", "Prove"),
    "policy": ("policy", "app", "Govern"),
    "approvals": ("approvals", "app", "Govern"),
    "anomaly": ("anomaly", "app", "Govern"),
    "erase": ("erase", "erase", "Govern"),
    "gateway": ("gateway", "app", "Connect"),
    "hook": ("hook", "app", "Connect"),
    "tokens": ("tokens", "app", "Connect"),
    "worker": ("worker", "worker", "Operate"),
    "status": ("status", "status", "Operate"),
    "keys": ("keys", "app", "Operate"),
    "ship": ("ship", "ship", "Operate"),
    "rejected": ("rejected", "app", "Operate"),
    "rebuild": ("rebuild", "rebuild", "Operate"),
}

_AT_ONCE: dict[str, Any] = {"is_flag": True, "is_eager": True, "expose_value": False}

_EXTRAS = {
    "server": (
        "aiokafka",
        "chdb",
        "clickhouse_connect",
        "faust",
        "numpy",
        "prometheus_client",
        "ruamel",
        "scipy",
        "standardwebhooks",
    ),
    "gateway": ("aiohttp", "cachetools", "fastapi", "google", "opentelemetry", "starlette", "uvicorn"),
    "redis": ("redis",),
    "ethereum": ("eth_account", "web3"),
    "s3": ("boto3", "botocore"),
}


class _Root(Commands):
    def heading_of(self, name: str) -> str:
        return COMMANDS[name][2]

    def invoke(self, ctx: click.Context) -> Any:
        """click would exit with 1 for each of these, which says that the evidence fails."""
        try:
            try:
                return super().invoke(ctx)
            finally:
                print(end="", flush=True)
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
            sys.exit(128 + signal.SIGPIPE)
        except EOFError as error:
            raise InputError(f"the input ends too soon: {error}") from None


def build(only: str | None = None) -> click.Group:
    """With `only`, no other command's module is loaded."""

    @click.group(
        "execproof",
        cls=_Root,
        context_settings={
            "show_default": True,
            "max_content_width": 110,
            "help_option_names": ["-h", "--help"],
        },
        epilog="Exit codes: 0 fine, 1 the evidence or a policy test fails, 2 bad usage or input, "
        "3 could not check.",
    )
    @click.version_option(
        package_name="execproof", message="execproof %(version)s", help="Print the version."
    )
    @click.option(
        "--install-completion",
        callback=install_completion,
        help="Add completion to bash, zsh or fish.",
        **_AT_ONCE,
    )
    @click.option("--show-completion", callback=show_completion, help="Print its script instead.", **_AT_ONCE)
    def root() -> None:
        """Stop an AI agent's forbidden tool calls, record every step, and prove the record.

        `execproof demo` shows it all. Each command's --help has an example.
        """

    for name in [only] if only in COMMANDS else COMMANDS:
        module, attribute, _ = COMMANDS[name]
        root.add_command(getattr(import_module(f"execproof.commands.{module}"), attribute))
    return root


def _explain(error: Exception) -> ExecproofError | None:
    if isinstance(error, ExecproofError):
        return error
    if isinstance(error, ModuleNotFoundError):
        package = (error.name or "").partition(".")[0]
        for extra, packages in _EXTRAS.items():
            if package in packages:
                return InputError(
                    f"this needs the extra '{extra}'; in a checkout, run: pip install '.[{extra}]'"
                )
    if isinstance(error, OSError) and error.filename:
        return InputError(f"{error.filename}: {error.strerror}")
    return None


def main() -> None:
    if isinstance(sys.stdout, TextIOWrapper):  # recorded text is in any script, whatever the locale
        sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)
    logging.basicConfig(format="execproof: %(message)s")
    try:
        build(sys.argv[1] if len(sys.argv) > 1 else None)(prog_name="execproof")
    except Exception as error:
        from execproof.audit.text import printable

        if known := _explain(error):
            print("execproof:", printable(str(known), keep_lines=True), file=sys.stderr)
            sys.exit(known.exit_code)
        # Python's own exit code, 1, would say that the evidence fails.
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(3)
