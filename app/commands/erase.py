from typing import Annotated

import typer

from execproof.audit.text import printable
from execproof.commands.terminal import current_store
from execproof.schemas.errors import InputError


def erase(
    user: Annotated[str | None, typer.Option(help="Erase every trace of the user with this id.")] = None,
    expired: Annotated[bool, typer.Option("--expired", help="Apply the retention_days setting now.")] = False,
    resume: Annotated[bool, typer.Option("--resume", help="Complete erasures that were cut short.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list the user's traces.")] = False,
) -> None:
    """Remove recorded content for good. The erasure is logged, and every proof stays valid.

    Example: execproof erase --user u1
    """
    from execproof.audit import erasure
    from execproof.audit.outcome import counted
    from execproof.schemas.settings import load_settings

    settings = load_settings()
    if (user is not None) + expired + resume != 1:
        raise InputError("give one of --user ID, --expired and --resume")
    if dry_run and user is None:
        raise InputError("--dry-run goes with --user")
    if expired and not settings.retention_days:
        raise InputError("--expired needs the setting retention_days, or EXECPROOF_RETENTION_DAYS")
    with current_store(settings) as store:
        if user is not None and dry_run:
            print(*sorted(erasure.traces_of_user(store, user)), sep="\n")
            return
        if user is not None:
            traces, items = erasure.erase_user(store, user)
            held = counted(items, "counter or approval", "counters and approvals")
            print(f"Erased {counted(traces, 'trace')} and {held} of user {printable(user)}.")
            if not traces:
                print(
                    "No stored trace has exactly that user id. Any that is on its way is erased on arrival."
                )
        elif expired and settings.retention_days:
            bodies = counted(erasure.erase_older(store, settings.retention_days), "body", "bodies")
            print(f"Erased {bodies} older than {settings.retention_days:g} days.")
        else:
            erasure.finish_erasures(store)
            print("Every logged erasure is complete.")
    if settings.kafka and not resume:
        print("Kafka keeps its own copy until its topics' retention ends. A replay does not bring it back.")
