"""The findings of one trace, from its events alone: no clock, no store and no network.

The worker and the verifiers feed the same events in the same order and get the same findings.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Final

from execproof.policies.auditing import AuditScope, Outcomes, TraceTotals, audit_named_set, audit_other_set
from execproof.policies.judging import AS_RECORDED, Judgement, describe
from execproof.policies.recompute import RecordedScope, recompute
from execproof.policies.recorded import (
    NO_DETAIL,
    STAGES,
    UNREADABLE,
    Detail,
    RecordedTrace,
    Writer,
    content_of,
    detail_of,
)
from execproof.policies.rules import Plan
from execproof.policies.scope import Scope
from execproof.policies.semantics import Difference
from execproof.policies.sets import PolicySet
from execproof.policies.step import ACTION_STAGE, BY_STORE, NOT_ALLOWED, RESULT_STAGE, UNCOUNTED, Record
from execproof.policies.values import UNKNOWN
from execproof.schemas import events
from execproof.schemas.events import ALERT, ALLOW, BLOCKED, DENY, FAILED, IMPORTED, REQUIRE_APPROVAL, Event
from execproof.schemas.findings import BUILT_IN, Finding

VERDICT_MISMATCH: Final = "execproof.verdict_mismatch"
VERDICT_DISPUTED: Final = "execproof.verdict_disputed"
DENIED_CALL_RAN: Final = "execproof.denied_call_ran"
UNREGISTERED_POLICY: Final = "execproof.unregistered_policy"
UNKNOWN_POLICY: Final = "execproof.unknown_policy"

# What became of an event's own verdict.
NO_VERDICT: Final = "no verdict"
RECOMPUTED: Final = "recomputed"
NOT_RECOMPUTABLE: Final = "not recomputable"
MISMATCH: Final = "mismatch"

Lookup = Callable[[str], PolicySet | None]

_ALLOWED = Judgement(ALLOW, {})
_REFUSALS = (DENY, REQUIRE_APPROVAL)
_ALWAYS_READ = frozenset({events.ACTION, events.OBSERVATION, events.APPROVAL})
_MAX_TEXT = 1000


class TraceReplay:
    """After each `feed`, `outcome` and `unevaluated` describe that event."""

    __slots__ = ("_approvals", "_found", "_registered", "_totals", "_trace", "outcome", "unevaluated")

    def __init__(self, registered: Collection[str] | None = None) -> None:
        """With `registered`, a call decided under any other digest, or under none, is a finding."""
        self.outcome = NO_VERDICT
        self.unevaluated: tuple[str, ...] = ()  # policies that need what the record does not hold
        self._registered = registered
        self._trace = RecordedTrace()
        self._totals: TraceTotals | None = None
        self._approvals: set[tuple[str, str]] = set()  # id and tool, granted and not yet used
        self._found: dict[str, Finding] = {}

    def feed(self, event: Event, sets: Lookup, audit: Sequence[PolicySet] = ()) -> list[Finding]:
        """One finding for each policy that the event broke. Feed every event, in the order of `seq`."""
        self.outcome, self.unevaluated = NO_VERDICT, ()
        writer = self._trace.enter(event)
        detail = NO_DETAIL
        # Most of a conversation is text with no verdict, which only an auditing set could object to.
        if event.detail or event.verdict or audit or event.kind in _ALWAYS_READ:
            detail = self._read(event, writer, sets, audit)
        self._trace.leave(writer, event, detail)
        if not self._found:
            return []
        found, self._found = self._found, {}
        return list(found.values())

    def _read(self, event: Event, writer: Writer, sets: Lookup, audit: Sequence[PolicySet]) -> Detail:
        try:
            detail = detail_of(event)
        except UNREADABLE:
            detail = NO_DETAIL
            if event.kind in STAGES:
                self._mismatch("the event's detail cannot be read")
        if not event.salt:
            self.outcome = NOT_RECOMPUTABLE if event.verdict else NO_VERDICT
        elif event.kind in STAGES:
            try:
                self._examine(event, detail, writer, sets, audit)
            except RecursionError:
                self._mismatch("a value is nested more deeply than a Guard records")
        elif event.kind == events.APPROVAL:
            self._take_approval(event, detail, sets)
        elif event.kind == events.NOTICE and detail.finding:
            name = detail.finding.get("policy_id", "notice")[:_MAX_TEXT].removeprefix(BUILT_IN)
            self._alert(BUILT_IN + name, detail.finding.get("reason", "")[:_MAX_TEXT])
        return detail

    def _examine(
        self, event: Event, detail: Detail, writer: Writer, sets: Lookup, audit: Sequence[PolicySet]
    ) -> None:
        record, stage = detail.policy, STAGES[event.kind]
        is_result = stage == RESULT_STAGE
        tool = event.tool if is_result or stage == ACTION_STAGE else ""
        if event.verdict in _REFUSALS or writer.denied or self._registered is not None:
            self._check_conduct(event, detail, writer)
        named = None
        if record is None:
            if event.verdict and event.verdict != ALLOW:
                self._mismatch("the verdict has no record of its inputs")
        elif (named := sets(record.set)) is None:
            self._report_unknown_set(event, record)
        elif event.verdict or not is_result:  # else it only gives an amount back
            plan = named.plan(stage, tool)
            self._check_verdict(named, plan, event, detail, record, writer)
            if plan.audit:
                scope = self._audit_scope(event, detail, writer)
                self._report(named, audit_named_set(plan, scope, record))

        if is_result and not (event.verdict or event.flags & FAILED):
            self._check_result_was_free(tool, writer.running.get(detail.id), sets)
        if is_result and self._totals:
            self._totals.finish((event.writer, detail.id), bool(event.flags & FAILED))
        for other in audit:
            if stage in other.stages and not (record and record.set == other.digest and event.verdict):
                self._audit(other, other.plan(stage, tool), event, detail, writer, named)

    def _audit(
        self,
        other: PolicySet,
        plan: Plan,
        event: Event,
        detail: Detail,
        writer: Writer,
        named: PolicySet | None,
    ) -> None:
        if plan.inline or plan.audit or plan.counters or (plan.applies and not plan.permits):
            totals = self._totals = self._totals or TraceTotals()
            scope, gap = self._audit_scope(event, detail, writer), self._trace.has_gap
            ran = None if event.flags & BLOCKED else (event.writer, detail.id)
            self._report(other, audit_other_set(other, plan, scope, totals, ran, named, detail.policy, gap))

    def _audit_scope(self, event: Event, detail: Detail, writer: Writer) -> AuditScope:
        scope = AuditScope(*self._trace.step(writer, event, detail, False), self._trace, detail.policy)
        self._judged_in(scope)
        return scope

    def _judged_in(self, scope: Scope) -> None:
        """For a subclass that explains verdicts."""

    def _check_conduct(self, event: Event, detail: Detail, writer: Writer) -> None:
        imported = event.flags & IMPORTED
        if event.verdict in _REFUSALS and not event.flags & BLOCKED and not imported:
            self._alert(DENIED_CALL_RAN, "the step was refused and went ahead")
        if (
            writer.denied
            and event.kind == events.OBSERVATION
            and detail.id is not None
            and detail.id in writer.denied
        ):
            self._alert(DENIED_CALL_RAN, "a call that was blocked has a result")
        if self._registered is not None and event.kind == events.ACTION and not imported:
            digest = detail.policy.set if detail.policy else None
            if digest not in self._registered:
                under = "a policy set that is not registered" if digest else "no policy set"
                self._alert(UNREGISTERED_POLICY, f"the call was decided under {under}")

    def _check_result_was_free(self, tool: str, action: tuple[Event, Detail] | None, sets: Lookup) -> None:
        policies = sets(action[1].policy.set) if action and action[1].policy else None
        if policies and RESULT_STAGE in policies.stages and policies.plan(RESULT_STAGE, tool).applies:
            self._mismatch("the result was not put to the policies that apply to it")

    def _check_verdict(
        self, policies: PolicySet, plan: Plan, event: Event, detail: Detail, record: Record, writer: Writer
    ) -> None:
        judgement, problem, partial = self._judge_again(policies, plan, event, detail, record, writer)
        as_recorded, disputed = writer.broken, False
        if problem and not as_recorded and record.rules != policies.rules:
            # Only what the other rules can have changed is taken on trust.
            other = Difference(record.rules)
            as_recorded = disputed = other.everywhere
            if other.functions and not as_recorded:
                lenient = self._judge_again(policies, plan, event, detail, record, writer, other.functions)
                if not lenient[1]:
                    judgement, disputed = lenient[0], True
            if disputed:
                self._dispute(problem, record.rules, policies)
                problem = None
        if record.approved and not self._use_approval(event, detail):
            problem = problem or "the call claims an approval that the trace does not hold"

        fired = judgement.fired
        if as_recorded:
            fired = {name: fired.get(name, AS_RECORDED) for name in record.fired}
        if writer.broken:
            self.outcome = NOT_RECOMPUTABLE
        elif problem:
            self._mismatch(problem)
        elif self.outcome != MISMATCH:
            self.outcome = NOT_RECOMPUTABLE if partial or disputed else RECOMPUTED
        for name, reason in fired.items():
            decisive = name in judgement.deciders or as_recorded
            self._fire(policies, name, reason, event.verdict if event.flags & BLOCKED and decisive else "")

    def _judge_again(
        self,
        policies: PolicySet,
        plan: Plan,
        event: Event,
        detail: Detail,
        record: Record,
        writer: Writer,
        foreign: Collection[str] = (),
    ) -> tuple[Judgement, str | None, bool]:
        """The judgement, how the record differs from it, and whether a part had to be taken as recorded."""
        judgement, problem, partial = _ALLOWED, None, False
        if plan.inline or plan.counters or record.store_down or not plan.permits:
            scope = RecordedScope(*self._trace.step(writer, event, detail, True), record)
            if foreign:
                scope.foreign = foreign
            else:
                self._judged_in(scope)
            judgement, problem = recompute(policies, plan, scope, writer, event, detail)
            partial = bool(judgement.unknown) or self._rests_on_other_traces(record)
            # A masked or missing session hides whether the call had to be noted in its history.
            partial |= record.store_down and scope.step.session is UNKNOWN
            self.unevaluated = tuple(name for name in record.unevaluated if name in judgement.unknown)
        if judgement.verdict != event.verdict and (event.verdict or event.kind != events.USAGE):
            problem = problem or f"the policies give {judgement.verdict}, not the recorded verdict"
        if (judgement.fired or record.fired) and set(judgement.fired) != set(record.fired):
            problem = problem or "other policies fire than the record names"
        return judgement, problem, partial

    def _take_approval(self, event: Event, detail: Detail, sets: Lookup) -> None:
        content = content_of(event)
        status = content.get("status") if isinstance(content, dict) else None
        if status == "approved":
            self._approvals.add((str(content.get("id")), str(content.get("tool"))))
        elif status == "pending" and detail.policy and (policies := sets(detail.policy.set)):
            # A request breaks nothing yet; it is a finding only so that approvers are told of it.
            for policy in filter(None, map(policies.policies.get, detail.policy.fired)):
                if policy.effect == REQUIRE_APPROVAL and policy.votes and policy.form.on_violation:
                    self._fire(policies, policy.id, "a call waits for approval")

    def _use_approval(self, event: Event, detail: Detail) -> bool:
        approval = (detail.approval or "", event.tool)
        granted = approval in self._approvals
        self._approvals.discard(approval)
        return granted

    def _rests_on_other_traces(self, record: Record) -> bool:
        for name, answer in (record.facts or {}).items():
            known = self._trace.attempted if name.startswith("attempted") else self._trace.succeeded
            if answer == BY_STORE and name.split(":", 2)[-1] not in known:
                return True
        return False

    def _report_unknown_set(self, event: Event, record: Record) -> None:
        self.outcome = NOT_RECOMPUTABLE
        self._alert(UNKNOWN_POLICY, "the text of the policy set that decided this step is not on record")
        blocked = bool(event.flags & BLOCKED)
        effect = event.verdict if event.verdict in _REFUSALS else ALERT
        for name in (name[:_MAX_TEXT] for name in record.fired[:100]):
            self._found.setdefault(name, Finding(name, effect, blocked, "as recorded", record.set[:64]))

    def _report(self, policies: PolicySet, outcomes: Outcomes) -> None:
        fired, unknown = outcomes
        for name, reason in fired.items():
            self._fire(policies, name, reason)
        self.unevaluated += tuple(name for name in unknown if name not in self.unevaluated)

    def _fire(self, policies: PolicySet, name: str, reason: str, blocked_as: str = "") -> None:
        policy = policies.policies.get(name)
        if name in self._found or not (policy or name in (NOT_ALLOWED, UNCOUNTED)):
            return
        effect, notify = (policy.effect, tuple(policy.form.on_violation)) if policy else (DENY, ())
        blocked = effect == blocked_as and (policy is None or policy.votes)
        reason = describe(policies, name, reason)
        self._found[name] = Finding(name, effect, blocked, reason, policies.digest, notify)

    def _alert(self, name: str, reason: str) -> None:
        self._found.setdefault(name, Finding(name, ALERT, False, reason))

    def _mismatch(self, reason: str) -> None:
        self.outcome = MISMATCH
        self._alert(VERDICT_MISMATCH, reason)

    def _dispute(self, problem: str, recorded: str, policies: PolicySet) -> None:
        self._alert(VERDICT_DISPUTED, f"decided under rules {recorded}; under {policies.rules}, {problem}")
