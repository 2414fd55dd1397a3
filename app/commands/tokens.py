import sys
from typing import TYPE_CHECKING

import click

from execproof.commands import options

if TYPE_CHECKING:
    from execproof.schemas.tokens import Tokens

app = options.Commands("tokens", help="Give people and agents access to the dashboard and gateway.")


def _tokens() -> "Tokens":
    from execproof.schemas.settings import load_settings
    from execproof.schemas.tokens import Tokens

    return Tokens(load_settings().home)


@app.command()
@click.argument("name")
@click.option(
    "--role",
    metavar="ROLE",
    multiple=True,
    help="viewer (the default), approver, editor or agent. Repeat it for several.",
)
@click.option("--days", type=float, metavar="N", help="Expire after this many days.")
def create(name: str, role: tuple[str, ...], days: float | None) -> None:
    """Print a new token. It is shown this once; the home keeps only its hash.

    NAME is the person or agent. Their acts are recorded under it.

    \b
    Example: execproof tokens create risk-desk --role approver --days 90
    """
    print(_tokens().create(name, list(role) or ["viewer"], days))
    print("Keep this token: it cannot be shown again.", file=sys.stderr)


@app.command("list")
def list_() -> None:
    """List the tokens' names and roles.

    \b
    Example: execproof tokens list
    """
    from execproof.commands.terminal import print_table
    from execproof.schemas.findings import to_datetime

    def moment(micros: int) -> str:
        return f"{to_datetime(micros):%Y-%m-%d %H:%M}" if micros else "never"

    rows = [
        (t.name, " ".join(t.roles), moment(t.created), "expired" if t.expired else moment(t.expires))
        for t in _tokens().all()
    ]
    if rows:
        print_table(["name", "roles", "created (UTC)", "expires (UTC)"], rows)
    else:
        print("There are no tokens.")


@app.command()
@click.argument("name")
def revoke(name: str) -> None:
    """End a token at once, with any browser session that it opened.

    \b
    Example: execproof tokens revoke risk-desk
    """
    print(f"Revoked {_tokens().revoke(name).name}.")
