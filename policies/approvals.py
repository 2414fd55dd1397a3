"""The queue of calls that wait for a person.

An approval goes from pending to rejected, to expired, or to approved and then used. Each move is a
compare-and-swap in the state store, so of two racing approvers, or two racing callers, one wins.
"""

import hmac
import json
import os
import re
import time
import unicodedata
from collections.abc import Callable, Sequence
from decimal import Decimal
from hashlib import sha256
from typing import Any, Final

import msgspec

from execproof.policies.counters import DAY, SECOND
from execproof.policies.functions.detect import find
from execproof.policies.state.base import State
from execproof.policies.step import Step, user_id_of
from execproof.schemas.errors import InputError, Unavailable
from execproof.schemas.events import to_json
from execproof.schemas.findings import to_datetime

PENDING: Final = "pending"
APPROVED: Final = "approved"
REJECTED: Final = "rejected"
EXPIRED: Final = "expired"
USED: Final = "used"

KEEP = 7 * DAY  # in the queue, past the deadline; the evidence keeps it for good
POLL_SECONDS = 0.1
MAX_TEXT = 1000


class ApprovalRefused(InputError):
    """The approval does not exist, is not in a state to allow this, or is for another call."""


class Approval(msgspec.Struct, frozen=True):
    id: str
    status: str
    tool: str
    params: Any  # masked, for the approver to read
    agent: str
    user_id: str
    session: str
    trace_id: str
    policy_ids: tuple[str, ...]
    reason: str
    fingerprint: str  # a keyed hash of the tool, its real arguments, the agent and the user
    callers: tuple[str, ...]  # keyed hashes of the names that may not approve it
    requested: int  # microseconds since 1970
    deadline: int  # for an answer; once approved, for its use
    owner: str = ""  # a keyed hash of the user whose erasure removes it
    approver: str = ""
    decided: int = 0
    note: str = ""

    def summary(self) -> dict[str, Any]:
        """What an approver needs, with times as datetimes."""
        shown = msgspec.structs.asdict(self)
        del shown["fingerprint"], shown["callers"], shown["owner"]
        times = ("requested", "deadline", "decided")
        return shown | {name: to_datetime(shown[name]) if shown[name] else None for name in times}

    def evidence(self) -> dict[str, Any]:
        """The content of the `approval` event."""
        names = ("id", "tool", "policy_ids", "fingerprint", "requested", "approver", "decided", "note")
        status = APPROVED if self.status == USED else self.status
        return {"status": status} | {name: getattr(self, name) for name in names}


_decode = msgspec.json.Decoder(Approval, float_hook=Decimal).decode


def _now() -> int:
    return time.time_ns() // 1000


def _masked(text: str) -> str:
    for start, end, kinds in reversed(find(text, ("card", "secret"))):
        text = f"{text[:start]}[masked {'+'.join(sorted(kinds))}]{text[end:]}"
    return text


