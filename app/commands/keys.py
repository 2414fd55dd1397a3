import sys
from pathlib import Path

import click

from execproof.commands import options
from execproof.commands.terminal import current_store, print_table

app = options.Commands("keys", help="List, enroll, rotate and revoke signing keys.")

_NEW_TRUST = "Give your readers a new trust file: execproof trust --out trust.json"
_MAX_KEY_BYTES = 4096


@app.command("list")
def list_() -> None:
    """Print every key that this home knows.

    \b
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
@click.option("--next", "coming", is_flag=True, help="The key that the next rotation takes up.")
def show(coming: bool) -> None:
    """Print this home's public writer key, for the workers' home to enroll.

    \b
    Example: execproof keys show > agent.pub
    """
    from execproof.schemas.keys import WRITER, Keyring
    from execproof.schemas.settings import load_settings

    keyring = Keyring(load_settings().home)
    print(keyring.next_key(WRITER) if coming else keyring.writer_key().public)


@app.command()
@click.argument("key")
@click.option(
    "--name", metavar="NAME", default="", show_default=False, help="Whose key it is. Trust files show this."
)
def enroll(key: str, name: str) -> None:
    """Accept the events of another home.

    KEY is what `keys show` printed: a file, the line, or - for stdin.

    \b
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
@click.argument("role", type=options.choice("writer", "log"), default="writer")
def rotate(role: str) -> None:
    """Sign with a new key from now on. Old evidence stays verifiable.

    \b
    Example: execproof keys rotate log
    """
    from execproof.audit import key_changes
    from execproof.schemas.keys import LOG, WRITER
    from execproof.schemas.settings import load_settings

    settings = load_settings()
    new = key_changes.rotate(settings, LOG if role == LOG else WRITER)
    print(f"The {role} key is now {new.id}.")
    if not key_changes.signs_a_log(settings):
        print(f"Workers refuse it until their home runs: execproof keys enroll '{new}'")
        return
    print(_NEW_TRUST)
    if role == LOG:
        print("A witness must be given the new key as well: execproof anchor key")


@app.command()
@click.argument("key_id")
@click.option("--reason", default="", show_default=False, help="Goes into the log, which cannot be erased.")
def revoke(key_id: str, reason: str) -> None:
    """Refuse a key from now on. What the log already holds stays valid.

    `keys list` shows the KEY_ID.

    \b
    Example: execproof keys revoke 3f9c0e51a7b2d648 --reason "laptop lost"
    """
    from execproof.audit import key_changes

    with current_store() as store:
        key = key_changes.revoke(store, key_id, reason)
    print(f"Revoked key {key.id}: it counts only for the log's first {key.until} entries. {_NEW_TRUST}")
