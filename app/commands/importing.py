"""`execproof import`: recording and auditing past conversations."""

import re
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import click

from execproof.commands import options
from execproof.schemas.errors import InputError, Unavailable

if TYPE_CHECKING:
    from execproof.producers.importers.recording import Outcome
    from execproof.streams.access import StoreAccess


@click.command("import")
@click.argument("files", type=options.PATH, nargs=-1, required=True)
@click.option("--policies", type=options.PATH, help="A policy file or folder to judge the calls by.")
@options.policy_set
@click.option("--agent", metavar="NAME", help="Default: the source's name for it, else 'imported'.")
@click.option(
    "--failed-if",
    metavar="REGEX",
    help="A regular expression for results that are failures, such as '^Error'.",
)
@click.option(
    "--timeout",
    type=click.FloatRange(min=0),
    metavar="SECONDS",
    default=120,
    help="Seconds to wait for Kafka at the end.",
)
def import_(
    files: tuple[Path, ...],
    policies: Path | None,
    policy_set: str | None,
    agent: str | None,
    failed_if: str | None,
    timeout: float,
) -> None:
    """Record and audit past conversations. Importing one twice adds nothing.

    Reads OpenAI chat and Responses, Anthropic and LangChain messages, OTLP and span lists.

    FILES are JSON or JSON Lines, gzipped or not, or folders of them; - is stdin.

    \b
    Example: execproof import logs/*.jsonl.gz --policies retail.yaml
    """
    from rich.console import Console
    from rich.progress import Progress

    from execproof.producers.importers.files import list_files, read_conversations
    from execproof.producers.importers.recording import Importer
    from execproof.schemas.settings import load_settings

    paths, settings = list_files(list(files)), load_settings()
    try:
        failure = re.compile(failed_if) if failed_if else None
    except re.error as error:
        raise InputError(f"--failed-if: {error}") from None
    importer = Importer(policies, settings, policy_set=policy_set, agent=agent, failure=failure)
    size = sum(path.stat().st_size for path in paths if path.is_file())
    outcome, console = importer.outcome, Console(stderr=True)
    with ExitStack() as stack:
        access = None
        if settings.clickhouse or not settings.kafka:  # else the workers drop what they already have
            from execproof.streams.access import StoreAccess

            access = stack.enter_context(StoreAccess.shared(settings))
        stopped, violations = None, None
        with Progress(console=console) as progress:
            reading = progress.add_task("Importing", total=size or None)
            conversations = read_conversations(paths, lambda read: progress.advance(reading, read))
            try:
                if access:
                    access.catch_up()
                importer.run(conversations, _lookup(access))
            except InputError as error:
                stopped = error
            storing = progress.add_task("Sending" if settings.kafka else "Storing", total=None)
            delivered = importer.flush(timeout)
            if access and not settings.kafka:
                violations = _store(access, outcome.trace_ids)
            progress.update(storing, total=1, completed=int(delivered))
    if outcome.trace_ids or not stopped:
        _report(outcome, violations)
    if stopped and (outcome.trace_ids or outcome.skipped):
        raise InputError(f"{stopped}\nWhat came before it is recorded. Fix it and run the same import again.")
    if stopped:
        raise stopped
    if not delivered:
        raise Unavailable("Kafka does not have every event yet. They are in the spool: run `execproof ship`")


def _lookup(access: "StoreAccess | None") -> Callable[[list[str]], dict[str, str]]:
    from execproof.sinks.store import in_pages

    sql = (
        "SELECT trace_id, JSONExtractString(detail, 'variant') FROM event_rows FINAL"
        " WHERE seq = 0 AND trace_id IN {ids:Array(String)}"
    )

    def known(trace_ids: list[str]) -> dict[str, str]:
        nonlocal access
        if access is None:
            return {}
        try:
            with access.use() as store:
                stored = [summary.trace_id for summary in store.traces_by_id(trace_ids)]
                variants = {row[0]: row[1] for ids in in_pages(stored) for row in store.select(sql, ids=ids)}
                return {trace_id: variants.get(trace_id, "") for trace_id in stored}
        except Unavailable:
            if not access.settings.kafka:
                raise
            click.echo("ClickHouse is out of reach, so all is sent. Workers drop what they have.", err=True)
            access = None
            return {}

    return known


def _store(access: "StoreAccess", trace_ids: list[str]) -> Counter[str]:
    """Store, seal and anchor the spool, and count the violations of these traces by policy."""
    from execproof.sinks.store import in_pages
    from execproof.streams.anchorer import anchor_for_export

    access.catch_up()
    for name, status in anchor_for_export(access.settings, access.use).items():
        if status.error:
            click.echo(f"Anchor {name} failed; `execproof anchor now` tries again: {status.error}", err=True)
    counts: Counter[str] = Counter()
    sql = "SELECT policy_id, count() FROM violations WHERE trace_id IN {ids:Array(String)} GROUP BY policy_id"
    with access.use() as store:
        for ids in in_pages(trace_ids):
            counts.update({row[0]: row[1] for row in store.select(sql, ids=ids)})
    return counts


def _report(outcome: "Outcome", violations: Counter[str] | None) -> None:
    from execproof.audit.outcome import counted
    from execproof.audit.text import printable

    summary = (
        f"Imported {counted(len(outcome.trace_ids), 'trace')} with {counted(outcome.actions, 'action')}."
    )
    if outcome.skipped:
        summary += f" Skipped {outcome.skipped:,} already imported."
    lines = [summary]
    if violations is None:
        lines.append("Workers audit them: see `execproof watch`.")
    elif outcome.trace_ids:
        lines.append(counted(violations.total(), "violation") + (":" if violations else "."))
        lines += [f"  {policy_id}  {count:,}" for policy_id, count in sorted(violations.items())]
    for policy_id, count in sorted(outcome.unevaluated.items()):
        lines.append(f"{policy_id} was not evaluable at {counted(count, 'step')}: the source has no times.")
    click.echo("\n".join(map(printable, lines)))
