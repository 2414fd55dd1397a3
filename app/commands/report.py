from pathlib import Path

import click

from execproof.commands import options
from execproof.commands.export import end_option, gather, only_option, start_option
from execproof.commands.terminal import current_store, write_out
from execproof.schemas.errors import InputError


@click.command()
@click.argument("subject", required=False, metavar="[TRACE_ID|FILE]")
@options.out
@click.option("--trust", type=options.FILE, help="Read a bundle, and check it against this file.")
@only_option
@start_option
@end_option
def report(
    subject: str | None,
    out: Path | None,
    trust: Path | None,
    only: str | None,
    start: str | None,
    end: str | None,
) -> None:
    """Verify a trace, a period or a bundle, and write an HTML page that anyone can read and print.

    Give a trace's id, a period, or a bundle with --trust.

    \b
    Example: execproof report 4bf92f35 --out report.html
    """
    from execproof.anchoring.bundle import verify_file
    from execproof.anchoring.evidence import check_evidence
    from execproof.anchoring.trust import Trust
    from execproof.audit.outcome import describe_bundle
    from execproof.audit.report import render_report

    if trust:
        if not subject or only or start or end:
            raise InputError("with --trust, give a bundle and no other choice: the report shows all of it")
        pinned = Trust.read(trust)
        verified = verify_file(Path(subject), pinned)
    elif subject and Path(subject).suffix:
        raise InputError("a bundle is checked against keys that you already trust: add --trust FILE")
    else:
        pinned = None
        with current_store() as store:
            evidence = gather(store, subject, only, start, end)
            verified = check_evidence(evidence, Trust.of_home(store.settings))
    page = render_report(verified, pinned).encode()
    write_out(out, page, f"{describe_bundle(verified)[0]}; {verified.level}.")
    verified.check_verdicts()
