import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from execproof.audit.text import printable, shorten
from execproof.commands import options
from execproof.schemas.errors import InputError

if TYPE_CHECKING:
    from execproof.audit.backtest import Report
    from execproof.policies.explain import Explanation

app = options.Commands("policy", help="Check, explain, test and backtest policy files.")

_set_name_option = click.option("--set", "name", metavar="NAME", help="Which of a folder's sets.")


def _say(text: str) -> None:
    print(printable(text, keep_lines=True))


def _json(value: Any) -> str:
    from execproof.schemas.events import to_json

    return to_json(value).decode()


@app.command()
@click.argument("paths", type=options.PATH, nargs=-1)
@click.option("--schema", is_flag=True, help="Print a JSON Schema for editors.")
def check(paths: tuple[Path, ...], schema: bool) -> None:
    """Find errors (exit 2), and policies that are expired, unreachable or allow nothing (exit 1).

    PATHS are policy files or folders.

    \b
    Example: execproof policy check shop.yaml
    """
    import json

    from execproof.policies.check import review
    from execproof.policies.forms import json_schema
    from execproof.policies.models import SetForm
    from execproof.policies.sets import load_all

    if schema:
        print(json.dumps(json_schema(SetForm), indent=2))
        return
    if not paths:
        raise InputError("name a policy file or folder, or give --schema")
    code = 0
    for path in paths:
        try:
            sets = load_all(path)
        except InputError as error:
            print("execproof:", printable(str(error), keep_lines=True), file=sys.stderr)
            code = error.exit_code
            continue
        for policies in sets.values():
            remarks = review(policies, time.time_ns() // 1000)
            for remark in remarks:
                _say(f"{policies.place}:{remark.line}: {remark.severity}: {remark.message}")
            if any(remark.severity == "problem" for remark in remarks):
                code = max(code, 1)
            else:
                sizes = f"policies: {len(policies.policies)}, counters: {len(policies.counters)}"
                _say(f"{policies.place}: ok (set {policies.name}, {sizes}, digest {policies.digest})")
    sys.exit(code)


@app.command("eval")
@click.argument("path", type=options.PATH)
@click.option("--tool", metavar="NAME", help="The tool that is called.")
@click.option("--params", metavar="JSON", default="{}", help="Its arguments, as a JSON object.")
@click.option("--result", metavar="JSON", help="What it returns, as JSON.")
@click.option("--cost", type=float, metavar="N", help="Its estimated cost.")
@click.option("--instruction", help="The latest instruction, or one to judge.")
@click.option("--answer", help="An answer to judge.")
@click.option("--user", metavar="JSON", help="The user, as a JSON object.")
@click.option("--context", metavar="JSON", default="{}", help="The trace's context, as a JSON object.")
@click.option("--agent", metavar="NAME", default="agent", help="The agent's name.")
@click.option("--session", metavar="ID", help="The session's id.")
@click.option("--counter", metavar="NAME=TOTAL", multiple=True, help="A counter's total; the others are 0.")
@click.option("--attempted", metavar="TOOL", multiple=True, help="A tool called earlier.")
@click.option("--succeeded", metavar="TOOL", multiple=True, help="A tool that succeeded earlier.")
@click.option("--at", metavar="TIME", help="The time, in ISO 8601.")
@_set_name_option
@options.as_json
def evaluate(
    path: Path,
    tool: str | None,
    params: str,
    result: str | None,
    cost: float | None,
    instruction: str | None,
    answer: str | None,
    user: str | None,
    context: str,
    agent: str,
    session: str | None,
    counter: tuple[str, ...],
    attempted: tuple[str, ...],
    succeeded: tuple[str, ...],
    at: str | None,
    name: str | None,
    as_json: bool,
) -> None:
    """Explain one verdict, with the values read. It touches no live counter.

    PATH is a policy file, or a folder of them.

    \b
    Example: execproof policy eval shop.yaml --tool refund --params '{"amount": 900}'
    """
    from execproof.policies.scenario import explain_step, verdict_of
    from execproof.policies.sets import load_policies
    from execproof.schemas.settings import load_settings

    if (tool is None) == (answer is None) and (tool or instruction is None):
        raise InputError("give one of --tool, --answer and --instruction")
    step: dict[str, Any] = {"call": tool, "answer": answer, "cost": cost}
    step |= {"agent": agent, "session": session, "at": at}
    for option, text in {"params": params, "result": result, "user": user, "context": context}.items():
        if text is not None:
            step[option] = _parse_json(option, text)
    step["counters"] = dict(entry.partition("=")[::2] for entry in counter)
    if tool is None and answer is None:
        step["instruction"], instruction = instruction, None
    explanations = explain_step(
        load_policies(path, name), step, instruction, attempted, succeeded, load_settings().opa
    )
    if as_json:
        print(_json({"verdict": verdict_of(explanations), "stages": explanations}))
        return
    print(verdict_of(explanations))
    for explanation in explanations:
        _print_explanation(explanation)


def _parse_json(option: str, text: str) -> Any:
    import json
    from decimal import Decimal

    try:
        return json.loads(text, parse_float=Decimal)
    except (ValueError, ArithmeticError, RecursionError) as error:
        raise InputError(f"--{option} is not JSON: {error}") from None


def _print_explanation(explanation: "Explanation") -> None:
    if explanation.message:
        _say(explanation.message)
    for policy in explanation.policies:
        facts = f"{policy.effect}, {explanation.stage} stage, {policy.mode}, line {policy.line}"
        _say(f"\n{policy.policy_id} ({facts}): {policy.status}")
        if policy.reason and not any(part.source in policy.reason for part in policy.evaluations):
            _say(f"  {policy.reason}")
        for part in policy.evaluations:
            _say(f"  {part.role} {part.source}  ->  {part.outcome}")
            for field, value in part.values.items():
                _say(f"      {field} = {shorten(_json(value), 200)}")


@app.command()
@click.argument("paths", type=options.PATH, nargs=-1, required=True)
@click.option(
    "--fail-under",
    type=click.FloatRange(0, 100),
    metavar="PERCENT",
    default=0,
    help="The least coverage, in percent.",
)
def test(paths: tuple[Path, ...], fail_under: float) -> None:
    """Run cases written in YAML, and show which policies they cover.

    PATHS are NAME.test.yaml files, or folders of them.

    \b
    Example: execproof policy test examples/policies --fail-under 100
    """
    from execproof.policies.cases import Coverage, case_files, run_cases
    from execproof.schemas.settings import load_settings

    coverages: dict[str, Coverage] = {}
    opa = load_settings().opa
    outcomes = [
        outcome for path in paths for file in case_files(path) for outcome in run_cases(file, coverages, opa)
    ]
    failures = [outcome for outcome in outcomes if outcome.failure]
    for outcome in failures:
        _say(f"FAILED {outcome.name}\n  {outcome.failure}")
    for coverage in coverages.values():
        _say(f"{coverage.policies.place}: {int(coverage.percent())}% of policies covered")
        for policy_id, gap in coverage.missing().items():
            _say(f"  {policy_id}: {gap}")
    print(f"{len(outcomes) - len(failures)} passed, {len(failures)} failed")
    sys.exit(int(bool(failures) or any(each.percent() < fail_under for each in coverages.values())))


@app.command()
@click.argument("path", type=options.PATH)
@click.option("--since", metavar="TIME", help="Traces from this date or time (ISO 8601, UTC).")
@click.option("--until", metavar="TIME", help="Traces before this date or time.")
@click.option("--agent", metavar="NAME", help="Only this agent's steps.")
@click.option(
    "--limit", type=click.IntRange(min=0), metavar="N", default=100, help="How many changes to list."
)
@_set_name_option
@options.as_json
def backtest(
    path: Path,
    since: str | None,
    until: str | None,
    agent: str | None,
    limit: int,
    name: str | None,
    as_json: bool,
) -> None:
    """Replay stored history under a policy file, and list what would change. Nothing is stored.

    PATH is a policy file, or a folder of them.

    \b
    Example: execproof policy backtest shop.yaml --since 2026-01-01
    """
    from execproof.audit.backtest import backtest as run
    from execproof.commands.terminal import current_store, progress
    from execproof.policies.sets import load_policies

    policies = load_policies(path, name)
    start = 0 if since is None else options.micros("--since", since)
    end = None if until is None else options.micros("--until", until)
    with current_store() as store, progress("Replaying"):
        report = run(store, policies, since=start, until=end, agent=agent, max_changes=limit)
    if as_json:
        print(_json(report))
    else:
        _print_report(report)


def _print_report(report: "Report") -> None:
    from execproof.commands.terminal import print_table

    if report.changes:
        rows = (
            (
                c.trace_id,
                c.seq,
                c.tool or c.kind,
                c.verdict_before,
                c.verdict_after,
                *map(" ".join, (c.fires, c.stops)),
            )
            for c in report.changes
        )
        print_table(["trace_id", "seq", "step", "was", "would be", "would fire", "would not fire"], rows)
        if report.changed > len(report.changes):
            print(f"and {report.changed - len(report.changes):,} more; raise --limit to list them")
        print()
    if names := sorted({*report.violations, *report.unevaluated}):
        counts = ((name, report.violations[name], report.unevaluated[name]) for name in names)
        print_table(["policy_id", "violations", "not evaluable"], counts)
        print()
    print(f"{report.traces:,} traces, {report.actions:,} actions, {report.violations.total():,} violations")
    blocking = f"{report.newly_blocked:,} newly blocked, {report.newly_allowed:,} newly allowed"
    print(f"{report.changed:,} steps would change: {blocking}")
    if report.erased:
        print(f"{report.erased:,} erased steps were left out")
