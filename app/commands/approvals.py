import getpass
from typing import TYPE_CHECKING, Annotated

import typer

from execproof.audit.text import printable

if TYPE_CHECKING:
    from execproof.policies.approvals import Approvals

app = typer.Typer(no_args_is_help=True, help="Answer the calls that wait for a person.")

Id = Annotated[str, typer.Argument(metavar="ID", help="As `approvals list` shows it.")]
Approver = Annotated[
    str | None, typer.Option("--as", "--by", help="Who answers; by default your login name.")
]
Note = Annotated[str, typer.Option(help="Why; it becomes part of the evidence.")]


def _queue() -> "Approvals":
    from execproof.policies.approvals import Approvals
    from execproof.policies.state import open_state
    from execproof.schemas.settings import load_settings

    return Approvals(open_state(load_settings()))


@app.command("list")
def list_(
    everything: Annotated[bool, typer.Option("--all", help="Answered and expired ones too.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """List the calls that wait, oldest first, with their whole arguments.

    Example: execproof approvals list
    """
    from execproof.commands.terminal import print_table
    from execproof.schemas.events import to_json
    from execproof.schemas.findings import to_datetime

    found = _queue().all() if everything else _queue().pending()
    if as_json:
        print(to_json([approval.summary() for approval in found]).decode())
    elif not found:
        print("No call is waiting.")
    else:
        rows = (
            (
                *(a.id, a.status, a.tool, to_json(a.params).decode(), a.agent, a.user_id),
                *(" ".join(a.policy_ids), f"{to_datetime(a.deadline):%Y-%m-%d %H:%M:%S}", a.approver),
            )
            for a in found
        )
        print_table(
            ["id", "status", "tool", "params", "agent", "user", "policies", "until (UTC)", "by"], rows
        )


@app.command()
def approve(approval_id: Id, approver: Approver = None, note: Note = "") -> None:
    """Let one call run, once, with exactly the arguments listed.

    Example: execproof approvals approve 3f9c2a7e5b1d4c80 --as risk-desk
    """
    approval = _queue().approve(approval_id, getpass.getuser() if approver is None else approver, note)
    print(printable(f"{approval.approver} approved {approval.id}: {approval.tool}"))


@app.command()
def reject(approval_id: Id, approver: Approver = None, note: Note = "") -> None:
    """Deny a call that waits.

    Example: execproof approvals reject 3f9c2a7e5b1d4c80 --note "The account has open orders"
    """
    approval = _queue().reject(approval_id, getpass.getuser() if approver is None else approver, note)
    print(printable(f"{approval.approver} rejected {approval.id}: {approval.tool}"))
