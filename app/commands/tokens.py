import sys
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from execproof.schemas.tokens import Tokens

app = typer.Typer(no_args_is_help=True, help="Give people and agents access to the dashboard and gateway.")


def _tokens() -> "Tokens":
    from execproof.schemas.settings import load_settings
    from execproof.schemas.tokens import Tokens

    return Tokens(load_settings().home)


@app.command()
def create(
    name: Annotated[str, typer.Argument(help="The person or agent. Their acts are recorded under it.")],
    role: Annotated[
        list[str] | None,
        typer.Option(help="viewer (the default), approver, editor or agent. Repeat it for several."),
    ] = None,
    days: Annotated[float | None, typer.Option(help="Expire after this many days.")] = None,
) -> None:
    """Print a new token. It is shown this once; the home keeps only its hash.

    Example: execproof tokens create risk-desk --role approver --days 90
    """
    print(_tokens().create(name, role or ["viewer"], days))
    print("Keep this token: it cannot be shown again.", file=sys.stderr)


@app.command("list")
def list_() -> None:
    """List the tokens' names and roles.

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
def revoke(name: Annotated[str, typer.Argument(help="As `tokens list` shows it.")]) -> None:
    """End a token at once, with any browser session that it opened.

    Example: execproof tokens revoke risk-desk
    """
    print(f"Revoked {_tokens().revoke(name).name}.")