class Approvals:
    """Methods raise Unavailable when the store is down, except the two that wait."""

    def __init__(self, state: State, clock: Callable[[], int] = _now) -> None:
        self._state, self._clock = state, clock

    def request(
        self,
        step: Step,
        shown: Any,
        policy_ids: Sequence[str],
        reason: str,
        seconds: float,
        request_id: str | None = None,
        bound: str = "",
    ) -> Approval:
        """Queue a call. The step's real arguments are not stored; `shown` is their masked form.

        `bound` stands for what the arguments hold beyond the step's snapshot of them.
        """
        if request_id is not None and not re.fullmatch(r"[0-9a-z_-]{1,64}", request_id):
            raise ApprovalRefused("an approval's id is 1 to 64 lower-case letters, digits, '-' or '_'")
        user_id, now = user_id_of(step.context), self._clock()
        user = step.context["user"] if user_id else {}
        names = [step.agent, user_id, *(user[key] for key in ("email", "name") if user.get(key))]
        approval = Approval(
            id=request_id or os.urandom(8).hex(),
            status=PENDING,
            tool=step.tool,
            params=shown,
            agent=step.agent,
            user_id=_masked(user_id),
            session=_masked(step.session or ""),
            trace_id=step.trace_id,
            policy_ids=tuple(policy_ids),
            reason=reason,
            fingerprint=self._fingerprint(step, bound),
            callers=tuple(self._person(str(name)) for name in names if name),
            requested=now,
            deadline=now + int(seconds * SECOND),
            owner=self._state.owner(user_id),
        )
        if not self._swap(None, approval):
            raise ApprovalRefused(f"approval {approval.id} was already requested")
        return approval

    def get(self, approval_id: str) -> Approval:
        return self._load(approval_id)[1]

    def all(self) -> list[Approval]:
        """Oldest first."""
        found = [self._aged(_decode(stored)) for stored in self._state.approvals()]
        return sorted(found, key=lambda approval: approval.requested)

    def pending(self) -> list[Approval]:
        return [approval for approval in self.all() if approval.status == PENDING]

    def approve(self, approval_id: str, approver: str, note: str = "") -> Approval:
        return self._answer(approval_id, APPROVED, approver, note)

    def reject(self, approval_id: str, approver: str, note: str = "") -> Approval:
        return self._answer(approval_id, REJECTED, approver, note)

    def withdraw(self, approval_id: str) -> None:
        """Expire a request whose caller has stopped waiting."""
        while True:
            stored, approval = self._load(approval_id)
            expired = msgspec.structs.replace(approval, status=EXPIRED)
            if approval.status not in (PENDING, APPROVED) or self._swap(stored, expired):
                return

    def use(self, approval_id: str, step: Step, bound: str = "") -> Approval:
        """Spend an approval on the call that it was given for. Raises ApprovalRefused."""
        while True:
            stored, approval = self._load(approval_id)
            if not self.covers(approval, step, bound):
                raise ApprovalRefused(f"approval {approval.id} is for another call or other arguments")
            if approval.status != APPROVED:
                raise ApprovalRefused(f"approval {approval.id} is {approval.status}")
            used = msgspec.structs.replace(approval, status=USED)
            if self._swap(stored, used):
                return used

    def covers(self, approval: Approval, step: Step, bound: str = "") -> bool:
        return hmac.compare_digest(approval.fingerprint, self._fingerprint(step, bound))

    def wait(self, approval: Approval) -> Approval:
        """Block until it is answered or expires. A store that is down is asked until the deadline."""
        while (approval := self._poll(approval)).status == PENDING:
            time.sleep(POLL_SECONDS)
        return approval

    async def wait_async(self, approval: Approval) -> Approval:
        import asyncio

        while (approval := await asyncio.to_thread(self._poll, approval)).status == PENDING:
            await asyncio.sleep(POLL_SECONDS)
        return approval

    def _poll(self, approval: Approval) -> Approval:
        try:
            stored, found = self._load(approval.id)
            # Storing the expiry settles a race with an approver whose clock is behind.
            return found if found.status != EXPIRED or self._swap(stored, found) else approval
        except ApprovalRefused:  # erased while it waited
            return msgspec.structs.replace(approval, status=EXPIRED)
        except Unavailable:
            return self._aged(approval)

    def _answer(self, approval_id: str, status: str, approver: str, note: str) -> Approval:
        approver = approver.strip()
        if not approver or not approver.isprintable() or max(len(approver), len(note)) > MAX_TEXT:
            raise InputError(
                f"an answer needs the approver's name; name and note may be {MAX_TEXT} characters"
            )
        while True:
            stored, approval = self._load(approval_id)
            if approval.status != PENDING:
                raise ApprovalRefused(f"approval {approval.id} is already {approval.status}")
            if status == APPROVED and self._person(approver) in approval.callers:
                raise ApprovalRefused(f"{approver} made this call, so someone else must approve it")
            now = self._clock()
            deadline = now + approval.deadline - approval.requested
            answered = msgspec.structs.replace(
                approval, status=status, approver=approver, decided=now, note=_masked(note), deadline=deadline
            )
            if self._swap(stored, answered):
                return answered

    def _load(self, approval_id: str) -> tuple[bytes, Approval]:
        approval_id = approval_id.strip().lower()
        stored = self._state.approval(approval_id) if approval_id.isascii() else None
        if stored is None:
            raise ApprovalRefused(f"there is no approval {approval_id[:40]!r}")
        return stored, self._aged(_decode(stored))

    def _aged(self, approval: Approval) -> Approval:
        late = approval.status in (PENDING, APPROVED) and self._clock() >= approval.deadline
        return msgspec.structs.replace(approval, status=EXPIRED) if late else approval

    def _swap(self, stored: bytes | None, new: Approval) -> bool:
        return self._state.swap_approval(new.id, stored, to_json(new), new.owner, new.deadline + KEEP)

    def _fingerprint(self, step: Step, bound: str) -> str:
        # The standard encoder keeps NaN, infinity and null apart.
        params = json.dumps(step.params, sort_keys=True, default=lambda number: {"\0decimal": str(number)})
        digest = sha256(params.encode()).hexdigest()
        return self._state.key("call", step.tool, digest, bound, step.agent, user_id_of(step.context))

    def _person(self, name: str) -> str:
        return self._state.key("person", unicodedata.normalize("NFKC", name).strip().casefold())
