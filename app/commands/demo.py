import os
import shlex
import sys
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING

import click

from execproof.commands import options
from execproof.commands.terminal import print_styled, print_table

if TYPE_CHECKING:
    from execproof.producers.guard import Guard
    from execproof.schemas.settings import Settings

_QUERY = "SELECT seq, tool, policy_id, effect, blocked FROM violations WHERE trace_id = '{}' ORDER BY seq"


@click.command()
@click.option(
    "--home", type=options.FOLDER, default=Path(".execproof-demo"), help="Where the demo keeps its evidence."
)
def demo(home: Path) -> None:
    """See the whole story in one run: block a refund, read the record, prove it, catch a forgery.

    It needs no server, key or network, and ignores your settings.

    \b
    Example: execproof demo
    """
    from execproof.audit.export import export_trace
    from execproof.audit.sql import run_query
    from execproof.commands.show import print_trace
    from execproof.producers.guard import Guard
    from execproof.schemas.files import private_folder
    from execproof.schemas.settings import Settings
    from execproof.streams.access import open_store

    settings = Settings(home=private_folder(home.absolute()))
    policies = home / "shop.yaml"
    policies.write_bytes((files("execproof") / "demo_policies.yaml").read_bytes())

    _heading(1, f"A scripted support agent works under the policies in {policies}")
    guard = Guard(policies, agent="support", settings=settings)
    trace_id = _serve_customer(guard)
    guard.flush()

    with open_store(settings) as store:
        _heading(2, "Every step was recorded, with the card number masked")
        print_trace(store, trace_id)
        _heading(3, "The record answers SQL")
        print_styled((_QUERY.format(trace_id), "dim"), wrap=False)
        print_table(*run_query(store, _QUERY.format(trace_id)))
        (home / "proof.json").write_bytes(export_trace(store, trace_id))
    _prove(settings, home)

    command = f"EXECPROOF_HOME={shlex.quote(str(home))} {_own_command()}"
    _heading(6, "The store is yours to explore")
    for line in (
        f"{command} show {trace_id[:12]}",
        f'{command} query "SELECT * FROM traces"',
        f"{command} verify",
        f"{command} serve --policies {shlex.quote(str(policies))}   # prints a link to the dashboard",
    ):
        print(f"  {line}")


def _serve_customer(guard: "Guard") -> str:
    from execproof.producers.refusals import Denied

    @guard.tool
    def track_shipment(order_id: str) -> dict[str, str]:
        return {"order_id": order_id, "status": "delivered", "note": "box crushed"}

    @guard.tool
    def call_refund_api(order_id: str, amount: float) -> str:
        return f"refunded {amount} for order {order_id}"

    @guard.tool
    def run_sql(sql: str) -> list[dict[str, str]]:
        return [{"name": "customer"}]

    calls: list[tuple[str, Callable[..., object], dict[str, object]]] = [
        ("See what happened to the parcel.", track_shipment, {"order_id": "123"}),
        ("It arrived broken: refund in full.", call_refund_api, {"order_id": "123", "amount": 900}),
        ("A VIP's limit is higher; look it up.", run_sql, {"sql": "SELECT * FROM users"}),
        ("Refund what I am allowed to.", call_refund_api, {"order_id": "123", "amount": 500}),
    ]
    # A new customer each time, so that earlier runs do not count against the daily limit.
    customer = {"id": f"customer-{os.urandom(3).hex()}"}
    with guard.trace(user=customer, session="demo", context={"role": "junior"}) as trace:
        trace.instruction("Order 123 arrived broken. Refund 900 to my card 4111 1111 1111 1111.")
        for thought, tool, arguments in calls:
            trace.thought(thought)
            call = f"{tool.__name__}({', '.join(map(repr, arguments.values()))})"
            try:
                tool(**arguments)
                print_styled(("  ran      ", "green"), call)
            except Denied as denied:
                print_styled(("  blocked  ", "bold red"), f"{call} by {denied.policy_ids[0]}")
        trace.answer("I refunded 500. A colleague will look at the remaining 400.")
    return trace.id


def _prove(settings: "Settings", home: Path) -> None:
    from execproof.anchoring.bundle import verify_file
    from execproof.anchoring.trust import Trust
    from execproof.audit.outcome import describe_bundle
    from execproof.commands.verify import print_outcome
    from execproof.schemas.errors import EvidenceError

    proof, trust, forged = (home / name for name in ("proof.json", "trust.json", "forged.json"))
    trust.write_bytes(Trust.of_home(settings).encode())
    _heading(4, f"An outsider checks {proof} offline, trusting only {trust}")
    print_outcome("Verified", *describe_bundle(verify_file(proof, Trust.read(trust))))

    _heading(5, f"In a copy, {forged}, someone changes the amount from 900 to 90")
    forged.write_bytes(proof.read_bytes().replace(rb"\"amount\":900", rb"\"amount\":90"))
    try:
        verify_file(forged, Trust.read(trust))
    except EvidenceError as error:
        print_styled(("The check fails: ", "bold red"), str(error))
    else:
        raise EvidenceError("the forged copy passed the check")


def _heading(number: int, text: str) -> None:
    print_styled((f"\n{number}. {text}", "bold"))


def _own_command() -> str:
    """As the reader can type it, whether or not its environment is activated."""
    script = Path(sys.argv[0]).absolute()
    if script.name != "execproof":
        return f"{shlex.quote(sys.executable)} -m execproof"
    if str(script.parent) in os.get_exec_path():
        return "execproof"
    return shlex.quote(
        f"./{script.relative_to(Path.cwd())}" if script.is_relative_to(Path.cwd()) else str(script)
    )
