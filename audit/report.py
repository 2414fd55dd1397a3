"""Verified evidence as one HTML page with no script and nothing to fetch, for readers who do not program."""

import json
import time
from collections import Counter
from importlib.resources import files
from typing import Any, NamedTuple

import jinja2

from execproof.anchoring.evidence import Verified, VerifiedTrace
from execproof.anchoring.trace_check import CheckedEvent
from execproof.anchoring.trust import Trust
from execproof.audit import outcome
from execproof.audit.text import printable
from execproof.policies.replay import NOT_RECOMPUTABLE, RECOMPUTED
from execproof.schemas import events
from execproof.schemas.events import BLOCKED, DIGEST, FAILED, IMPORTED, JSON, UNTIMED, Event
from execproof.schemas.findings import Finding, to_datetime

MAX_CHARACTERS = 1500  # of one value; the bundle holds the rest
MAX_FIELDS = 40

_KINDS = {
    events.START: "Started",
    events.INSTRUCTION: "Instruction",
    events.THOUGHT: "Reasoning",
    events.ACTION: "Action",
    events.OBSERVATION: "Result",
    events.ANSWER: "Answer",
    events.APPROVAL: "Approval",
    events.USAGE: "Model usage",
    events.NOTICE: "Notice",
    events.END: "Ended",
}


class _Step(NamedTuple):
    seq: int
    clock: str
    kind: str
    tool: str
    decision: str
    absent: str  # why there is no content
    fields: list[tuple[str, str]]
    findings: tuple[Finding, ...]


def render_report(verified: Verified, pinned: Trust | None = None) -> str:
    """`pinned` is the reader's own trust file, if the check did not rest on the operator's keys."""
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_tame,
    )
    environment.globals.update(counted=outcome.counted, moment=outcome.moment, steps=_steps, people=_people)
    template = (files("execproof.audit") / "templates" / "report.html").read_text("utf-8")
    checked = [one for trace in verified.traces for one in trace.events]
    actions = [one.row.event for one in checked if one.row.event.kind == events.ACTION]
    findings = [found for one in checked for found in one.row.findings]
    outcomes = Counter(one.outcome for one in checked)
    return environment.from_string(template).render(
        verified=verified,
        fingerprint=pinned.fingerprint() if pinned else "",
        now=time.time_ns() // 1000,
        events=len(checked),
        actions=len(actions),
        stopped=sum(bool(event.flags & BLOCKED) for event in actions),
        imported=any(one.row.event.flags & IMPORTED for one in checked),
        violations=len(findings),
        rules=Counter(found.policy_id for found in findings).most_common(),
        blocked=Counter(found.policy_id for found in findings if found.blocked),
        reasons={found.policy_id: found.reason.partition(" [")[0] for found in reversed(findings)},
        recomputed=outcomes[RECOMPUTED],
        not_recomputable=outcomes[NOT_RECOMPUTABLE],
        withheld=sum(len(trace.withheld) for trace in verified.traces),
        erased=sum(trace.erased for trace in verified.traces),
        level_meaning=outcome.LEVELS[verified.level],
        faults=outcome.FAULTS,
    )


def _tame(value: Any) -> Any:
    return printable(value, keep_lines=True) if isinstance(value, str) else value


def _people(trace: VerifiedTrace) -> dict[str, str]:
    rows = [one.row.event for one in trace.events]
    identities = [events.identity_of(event) for event in rows if event.kind == events.START]
    named = {
        "agent": (event.agent for event in rows),
        "user": (user for user, _ in identities),
        "session": (session for _, session in identities),
    }
    return {name: _clip(", ".join(filter(None, dict.fromkeys(values)))) for name, values in named.items()}


def _steps(trace: VerifiedTrace) -> list[_Step]:
    first_day = to_datetime(trace.events[0].row.event.time).date()

    def step(checked: CheckedEvent) -> _Step:
        seq, event = checked.row.seq, checked.row.event
        when = to_datetime(event.time)
        clock = f"{when:%H:%M:%S}" if when.date() == first_day else f"{when:%Y-%m-%d %H:%M:%S}"
        absent = "Erased under a logged erasure." if event.erased else ""
        if seq in trace.withheld:
            absent = "Withheld from this copy by the operator."
        elif event.flags & DIGEST and not absent:
            absent = "Only a fingerprint of the content was recorded."
        kind = _KINDS.get(event.kind, event.kind) + (" (failed)" if event.flags & FAILED else "")
        shown = "" if event.flags & UNTIMED else clock
        return _Step(
            seq, shown, kind, event.tool, _decision(event), absent, _fields(event), checked.row.findings
        )

    return list(map(step, trace.events))


def _decision(event: Event) -> str:
    if event.flags & BLOCKED:
        waiting = event.verdict == events.REQUIRE_APPROVAL
        return "Held for approval" if waiting else "Stopped" if event.kind == events.ACTION else "Held back"
    if event.verdict in (events.DENY, events.REQUIRE_APPROVAL):
        return "Not stopped"
    return "" if not event.verdict or event.kind != events.ACTION else "Allowed"


def _fields(event: Event) -> list[tuple[str, str]]:
    """An object's members one by one, with numbers as written; anything else as one text."""
    text = event.content.decode(errors="replace")
    if not event.flags & JSON:
        return [("", _clip(text))] if text else []
    try:
        fields = _flatten("", json.loads(text, object_pairs_hook=tuple, parse_float=str, parse_int=str))
    except (ValueError, RecursionError):
        return [("", _clip(text))] if text else []
    more = [("", f"… and {len(fields) - MAX_FIELDS:,} more values")] if len(fields) > MAX_FIELDS else []
    return [(_clip(name), _clip(value)) for name, value in fields[:MAX_FIELDS]] + more


def _flatten(name: str, value: Any) -> list[tuple[str, str]]:
    """Objects are tuples of pairs here, so a name that is given twice is shown twice."""
    if isinstance(value, tuple):
        return [field for key, item in value for field in _flatten(f"{name[:200]} {key}".lstrip(), item)]
    if isinstance(value, list):
        return [field for n, item in enumerate(value, 1) for field in _flatten(f"{name[:200]} {n}", item)]
    return [(name, value if isinstance(value, str) else json.dumps(value))]


def _clip(text: str) -> str:
    more = len(text) - MAX_CHARACTERS
    return f"{text[:MAX_CHARACTERS]}… ({more:,} more characters)" if more > 0 else text
