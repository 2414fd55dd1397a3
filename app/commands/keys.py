import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from execproof.commands.terminal import current_store, print_table

app = typer.Typer(
    no_args_is_help=True,
    help="""List, enroll, rotate and revoke signing keys.

    Example: execproof keys show > agent.pub
    """,
)

_NEW_TRUST = "Give your readers a new trust file: execproof trust --out trust.json"
_MAX_KEY_BYTES = 4096


class Which(StrEnum):
    WRITER = "writer"
    LOG = "log"


@app.command("list")
def list_() -> None:
    """Print every key that this home knows.

    Example: execproof keys list
    """
    from execproof.audit.key_changes import all_keys
    from execproof.schemas.settings import load_settings

    rows = []
    for key in all_keys(load_settings()):
        since = key.revoked or key.retired
        rows.append((key.id, key.role, key.state, f"{since:%Y-%m-%d %H:%M} UTC" if since else "", key.name))
    print_table(("id", "role", "state", "since", "name"), rows)


@app.command()
def show(
    coming: Annotated[bool, typer.Option("--next", help="The key that the next rotation takes up.")] = False,
) -> None:
    """Print this home's public writer key, for the workers' home to enroll.

    Example: execproof keys show > agent.pub
    """
    from execproof.schemas.keys import WRITER, Keyring
    from execproof.schemas.settings import load_settings

    keyring = Keyring(load_settings().home)
    print(keyring.next_key(WRITER) if coming else keyring.writer_key().public)


@app.command()
def enroll(
    key: Annotated[str, typer.Argument(help="What `keys show` printed: a file, the line, or - for stdin.")],
    name: Annotated[str, typer.Option(help="Whose key it is. Trust files show this.")] = "",
) -> None:
    """Accept the events of another home.

    Example: execproof keys enroll agent.pub --name support-1
    """
    from execproof.anchoring.trust import read_document
    from execproof.audit import key_changes
    from execproof.schemas.keys import PublicKey
    from execproof.schemas.settings import load_settings

    if key == "-":
        text, place = sys.stdin.buffer.read(_MAX_KEY_BYTES).decode("utf-8-sig", "replace"), "standard input"
    elif key.startswith("execproof-") and " " in key:
        text, place = key, "the argument"
    else:
        text, place = read_document(Path(key), _MAX_KEY_BYTES), key
    public = PublicKey.parse(text, place)
    key_changes.enroll(load_settings(), public, name)
    print(f"Enrolled key {public.id}. {_NEW_TRUST}")


@app.command()
def rotate(role: Annotated[Which, typer.Argument(case_sensitive=False)] = Which.WRITER) -> None:
    """Sign with a new key from now on. Old evidence stays verifiable.

    Example: execproof keys rotate log
    """
    from execproof.audit import key_changes
    from execproof.schemas.keys import LOG, WRITER
    from execproof.schemas.settings import load_settings

    settings = load_settings()
    new = key_changes.rotate(settings, LOG if role is Which.LOG else WRITER)
    print(f"The {role} key is now {new.id}.")
    if not key_changes.signs_a_log(settings):
        print(f"Workers refuse it until their home runs: execproof keys enroll '{new}'")
        return
    print(_NEW_TRUST)
    if role is Which.LOG:
        print("A witness must be given the new key as well: execproof anchor key")


@app.command()
def revoke(
    key_id: Annotated[str, typer.Argument(help="As `keys list` prints it.")],
    reason: Annotated[str, typer.Option(help="Goes into the log, which cannot be erased.")] = "",
) -> None:
    """Refuse a key from now on. What the log already holds stays valid.

    Example: execproof keys revoke 3f9c0e51a7b2d648 --reason "laptop lost"
    """
    from execproof.audit import key_changes

    with current_store() as store:
        key = key_changes.revoke(store, key_id, reason)
    print(f"Revoked key {key.id}: it counts only for the log's first {key.until} entries. {_NEW_TRUST}")
