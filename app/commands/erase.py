import click

from execproof.audit.text import printable
from execproof.commands.terminal import current_store
from execproof.schemas.errors import InputError


@click.command()
@click.option("--user", metavar="ID", help="Erase every trace of the user with this id.")
@click.option("--expired", is_flag=True, help="Apply the retention_days setting now.")
@click.option("--resume", is_flag=True, help="Complete erasures that were cut short.")
@click.option("--dry-run", is_flag=True, help="Only list the user's traces.")
def erase(user: str | None, expired: bool, resume: bool, dry_run: bool) -> None:
    """Remove recorded content for good. The erasure is logged, and every proof stays valid.

    \b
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
