"""The approval inbox. An answer goes under the name of whoever is signed in."""

from typing import Annotated, Any, Literal

import msgspec
from fastapi import APIRouter, HTTPException, Query, Response
from pydantic import Field

from execproof.audit.dashboard.context import Asked, Reply, Shared, needs
from execproof.audit.dashboard.sessions import Person
from execproof.policies.approvals import MAX_TEXT, PENDING, Approval, ApprovalRefused
from execproof.schemas.events import to_json
from execproof.schemas.tokens import APPROVER

router = APIRouter(prefix="/api")


class Answer(Asked):
    decision: Literal["approve", "reject"]
    comment: str = Field("", max_length=MAX_TEXT)


@router.get("/approvals")
def list_approvals(shared: Shared, limit: Annotated[int, Query(ge=0, le=1000)] = 100) -> Response:
    found = shared.approvals.all()
    waiting = [approval for approval in found if approval.status == PENDING]
    settled = [approval for approval in reversed(found) if approval.status != PENDING]
    return Reply(
        {
            "count": len(waiting),
            "waiting": list(map(_shown, waiting[:limit])),
            "settled": list(map(_shown, settled[:limit])),
        }
    )


@router.post("/approvals/{approval_id}")
def answer_approval(
    shared: Shared, person: Annotated[Person, needs(APPROVER)], approval_id: str, answer: Answer
) -> Response:
    act = shared.approvals.approve if answer.decision == "approve" else shared.approvals.reject
    try:
        return Reply(_shown(act(approval_id, person.name, answer.comment)))
    except ApprovalRefused as refusal:
        raise HTTPException(409, str(refusal)) from None


def _shown(approval: Approval) -> dict[str, Any]:
    """The arguments go as text, since a browser would round their long numbers."""
    return approval.summary() | {"params": msgspec.json.format(to_json(approval.params)).decode()}
