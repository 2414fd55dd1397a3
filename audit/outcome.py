"""What a check showed, in words. The commands and the report say the same things."""

from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING

from execproof.anchoring.anchors.base import Attestation, Level
from execproof.anchoring.evidence import Verified
from execproof.policies.replay import MISMATCH, NOT_RECOMPUTABLE, RECOMPUTED, VERDICT_MISMATCH
from execproof.schemas.findings import to_datetime

if TYPE_CHECKING:
    from execproof.audit.store_report import StoreReport

Line = tuple[str, str]  # a label and its text
MAX_NAMED = 20  # problems, and forged or disputed verdicts, that are listed one by one

LEVELS = {
    Level.SIGNED: "Only the operator's keys vouch for it, so the operator could have rewritten it.",
    Level.TIMESTAMPED: "An outside authority saw the record at the time given. A rollback would not show.",
    Level.WITNESSED: "An outside party holds the log's state, so a rollback or a fork would show.",
}
FAULTS = {
    "fork": "a writer signed two different histories",
    "gap": "some of a writer's events never arrived",
    "recovered": "a writer died, and its successor signed its last events",
    "unfinished": "a writer had not ended it when it was sealed",
}


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def moment(micros: int) -> str:
    return f"{to_datetime(micros):%Y-%m-%d %H:%M:%S} UTC"


def describe_bundle(verified: Verified) -> tuple[str, list[Line]]:
    """A headline, and its details."""
    traces = verified.traces
    events = [checked for trace in traces for checked in trace.events]
    subject = counted(len(traces), "trace") if verified.period else f"trace {traces[0].trace_id}"
    violations = sum(len(checked.row.findings) for checked in events)
    lines = []
    if period := verified.period:
        lines.append(
            ("period", f"{moment(period.start)} to {moment(period.end)}; no trace sealed in it is left out")
        )
    else:
        lines.append(
            ("sealed", f"{moment(traces[0].entry.logged)}, as entry {traces[0].entry.at} of the log")
        )
    lines.append(
        ("log", f"{verified.checkpoint.origin}, {counted(verified.checkpoint.size, 'entry', 'entries')}")
    )
    lines += _verdicts(Counter(checked.outcome for checked in events))
    lines += _disputes(len(verified.disputes), [one.problem for one in verified.disputes[:MAX_NAMED]])
    for trace in traces:
        if trace.withheld:
            lines.append(("withheld", f"the bodies of events {ranges(trace.withheld)}"))
    if erased := sum(trace.erased for trace in traces):
        lines.append(("erased", f"{counted(erased, 'body', 'bodies')}, under a logged erasure"))
    lines += _faults(Counter(fault for trace in traces for fault in trace.seal.faults))
    lines += _strays(verified.strays)
    lines.append(("level", f"{verified.level}. {LEVELS[verified.level]}"))
    lines += [_anchor(attestation, "") for attestation in verified.attestations]
    return f"{subject}, {counted(len(events), 'event')}, {counted(violations, 'violation')}", lines


def describe_store(report: "StoreReport") -> tuple[str, list[Line]]:
    entries = counted(report.size, "entry", "entries")
    lines = [("log", f"{entries}, {counted(report.checkpoints, 'checkpoint')}"), *_verdicts(report.outcomes)]
    if forged := report.outcomes[MISMATCH]:
        lines.append(("FORGED", f"{counted(forged, 'verdict')}; see the violations of {VERDICT_MISMATCH}"))
        lines += [("", problem) for problem in report.forged]
    lines += _disputes(report.disputes, report.disputed)
    if report.totals:
        gaps = f"; {report.total_gaps:,} follow a missing or erased addition" if report.total_gaps else ""
        lines.append(("counters", f"{counted(report.totals, 'recorded total')}, adding up{gaps}"))
    if report.erasures:
        erasures = counted(report.erasures, "logged erasure")
        lines.append(("erased", f"{counted(report.erased, 'body', 'bodies')}, under {erasures}"))
    if report.unerased:
        bodies = counted(report.unerased, "body", "bodies")
        lines.append(("unerased", f"an erasure has yet to remove {bodies}; run: execproof erase --resume"))
    if report.pending:
        lines.append(("pending", f"{counted(report.pending, 'event')}, signed but under no checkpoint yet"))
    lines += _faults(report.faults) + _strays(report.strays)
    lines.append(("level", f"{report.level}. {LEVELS[report.level]}"))
    for level in Level:
        if level > report.level and report.reach(level):
            lines.append(("", f"The first {report.reach(level):,} of {entries} are {level}."))
    lines += [_anchor(attestation, f", at size {size:,}") for size, attestation in report.anchored]
    lines += [("read back", f"{reading.anchor}: {reading.meaning}") for reading in report.readings]
    lines += [("not asked", f"{name} is retired, so it shows no rollback") for name in report.retired]
    totals = ((report.traces, "trace"), (report.events, "event"), (report.violations, "violation"))
    return ", ".join(counted(*total) for total in totals), lines


def ranges(numbers: set[int]) -> str:
    """As in `0-2, 5`."""
    starts = sorted(number for number in numbers if number - 1 not in numbers)
    ends = sorted(number for number in numbers if number + 1 not in numbers)
    return ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(starts, ends, strict=True))


def _verdicts(outcomes: Mapping[str, int]) -> list[Line]:
    text = f"{outcomes[RECOMPUTED]:,} recomputed from their policies"
    if outcomes[NOT_RECOMPUTABLE]:
        text += f", {outcomes[NOT_RECOMPUTABLE]:,} not recomputable (an input is masked, erased or elsewhere)"
    return [("verdicts", text)] if outcomes[RECOMPUTED] or outcomes[NOT_RECOMPUTABLE] else []


def _disputes(count: int, problems: list[str]) -> list[Line]:
    text = f"{counted(count, 'step')}, judged under other rules of evaluation, and otherwise under ours"
    return [("DISPUTED", text), *(("", problem) for problem in problems)] if count else []


def _faults(faults: Mapping[str, int]) -> list[Line]:
    return [(name, f"{counted(count, 'trace')}: {FAULTS[name]}") for name, count in sorted(faults.items())]


def _strays(count: int) -> list[Line]:
    text = f"{counted(count, 'entry', 'entries')} of the log that no trusted key signed, ignored"
    return [("strays", text)] if count else []


def _anchor(attestation: Attestation, reach: str) -> Line:
    when = f", {attestation.time:%Y-%m-%d %H:%M:%S} UTC" if attestation.time else ""
    reference = f" ({attestation.reference})" if attestation.reference else ""
    return "anchor", f"{attestation.anchor}{when}{reach}{reference}. {attestation.meaning}"
