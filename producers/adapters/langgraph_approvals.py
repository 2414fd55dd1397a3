"""Approvals as LangGraph interrupts.

A resumed task starts again from its top. The request's id derives from the task and the call, so the
second pass finds the first one's request, and the call is decided, counted and run once.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from langgraph.types import interrupt

from execproof.policies.approvals import PENDING, Approval, ApprovalRefused
from execproof.producers.adapters.runs import Run
from execproof.producers.call import Call, ToolOptions
from execproof.producers.guard import Guard
from execproof.producers.refusals import ApprovalPending
from execproof.producers.waiting import NewRequest
from execproof.schemas.errors import Unavailable
from execproof.schemas.events import from_json, to_json

_HOW = 'resume with {"approved": true or false, "by": "your name"}, or answer with `execproof approvals`'


@dataclass
class InterruptingGate:
    guard: Guard
    options: ToolOptions
    run: Run | None
    task: str

    def begin(self, tool: str, params: Mapping[str, Any], call_id: str | None) -> Call:
        request = self.guard.state.key("langgraph", self.task, call_id or "")[:16]
        made = self._find(request)
        while True:
            if made:
                self._ask(made)
            try:
                return self.guard.begin(
                    tool,
                    params,
                    trace=self.run.trace_for(self.guard) if self.run else None,
                    options=replace(self.options, wait=False),
                    call_id=call_id,
                    approval_id=request if made else NewRequest(request),
                )
            except ApprovalPending:
                made = self.guard.approvals.get(request)

    async def abegin(self, tool: str, params: Mapping[str, Any], call_id: str | None) -> Call:
        return self.begin(tool, params, call_id)

    def _find(self, request: str) -> Approval | None:
        try:
            return self.guard.approvals.get(request)
        except (ApprovalRefused, Unavailable):  # a call that needs the queue is refused by the Guard
            return None

    def _ask(self, approval: Approval) -> None:
        """Interrupts at least once a pass, so that the tool's own `interrupt` never gets this answer."""
        approvals, problem = self.guard.approvals, _HOW
        question = {"execproof_approval": from_json(to_json(approval.summary()))}
        while True:
            answer = interrupt(question | {"how": problem})
            if approvals.get(approval.id).status != PENDING:
                return
            fields = answer if isinstance(answer, Mapping) else {}
            approved, by = fields.get("approved"), fields.get("by")
            if isinstance(approved, bool) and isinstance(by, str):
                try:
                    decide = approvals.approve if approved else approvals.reject
                    decide(approval.id, by, str(fields.get("note", "")))
                    return
                except ValueError as refused:
                    problem = f"{refused}; {_HOW}"
