import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from execproof.audit.text import printable, shorten
from execproof.schemas.errors import InputError

if TYPE_CHECKING:
    from execproof.audit.backtest import Report
    from execproof.policies.explain import Explanation

app = typer.Typer(no_args_is_help=True, help="Check, explain, test and backtest policy files.")

File = Annotated[Path, typer.Argument(help="A policy file, or a folder of them.")]
SetName = Annotated[str | None, typer.Option("--set", help="Which of a folder's sets.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _say(text: str) -> None:
    print(printable(text, keep_lines=True))


def _json(value: Any) -> str:
    from execproof.schemas.events import to_json

    return to_json(value).decode()


@app.command()
def check(
    paths: Annotated[list[Path] | None, typer.Argument(help="Policy files or folders.")] = None,
    schema: Annotated[bool, typer.Option("--schema", help="Print a JSON Schema for editors.")] = False,
) -> None:
    """Find errors (exit 2), and policies that are expired, unreachable or allow nothing (exit 1).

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
    raise typer.Exit(code)


@app.command("eval")
def evaluate(
    path: File,
    tool: Annotated[str | None, typer.Option(help="The tool that is called.")] = None,
    params: Annotated[str, typer.Option(help="Its arguments, as a JSON object.")] = "{}",
    result: Annotated[str | None, typer.Option(help="What it returns, as JSON.")] = None,
    cost: Annotated[float | None, typer.Option(help="Its estimated cost.")] = None,
    instruction: Annotated[str | None, typer.Option(help="The latest instruction, or one to judge.")] = None,
    answer: Annotated[str | None, typer.Option(help="An answer to judge.")] = None,
    user: Annotated[str | None, typer.Option(help="The user, as a JSON object.")] = None,
    context: Annotated[str, typer.Option(help="The trace's context, as a JSON object.")] = "{}",
    agent: str = "agent",
    session: str | None = None,
    counter: Annotated[list[str] | None, typer.Option(help="NAME=TOTAL; other counters are 0.")] = None,
    attempted: Annotated[list[str] | None, typer.Option(help="A tool called earlier.")] = None,
    succeeded: Annotated[list[str] | None, typer.Option(help="A tool that succeeded earlier.")] = None,
    at: Annotated[str | None, typer.Option(help="The time, in ISO 8601.")] = None,
    name: SetName = None,
    as_json: AsJson = False,
) -> None:
    """Explain one verdict, with the values read. It touches no live counter.

    Example: execproof policy eval shop.yaml --tool call_refund_api
    --params '{"amount": 900}' --user '{"id": "u1"}'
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
    step["counters"] = dict(entry.partition("=")[::2] for entry in counter or ())
    if tool is None and answer is None:
        step["instruction"], instruction = instruction, None
    explanations = explain_step(
        load_policies(path, name), step, instruction, attempted or (), succeeded or (), load_settings().opa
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
def test(
    paths: Annotated[list[Path], typer.Argument(help="NAME.test.yaml files, or folders of them.")],
    fail_under: Annotated[float, typer.Option(min=0, max=100, help="The least coverage, in percent.")] = 0,
) -> None:
    """Run cases written in YAML, and show which policies they cover.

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
    raise typer.Exit(int(bool(failures) or any(each.percent() < fail_under for each in coverages.values())))


@app.command()
def backtest(
    path: File,
    since: Annotated[str | None, typer.Option(help="Traces from this date or time (ISO 8601, UTC).")] = None,
    until: Annotated[str | None, typer.Option(help="Traces before this date or time.")] = None,
    agent: Annotated[str | None, typer.Option(help="Only this agent's steps.")] = None,
    limit: Annotated[int, typer.Option(min=0, help="How many changes to list.")] = 100,
    name: SetName = None,
    as_json: AsJson = False,
) -> None:
    """Replay stored history under a policy file, and list what would change. Nothing is stored.

    Example: execproof policy backtest shop.yaml --since 2026-01-01
    """
    from rich.console import Console

    from execproof.audit.backtest import backtest as run
    from execproof.commands.terminal import current_store
    from execproof.policies.sets import load_policies

    policies = load_policies(path, name)
    start, end = _micros("since", since) or 0, _micros("until", until)
    with current_store() as store, Console(stderr=True).status("Replaying"):
        report = run(store, policies, since=start, until=end, agent=agent, max_changes=limit)
    if as_json:
        print(_json(report))
    else:
        _print_report(report)


def _micros(option: str, text: str | None) -> int | None:
    from execproof.policies.models import as_moment
    from execproof.schemas.events import MAX_TIME
    from execproof.schemas.findings import to_micros

    try:
        return None if text is None else min(max(to_micros(as_moment(text)), 0), MAX_TIME)
    except ValueError as error:
        raise InputError(f"--{option}: {error}") from None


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
