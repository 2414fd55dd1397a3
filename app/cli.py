"""The `execproof` command."""

import logging
import os
import sys
from importlib import import_module
from typing import Annotated

import typer

from execproof.schemas.errors import ExecproofError, InputError

# name: (module in execproof.commands, its function or typer group, heading in --help)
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

_EXTRAS = {
    "server": (
        "aiokafka",
        "chdb",
        "clickhouse_connect",
        "faust",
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


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print("execproof", version("execproof"))
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Stop an AI agent's forbidden tool calls, record every step, and prove the record.

    Exit codes: 0 fine, 1 the evidence or a policy test fails, 2 bad usage or input, 3 could not check.
    """


def build(only: str | None = None) -> typer.Typer:
    """With `only`, no other command's module is loaded."""
    app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, callback=_root)
    for name in [only] if only in COMMANDS else COMMANDS:
        module, attribute, heading = COMMANDS[name]
        command = getattr(import_module(f"execproof.commands.{module}"), attribute)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name, rich_help_panel=heading)
        else:
            app.command(name, rich_help_panel=heading)(command)
    return app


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
    logging.basicConfig(format="execproof: %(message)s")
    try:
        build(sys.argv[1] if len(sys.argv) > 1 else None)(prog_name="execproof")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception as error:
        from execproof.audit.text import printable

        if known := _explain(error):
            print("execproof:", printable(str(known), keep_lines=True), file=sys.stderr)
            sys.exit(known.exit_code)
        # Python's own exit code, 1, would say that the evidence fails.
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(3)
