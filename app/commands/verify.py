import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from execproof.audit.text import printable
from execproof.commands import options
from execproof.commands.terminal import print_styled, progress
from execproof.schemas.errors import EvidenceError, InputError, Unavailable

if TYPE_CHECKING:
    from execproof.anchoring.checkpoint import Checkpoint
    from execproof.anchoring.trust import Trust
    from execproof.audit.store_report import StoreReport
    from execproof.schemas.settings import Settings


@click.command()
@click.argument("file", type=options.FILE, required=False)
@click.option("--trust", type=options.FILE, help="The keys and anchors to believe.")
@click.option(
    "--since", type=options.FILE, help="An earlier checkpoint or bundle, which the log must extend."
)
@click.option(
    "--require",
    type=options.choice("signed", "timestamped", "witnessed"),
    default="signed",
    help="Fail below this level.",
)
@click.option(
    "--grace",
    type=click.IntRange(min=0),
    metavar="SECONDS",
    default=0,
    help="Let entries of the store's last so many seconds lack that level.",
)
@click.option(
    "--excuse",
    type=click.IntRange(min=0),
    metavar="ENTRIES",
    default=0,
    help="Pass over flagged verdicts that the first so many entries of the store's log seal.",
)
@click.option("--save", type=options.FILE, help="Write the verified checkpoint, for a later --since.")
@click.option("--offline", is_flag=True, help="Do not read the store's anchors back.")
def verify(
    file: Path | None,
    trust: Path | None,
    since: Path | None,
    require: str,
    grace: int,
    excuse: int,
    save: Path | None,
    offline: bool,
) -> None:
    """Check a bundle offline, or the whole store.

    FILE is a bundle from `export`. Without it, the whole store is checked.

    \b
    Example: execproof verify proof.json --trust trust.json
    """
    from execproof.anchoring.anchors.base import Level
    from execproof.anchoring.bundle import read_since, verify_file
    from execproof.anchoring.trust import Trust
    from execproof.audit.outcome import describe_bundle, describe_store
    from execproof.schemas.settings import load_settings

    pinned, unchecked, report = Trust.read(trust) if trust else None, [], None
    wanted, began = Level[require.upper()], time.time_ns() // 1000
    if file:
        if pinned is None:
            raise InputError("a bundle is checked against keys that you already trust: add --trust FILE")
        verified = verify_file(file, pinned, read_since(since, pinned) if since else None)
        level, note, (headline, lines) = verified.level, verified.note, describe_bundle(verified)
        short = level < wanted
    else:
        settings = load_settings()
        earlier = read_since(since, pinned or Trust.of_home(settings)) if since else None
        report = _verify_store(settings, pinned, earlier, offline, excuse)
        level, note, (headline, lines) = report.level, report.note, describe_store(report)
        place = f"database {settings.database}" if settings.clickhouse else str(settings.home)
        lines.insert(0, ("store", place))
        unchecked = [str(reading.error) for reading in report.readings if reading.error]
        short = not report.meets(wanted, began - grace * 10**6) if grace else level < wanted
    flagged = report and (report.new_forgery or report.new_dispute)
    print_outcome("Intact" if unchecked or short or flagged else "Verified", headline, lines)
    if report:
        report.check_verdicts()
    if unchecked:
        raise Unavailable("could not rule out a rollback or a fork: " + "; ".join(unchecked))
    if short:
        raise EvidenceError(f"the evidence is only {level}, and {require} is required")
    if save and note:
        save.write_text(note, "utf-8")


def print_outcome(word: str, headline: str, lines: Sequence[tuple[str, str]]) -> None:
    print_styled((f"{word}: ", "bold green" if word == "Verified" else "bold"), headline)
    for label, text in lines:
        style = "bold red" if label.isupper() else "dim"
        print_styled((f"  {label:<11}", style), printable(text))


def _verify_store(
    settings: "Settings", trust: "Trust | None", since: "Checkpoint | None", offline: bool, excuse: int
) -> "StoreReport":
    from execproof.audit.store_check import examine_store, shows_sealed_traces_as_open
    from execproof.streams.access import StoreAccess

    with StoreAccess.shared(settings) as access, access.use() as store, progress("Verifying") as advance:
        obstacle = None
        try:
            if not settings.kafka and shows_sealed_traces_as_open(store):
                examine_store(store, trust, since, advance, ask_anchors=False)
            access.catch_up()
        except Exception as error:  # a tampered store can stop the pipeline; the check then says why
            obstacle = error
        report = examine_store(store, trust, since, advance, ask_anchors=not offline, excuse=excuse)
    if obstacle:
        raise obstacle
    return report
