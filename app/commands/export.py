import logging
import re
from pathlib import Path
from typing import TYPE_CHECKING

import click

from execproof.commands import options
from execproof.commands.terminal import current_store, write_out
from execproof.schemas.errors import InputError

if TYPE_CHECKING:
    from execproof.anchoring.evidence import Evidence
    from execproof.sinks.store import Store

start_option = click.option(
    "--from", "start", metavar="TIME", help="A period's first day or time; UTC by default."
)
end_option = click.option(
    "--to", "end", metavar="TIME", help="Its last day, or the time when it ends; default now."
)
only_option = click.option(
    "--events", "only", metavar="LIST", help="Disclose only these events, as in 0,3-5."
)

_MAX_CHOSEN = 1_000_000


@click.command()
@click.argument("trace_id", required=False)
@options.out
@only_option
@start_option
@end_option
@click.option(
    "--since", type=options.FILE, help="The reader's earlier checkpoint or bundle, to prove against."
)
def export(
    trace_id: str | None,
    out: Path | None,
    only: str | None,
    start: str | None,
    end: str | None,
    since: Path | None,
) -> None:
    """Write the proof of one trace, or of every trace sealed in a period, as JSON.

    The first six digits of TRACE_ID are enough.

    \b
    Example: execproof export 4bf92f35 --out proof.json
    """
    from execproof.anchoring.evidence import check_evidence
    from execproof.anchoring.trust import Trust
    from execproof.audit.export import sign
    from execproof.audit.outcome import describe_bundle

    with current_store() as store:
        evidence = gather(store, trace_id, only, start, end, since)
        bundle, trust = sign(store, evidence), Trust.of_home(store.settings)
    verified = check_evidence(evidence, trust)
    write_out(out, bundle, f"{describe_bundle(verified)[0]}; {verified.level}.")
    for problem in [*verified.forged, *verified.unsettled][:1]:
        logging.getLogger("execproof").warning("the bundle will not verify: %s", problem)


def gather(
    store: "Store",
    trace_id: str | None,
    only: str | None,
    start: str | None,
    end: str | None,
    since: Path | None = None,
) -> "Evidence":
    from execproof.anchoring.bundle import read_since
    from execproof.anchoring.evidence import Period
    from execproof.anchoring.trust import Trust
    from execproof.audit.export import period_evidence, trace_evidence
    from execproof.schemas.events import MAX_TIME

    if (trace_id is None) == (start is None and end is None):
        raise InputError("give either a trace id, or a period with --from and --to")
    earlier = read_since(since, Trust.of_home(store.settings)) if since else None
    if trace_id is not None:
        return trace_evidence(store, trace_id, None if only is None else _parse_events(only), earlier)
    if only is not None:
        raise InputError("--events chooses among the events of one trace, not of a period")
    period = Period(
        options.micros("--from", start) if start else 0,
        options.micros("--to", end, days_to_add=1) if end else MAX_TIME,
    )
    return period_evidence(store, period, earlier)


def _parse_events(text: str) -> set[int]:
    chosen: set[int] = set()
    for part in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?", part)
        numbers = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not 0 < len(numbers) <= _MAX_CHOSEN:
            raise InputError(f"--events: {part!r} is not a number or a range; write as in 0,3-5")
        chosen.update(numbers)
    return chosen
