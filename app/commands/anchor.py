"""`execproof anchor`: lodging the log's checkpoints with outside services."""

from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from execproof.commands import options
from execproof.schemas.errors import EvidenceError, InputError, Unavailable

if TYPE_CHECKING:
    from execproof.anchoring.anchors.kinds import AnyAnchor
    from execproof.anchoring.anchors.registry import Configured, Registry, Status
    from execproof.schemas.settings import Settings

app = options.Commands("anchor", help="Lodge the log's checkpoints with outside services.")
add = options.Commands("add", help="Add an anchor, and send it the newest checkpoint.")
app.add_command(add)

_name_option = click.option("--name", metavar="NAME", help="What to call it. Default: its kind.")
_every_option = click.option(
    "--every",
    type=click.FloatRange(min=0.1),
    metavar="SECONDS",
    help="Seconds between checkpoints. Default: anchor_seconds; an hour for Ethereum.",
)


@add.command("rfc3161")
@click.argument("url")
@click.option(
    "--root", type=options.FILE, help="The authority's root, in PEM. Default: found from its first reply."
)
@_name_option
@_every_option
def add_rfc3161(url: str, root: Path | None, name: str | None, every: float | None) -> None:
    """A time-stamp authority.

    If URL holds a secret, give env:NAME or file:PATH in its place.

    \b
    Example: execproof anchor add rfc3161 https://tsa.example/tsr --root tsa-root.pem
    """
    from execproof.anchoring.anchors import rfc3161

    anchor, pinned = rfc3161.connect("rfc3161", url, root)
    click.echo(pinned)
    _add(anchor, name, every)


@add.command("witness")
@click.argument("url")
@click.option("--key", metavar="KEY", required=True, help="The witness's verifier key, NAME+ID+BASE64.")
@_name_option
@_every_option
def add_witness(url: str, key: str, name: str | None, every: float | None) -> None:
    """A C2SP witness. First give its operator the output of `execproof anchor key`.

    If URL holds a secret, give env:NAME or file:PATH in its place.

    \b
    Example: execproof anchor add witness https://witness.example --key "$WITNESS_KEY"
    """
    from execproof.anchoring.anchors import witness

    _add(witness.connect("witness", url, key), name, every)


@add.command("ethereum")
@click.argument("url")
@click.option(
    "--key",
    metavar="KEY",
    required=True,
    help="env:NAME or file:PATH with the key of an account used for nothing else.",
)
@click.option(
    "--confirmations",
    type=click.IntRange(min=1),
    metavar="N",
    default=12,
    help="Blocks to wait for, counting its own.",
)
@click.option(
    "--max-fee-gwei",
    type=click.FloatRange(min=0),
    metavar="N",
    default=50,
    help="The most to pay for a unit of gas.",
)
@_name_option
@_every_option
def add_ethereum(
    url: str, key: str, confirmations: int, max_fee_gwei: float, name: str | None, every: float | None
) -> None:
    """An Ethereum account. Each checkpoint is one transaction, which costs gas.

    If URL holds a secret, give env:NAME or file:PATH in its place.

    \b
    Example: execproof anchor add ethereum env:RPC_URL --key file:anchor.key
    """
    from execproof.anchoring.anchors import ethereum

    _add(ethereum.connect("ethereum", url, key, confirmations, max_fee_gwei), name, every)


@add.command("ipfs")
@click.argument("url")
@_name_option
@_every_option
def add_ipfs(url: str, name: str | None, every: float | None) -> None:
    """An IPFS node, by the address of Kubo's RPC.

    If URL holds a secret, give env:NAME or file:PATH in its place.

    \b
    Example: execproof anchor add ipfs http://127.0.0.1:5001
    """
    from execproof.anchoring.anchors import ipfs

    _add(ipfs.connect("ipfs", url), name, every)


@add.command("s3")
@click.argument("url")
@click.option(
    "--retain-days",
    type=click.IntRange(1, 36_500),
    metavar="N",
    default=365,
    help="How long nobody can delete a checkpoint.",
)
@click.option("--endpoint", metavar="URL", help="The URL of a store other than AWS.")
@click.option("--region", metavar="NAME", help="The bucket's region.")
@click.option("--profile", metavar="NAME", help="An AWS profile. Default: boto3's credentials.")
@_name_option
@_every_option
def add_s3(
    url: str,
    retain_days: int,
    endpoint: str | None,
    region: str | None,
    profile: str | None,
    name: str | None,
    every: float | None,
) -> None:
    """A bucket with S3 Object Lock.

    URL is s3://BUCKET or s3://BUCKET/FOLDER.

    \b
    Example: execproof anchor add s3 s3://audit-anchors/support --retain-days 2555
    """
    from execproof.anchoring.anchors import s3

    _add(s3.connect("s3", url, retain_days, endpoint, region, profile), name, every)


@app.command()
@options.form("table", "json", help="json is one array of objects.")
@click.option("--check", is_flag=True, help="Exit 3 if an anchor is failing, 1 if one contradicts the log.")
def status(form: str, check: bool) -> None:
    """Show each anchor and how it last fared.

    \b
    Example: execproof anchor status --check
    """
    import json

    settings, registry = _open()
    anchors = registry.active()
    statuses = {configured.name: registry.status(configured.name) for configured in anchors}
    rows = [_describe(configured, statuses[configured.name], settings) for configured in anchors]
    if form == "json":
        click.echo(json.dumps(rows, indent=2))
    else:
        click.echo("\n".join(map(_as_text, rows)) or "No anchors. Add one with `execproof anchor add`.")
    if check:
        _raise_failures(statuses)


