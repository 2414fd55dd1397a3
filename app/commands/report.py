import sys
from pathlib import Path
from typing import Annotated

import typer

from execproof.commands.export import End, Only, Start, gather
from execproof.commands.terminal import current_store
from execproof.schemas.errors import InputError


def report(
    subject: Annotated[
        str | None, typer.Argument(help="A trace's id, or with --trust a bundle.", metavar="[TRACE_ID|FILE]")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The file to write; without it, standard output.")] = None,
    trust: Annotated[Path | None, typer.Option(help="Read a bundle, and check it against this file.")] = None,
    only: Only = None,
    start: Start = None,
    end: End = None,
) -> None:
    """Verify a trace, a period or a bundle, and write an HTML page that anyone can read and print.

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
    if out:
        out.write_bytes(page)
        print(f"Wrote {out}: {describe_bundle(verified)[0]}; {verified.level}.")
    else:
        sys.stdout.buffer.write(page)
    verified.check_verdicts()
