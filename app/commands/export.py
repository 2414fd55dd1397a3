import logging
import re
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING

import click

from execproof.commands import options
from execproof.commands.terminal import current_store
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
    if out:
        out.write_bytes(bundle)
        print(f"Wrote {out}: {describe_bundle(verified)[0]}; {verified.level}.")
    else:
        sys.stdout.buffer.write(bundle)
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
    period = Period(_parse_time(start, 0) if start else 0, _parse_time(end, 1) if end else MAX_TIME)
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


def _parse_time(text: str, days_to_add: int) -> int:
    """A day without a time stands for its start, plus `days_to_add`."""
    from execproof.schemas.findings import to_micros

    try:
        moment = datetime.fromisoformat(text.strip().upper())
        if len(text.strip()) <= len("2027-01-31"):
            moment += timedelta(days_to_add)
    except (ValueError, OverflowError):
        raise InputError(f"{text!r} is not a day or time like 2027-01-31 or 2027-01-31T09:30+01:00") from None
    return max(to_micros(moment if moment.tzinfo else moment.replace(tzinfo=UTC)), 0)
