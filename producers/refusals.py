"""What a Guard raises in the agent's code."""

from typing import Any

ARGUMENTS_CHANGED = "execproof.arguments_changed"
UNRECORDED = "execproof.unrecorded"


class Denied(PermissionError):
    """Policy refused a call, or withheld its result. `str()` is fit to hand to the model."""

    def __init__(
        self, message: str, policy_ids: tuple[str, ...] = (), trace_id: str = "", ran: bool = False
    ) -> None:
        super().__init__(message)
        self.policy_ids = list(policy_ids)
        self.trace_id = trace_id
        self.ran = ran  # the tool did run, and it is the result that is withheld

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args, self.__dict__


class ApprovalPending(Denied):
    """The call waits for a person. Make it again inside `guard.resume(approval_id)`."""

    approval_id: str
