"""The part of a call that waits for a person.

The request and the answer are `approval` events. The call is still one `action`, recorded once settled.
"""

from contextlib import suppress
from typing import Any

from execproof.policies.approvals import APPROVED, PENDING, REJECTED, Approval, ApprovalRefused, Approvals
from execproof.policies.engine import Decision
from execproof.policies.forking import unforked
from execproof.producers.binding import Binding
from execproof.producers.call import Call
from execproof.producers.content import encode
from execproof.producers.masking import mask
from execproof.producers.refusals import ApprovalPending
from execproof.schemas.errors import Unavailable
from execproof.schemas.events import APPROVAL, from_json


class NewRequest(str):
    """As `approval_id`: make the request under this id, for a caller that starts again with no memory."""


class Wait:
    def __init__(self, call: Call, decision: Decision, approvals: Approvals, resumed_id: str | None) -> None:
        """Queue the call, or find the request that it resumes. Raises `Denied` if neither can be done."""
        self._call, self._decision, self._approvals = call, decision, approvals
        try:
            if resumed_id and not isinstance(resumed_id, NewRequest):
                self.approval = self._resume(resumed_id)
            else:
                self.approval = self._request(str(resumed_id) if resumed_id else None)
        except ApprovalRefused as refusal:
            call.admit(f"It cannot be approved: {refusal}.")
        except Unavailable:
            call.admit("The approval queue is out of reach.")

    def _bound(self) -> str:
        try:
            binding = Binding(self._call.arguments, self._call.id)
        except ValueError as error:
            raise ApprovalRefused(str(error)) from None
        if binding.local and not self._call.options.wait:
            raise ApprovalRefused(
                f"an argument holds a {binding.local}, which a later call cannot be held to"
            )
        return binding.digest

    def _request(self, request_id: str | None) -> Approval:
        call, decision = self._call, self._decision
        shown = from_json(mask(call.params)[0])
        seconds = call.trace.guard.approval_seconds
        approval = self._approvals.request(
            call.step, shown, decision.policy_ids, decision.message, seconds, request_id, self._bound()
        )
        detail: dict[str, Any] = {"id": call.id, "policy": decision.record}
        params = (
            from_json(encode(call.params, {}, digest=True)[0]) if call.options.record == "digest" else shown
        )
        try:
            call.trace.note(APPROVAL, approval.evidence() | {"params": params}, detail)
        except Unavailable:
            self._approvals.withdraw(approval.id)
            raise
        return approval

    def _resume(self, approval_id: str) -> Approval:
        approval = self._approvals.get(approval_id)
        if not self._approvals.covers(approval, self._call.step, self._bound()):
            raise ApprovalRefused(f"approval {approval.id} is for another call or other arguments")
        return approval

    def refuse_to_wait(self) -> None:
        if self.approval.status == PENDING:
            message = f"{self._decision.message} It waits as approval {self.approval.id}."
            pending = ApprovalPending(message, self._decision.policy_ids, self._call.trace.id)
            pending.approval_id = self.approval.id
            raise pending

    def __enter__(self) -> None:
        """If the block is cancelled or refused, the request is withdrawn and the call ends."""

    def __exit__(self, error: type[BaseException] | None, *rest: object) -> None:
        if error:
            self._withdraw()
            self._call.release()

    def _withdraw(self) -> None:
        with suppress(ApprovalRefused, Unavailable):
            self._approvals.withdraw(self.approval.id)

    def settle(self, approval: Approval) -> None:
        """Act on the answer. Raises `Denied` unless the tool may now run."""
        with unforked.lock:
            self._settle(approval)

    def _settle(self, approval: Approval) -> None:
        call, refusal, bound = self._call, "", ""
        evidence = approval.evidence()
        params = call.snapshot()  # they may have been changed during the wait
        if evidence["status"] != APPROVED:
            refusal = f"The request {'was rejected' if approval.status == REJECTED else 'expired'}."
        else:
            step, judged = call.step, call.step.params
            try:
                step.params = params
                self._approvals.use(approval.id, step, bound := self._bound())
            except (ApprovalRefused, Unavailable) as error:
                self._withdraw()
                evidence["status"] = "unusable"
                reason = error if isinstance(error, ApprovalRefused) else "the queue is out of reach"
                refusal = f"The approval cannot be used: {reason}."
            finally:
                step.params = judged
        try:
            call.trace.note(APPROVAL, evidence, {"id": call.id})
        except Unavailable as error:
            raise call.unrecorded(error) from error
        if not refusal:
            call.decide(params, approval.id)
        call.admit(refusal)
        with suppress(ApprovalRefused):
            if self._bound() == bound:  # the stores and the disk have taken time since
                return
        raise call.abort()
