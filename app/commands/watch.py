"""`execproof watch`."""

import re
import sys
import threading
from datetime import timedelta
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

import click

from execproof.audit.text import printable
from execproof.commands import options
from execproof.commands.terminal import print_styled
from execproof.schemas.errors import InputError

if TYPE_CHECKING:
    from execproof.schemas.findings import Violation

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


@click.command()
@click.option(
    "--policy", metavar="PATTERN", default="*", help="Only these policy ids; * stands for any text."
)
@click.option("--agent", metavar="PATTERN", default="*", help="Only these agents; * stands for any text.")
@click.option("--since", metavar="AGE", help="Begin this long ago, as in 90s, 15m, 2h or 7d. Default: now.")
@click.option("--group", metavar="NAME", help="Go on where this consumer group stopped.")
@click.option(
    "--follow/--no-follow", default=True, help="Wait for more, or print those found so far and end."
)
@click.option("--limit", type=click.IntRange(min=1), metavar="N", help="End after this many.")
@options.form("text", "json", help="json is one object a line.")
def watch(
    policy: str, agent: str, since: str | None, group: str | None, follow: bool, limit: int | None, form: str
) -> None:
    """Print violations as they happen, until Ctrl-C.

    \b
    Example: execproof watch --policy 'refund_*' --since 1h
    """
    from execproof.commands.signals import stop_on_signal
    from execproof.streams.subscriber import violations

    stop = stop_on_signal()
    with violations(group, since=_age(since) if since else None, follow=follow) as subscription:

        def close_when_asked() -> None:
            stop.wait()
            subscription.close()

        threading.Thread(target=close_when_asked, daemon=True).start()
        if follow:
            print("Watching for violations. Ctrl-C stops.", file=sys.stderr, flush=True)
        printed = 0
        for violation in subscription:
            if fnmatchcase(violation.policy_id, policy) and fnmatchcase(violation.agent, agent):
                _print(violation, form)
                printed += 1
                if printed == limit:
                    subscription.commit()
                    break


def _age(text: str) -> timedelta:
    found = re.fullmatch(r"(\d{1,5}) ?([smhd])", text.strip().lower())
    if not found:
        raise InputError(f"--since is a time such as 90s, 15m, 2h or 7d, not {text!r}")
    return timedelta(seconds=int(found[1]) * _UNITS[found[2]])


def _print(violation: "Violation", form: str) -> None:
    if form == "json":
        import json

        import msgspec

        print(json.dumps(msgspec.to_builtins(violation)), flush=True)
        return
    facts = {"tool": violation.tool, "agent": violation.agent, "user": violation.user_id}
    print_styled(
        (f"{violation.time:%Y-%m-%d %H:%M:%S}Z ", "dim"),
        ("blocked " if violation.blocked else "flagged ", "bold red" if violation.blocked else "bold yellow"),
        (printable(violation.policy_id), "bold"),
        *(f"  {name} {printable(value)}" for name, value in facts.items() if value),
        (f"  trace {violation.trace_id}  ", "dim"),
        printable(violation.reason),
    )
