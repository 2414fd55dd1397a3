import getpass
from typing import TYPE_CHECKING

import click

from execproof.audit.text import printable
from execproof.commands import options

if TYPE_CHECKING:
    from execproof.policies.approvals import Approvals

app = options.Commands("approvals", help="Answer the calls that wait for a person.")

_approver_option = click.option(
    "--as", "--by", "approver", metavar="NAME", help="Who answers; by default your login name."
)
_note_option = click.option(
    "--note", default="", show_default=False, help="Why; it becomes part of the evidence."
)


def _queue() -> "Approvals":
    from execproof.policies.approvals import Approvals
    from execproof.policies.state import open_state
    from execproof.schemas.settings import load_settings

    return Approvals(open_state(load_settings()))


@app.command("list")
@click.option("--all", "everything", is_flag=True, help="Answered and expired ones too.")
@options.as_json
def list_(everything: bool, as_json: bool) -> None:
    """List the calls that wait, oldest first, with their whole arguments.

    \b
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
@click.argument("approval_id", metavar="ID")
@_approver_option
@_note_option
def approve(approval_id: str, approver: str | None, note: str) -> None:
    """Let one call run, once, with exactly the arguments listed.

    `approvals list` shows the ID.

    \b
    Example: execproof approvals approve 3f9c2a7e5b1d4c80 --as risk-desk
    """
    approval = _queue().approve(approval_id, getpass.getuser() if approver is None else approver, note)
    print(printable(f"{approval.approver} approved {approval.id}: {approval.tool}"))


@app.command()
@click.argument("approval_id", metavar="ID")
@_approver_option
@_note_option
def reject(approval_id: str, approver: str | None, note: str) -> None:
    """Deny a call that waits.

    `approvals list` shows the ID.

    \b
    Example: execproof approvals reject 3f9c2a7e5b1d4c80 --note "The account has open orders"
    """
    approval = _queue().reject(approval_id, getpass.getuser() if approver is None else approver, note)
    print(printable(f"{approval.approver} rejected {approval.id}: {approval.tool}"))
