from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from execproof.audit.text import printable, shorten
from execproof.commands.terminal import Styled, current_store, print_styled

if TYPE_CHECKING:
    from execproof.schemas.stored import StoredEvent
    from execproof.sinks.store import Store

_WIDTH = 200


@click.command()
@click.argument("trace_id")
@click.option("--full", is_flag=True, help="Do not shorten long text.")
def show(trace_id: str, full: bool) -> None:
    """Print one trace as a timeline.

    The first six digits of TRACE_ID are enough.

    \b
    Example: execproof show 4bf92f35
    """
    with current_store() as store:
        print_trace(store, trace_id, full)


def print_trace(store: "Store", trace_id: str, full: bool = False) -> None:
    from execproof.anchoring.chains import Chains
    from execproof.audit.traces import find_trace
    from execproof.schemas.events import END, IMPORTED, START, hash_event
    from execproof.schemas.findings import to_datetime

    trace = find_trace(store, trace_id)
    rows = list(store.events_of([trace]))
    chains = Chains()
    chains.extend([row.event for row in rows], [hash_event(row.event) for row in rows])
    chains.recovered = any(row.signed and row.signed.recovered for row in rows)
    state = list(chains.faults()) or ["complete"]
    state.append("sealed" if trace.sealed >= len(rows) else "not yet sealed")
    if any(row.event.flags & IMPORTED for row in rows):
        state.append("imported")
    facts = {"agent": trace.agent, "user": trace.user_id, "session": trace.session}
    print_styled((f"trace {trace.trace_id}", "bold"), f"  {', '.join(state)}")
    known = [f"{name} {printable(value)}" for name, value in facts.items() if value]
    print_styled(("  ".join([f"{to_datetime(trace.started):%Y-%m-%d %H:%M:%S} UTC", *known]), "dim"))
    for row in rows:
        if full or row.findings or row.event.kind not in (START, END):
            print_styled(*_describe(row, full))


def _describe(row: "StoredEvent", full: bool) -> Iterator[Styled]:
    from execproof.schemas.events import ALLOW, BLOCKED, DIGEST, FAILED

    event = row.event
    yield f"{row.seq:>4} {(event.time - row.started) / 1e6:>+9.3f}s ", "dim"
    yield f"{printable(event.kind):<12}", "cyan"
    if event.tool:
        yield f"{printable(event.tool)} ", "bold"
    if event.verdict:
        yield f"{printable(event.verdict)} ", "green" if event.verdict == ALLOW else "bold red"
    for flag, name in ((BLOCKED, "blocked"), (FAILED, "failed"), (DIGEST, "digest only")):
        if event.flags & flag:
            yield f"({name}) ", "yellow"
    content = "(erased)" if event.erased else event.content.decode(errors="replace")
    yield printable(content if full else shorten(content, _WIDTH))
    for finding in row.findings:
        yield f"\n{'':>28}! " + printable(f"{finding.policy_id}: {finding.reason}"), "red"
