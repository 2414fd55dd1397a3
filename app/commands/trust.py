import sys
from pathlib import Path

import click

from execproof.commands import options


@click.command()
@options.out
def trust(out: Path | None) -> None:
    """Write the public keys and anchors that an outsider pins. It holds no secret.

    \b
    Example: execproof trust --out trust.json
    """
    from execproof.anchoring.trust import Trust
    from execproof.schemas.settings import load_settings

    pinned = Trust.of_home(load_settings())
    if out is None:
        sys.stdout.buffer.write(pinned.encode())
        return
    out.write_bytes(pinned.encode())
    print(f"Wrote {out} for the log {pinned.origin}.")
    print(f"Confirm its SHA-256 with the reader by another channel: {pinned.fingerprint()}")