app.add_command(status, "list")


@app.command()
@click.argument("names", nargs=-1)
def now(names: tuple[str, ...]) -> None:
    """Anchor the newest checkpoint at once.

    Without NAMES, it goes to every anchor.

    \b
    Example: execproof anchor now
    """
    settings, registry = _open()
    anchors = [registry.get(name) for name in names] if names else registry.active()
    if not anchors or any(configured.retired for configured in anchors):
        raise InputError("there is no such anchor to send to; add one with `execproof anchor add`")
    _anchor_now(settings, anchors)


@app.command()
@click.argument("name")
def remove(name: str) -> None:
    """Stop using an anchor. Its receipts stay valid.

    \b
    Example: execproof anchor remove rfc3161
    """
    _open()[1].retire(name)
    click.echo(f"Removed {name}.")


@app.command()
def key() -> None:
    """Print the log's verifier key, for a witness. The part before the first + is the log's origin.

    \b
    Example: execproof anchor key
    """
    from execproof.anchoring.checkpoint import verifier_key
    from execproof.schemas.keys import Keyring
    from execproof.streams.log import log_origin

    settings, _ = _open()
    click.echo(verifier_key(log_origin(settings), Keyring(settings.home).log_key().public))


@app.command()
@click.option("--out", type=options.FOLDER, required=True, help="The folder to write.")
@click.option(
    "--size", type=click.IntRange(min=1), metavar="N", help="Which checkpoint. Default: the newest."
)
def export(out: Path, size: int | None) -> None:
    """Write a checkpoint and its receipts as files, for openssl and for `verify --since`.

    \b
    Example: execproof anchor export --out anchored
    """
    from contextlib import nullcontext

    from execproof.anchoring.anchors.files import write_files
    from execproof.commands.terminal import current_store
    from execproof.schemas.keys import Keyring
    from execproof.streams.anchorer import anchor_for_export

    settings, registry = _open()
    with current_store(settings) as store:
        statuses = {} if size else anchor_for_export(settings, lambda: nullcontext(store))
        # A busy log has moved on by now, to a checkpoint that has no receipt yet.
        size = size or max((status.size for status in statuses.values() if not status.error), default=0)
        found = store.checkpoints("size = {size:UInt64}" if size else "1", 1, size=size)
        if not found:
            raise InputError(f"there is no checkpoint of size {size}" if size else "the log is empty")
        receipts = [row.receipt for row in store.receipts("size = {size:UInt64}", size=found[0].size)]
    log_keys = list(Keyring(settings.home).log_keys().values())
    lines = write_files(out, found[0].note, receipts, registry.pins(), log_keys)
    click.echo("\n".join([f"Wrote {out / 'checkpoint.txt'}, of size {found[0].size}.", *lines]))
    _raise_failures(statuses)


def _open() -> tuple["Settings", "Registry"]:
    from execproof.anchoring.anchors.registry import Registry
    from execproof.schemas.settings import load_settings

    settings = load_settings()
    return settings, Registry(settings.home)


def _add(anchor: "AnyAnchor", name: str | None, every: float | None) -> None:
    settings, registry = _open()
    configured = registry.add(anchor, name, every)
    pause = configured.pause(settings.anchor_seconds)
    click.echo(f"Added {configured.name}. A worker sends it new checkpoints every {pause:g} s.")
    _anchor_now(settings, [configured])


def _anchor_now(settings: "Settings", anchors: list["Configured"]) -> None:
    from execproof.streams.access import StoreAccess
    from execproof.streams.anchorer import Anchorer

    click.echo(f"Anchoring at {', '.join(configured.name for configured in anchors)}...", err=True)
    with StoreAccess.shared(settings) as access:
        access.catch_up()
        statuses = Anchorer(settings, access.use).run_once(anchors)
    for name, status in statuses.items():
        if not status.error:
            done = f"holds the checkpoint of size {status.size}: {status.reference}"
            click.echo(f"{name} {done if status.size else 'waits for the first entry of the log.'}")
    _raise_failures(statuses)


def _raise_failures(statuses: dict[str, "Status"]) -> None:
    if failures := [f"anchor {name}: {status.error}" for name, status in statuses.items() if status.error]:
        family = EvidenceError if any(status.alarm for status in statuses.values()) else Unavailable
        raise family("\n".join(failures))


def _describe(configured: "Configured", status: "Status", settings: "Settings") -> dict[str, Any]:
    def moment(seconds: float) -> str | None:
        return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds") if seconds else None

    return {
        "name": configured.name,
        "kind": configured.anchor.kind,
        "place": configured.anchor.place(),
        "every": configured.pause(settings.anchor_seconds),
        "state": status.state,
        "size": status.size,
        "reference": status.reference,
        "succeeded": moment(status.succeeded),
        "tried": moment(status.tried),
        "failures": status.failures,
        "error": status.error,
    }


def _as_text(row: dict[str, Any]) -> str:
    lines = ["{name}: {state} ({kind}, {place}, every {every:g} s)"]
    if row["succeeded"]:
        lines.append("  anchored size {size} at {succeeded}: {reference}")
    if row["error"]:
        lines.append("  attempt {failures} failed at {tried}: {error}")
    return "\n".join(lines).format(**row)
