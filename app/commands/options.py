"""What several commands' lines have in common."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, TypeVar

import click

from execproof.schemas.errors import InputError, suggest

Decorated = TypeVar("Decorated", bound=Callable[..., Any])

FILE = click.Path(path_type=Path, dir_okay=False)
FOLDER = click.Path(path_type=Path, file_okay=False)
PATH = click.Path(path_type=Path, readable=False)  # left to the command, since a hook picks its exit code
_PEM = click.Path(path_type=Path, exists=True, dir_okay=False)


class Commands(click.Group):
    """Lists its commands in the order given, each with its whole first paragraph."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in self.commands and not (ctx.resilient_parsing or args[0].startswith("-")):
            ctx.fail(f"unknown command {args[0]!r}; {suggest(args[0], self.commands)}")
        return super().resolve_command(ctx, args)

    def heading_of(self, name: str) -> str:
        return "Commands"

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for name, command in self.commands.items():
            if name != command.name:  # a second name
                continue
            summary = (command.help or "").partition("\n\n")[0]
            sections.setdefault(self.heading_of(name), []).append((name.ljust(9), summary))
        for heading, rows in sections.items():
            with formatter.section(heading):
                formatter.write_dl(rows)


def micros(option: str, text: str, days_to_add: int = 0) -> int:
    """A day or time, since 1970. A day alone stands for its start, plus `days_to_add`."""
    from execproof.schemas.events import MAX_TIME
    from execproof.schemas.findings import to_micros

    try:
        moment = datetime.fromisoformat(text.strip().upper())
        if len(text.strip()) <= len("2030-01-31"):
            moment += timedelta(days_to_add)
    except (ValueError, OverflowError):
        raise InputError(
            f"{option}: {text!r} is not a day or time like 2030-01-31 or 2030-01-31T09:30+01:00"
        ) from None
    return min(max(to_micros(moment if moment.tzinfo else moment.replace(tzinfo=UTC)), 0), MAX_TIME)


def choice(*choices: str) -> click.Choice[str]:
    return click.Choice(choices, case_sensitive=False)


def form(*choices: str, help: str = "How to print it.") -> Callable[[Decorated], Decorated]:
    return click.option("--format", "form", type=choice(*choices), default=choices[0], help=help)


def listening(port: int) -> Callable[[Decorated], Decorated]:
    options = [
        click.option(
            "--port", type=click.IntRange(0, 65535), metavar="N", default=port, help="0 takes a free one."
        ),
        click.option("--host", default="127.0.0.1", metavar="ADDRESS", help="The address to listen on."),
        click.option("--tls-cert", type=_PEM, help="A PEM certificate chain, to serve HTTPS."),
        click.option("--tls-key", type=_PEM, help="Its key, if in another file."),
    ]

    def decorate(command: Decorated) -> Decorated:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
out = click.option("--out", type=FILE, help="The file to write. Default: standard output.")
policies = click.option(
    "--policies", type=PATH, help="A policy file or folder. Default: the setting `policies`."
)
policy_set = click.option(
    "--policy-set", metavar="NAME", help="Which set, if --policies is a folder of several."
)
record_only = click.option(
    "--record-only", is_flag=True, help="Use no policies: allow and record every call."
)
