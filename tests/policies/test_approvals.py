"""Approvals through a real Guard, on both stores."""

import asyncio
import io
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import pytest
from click.testing import CliRunner
from policy_helpers import ALLOW_ALL, CARD, EXAMPLES, Evidence, attempt, deny_unless, guard_of
from pydantic import BaseModel, SecretStr
from services.processes import wait_until

from execproof import ApprovalPending, Denied, Guard
from execproof.commands.approvals import app
from execproof.policies.approvals import Approvals
from execproof.policies.state import open_state
from execproof.producers.waiting import NewRequest
from execproof.schemas.settings import load_settings

VIP = {"id": "u1", "level": "vip"}
WAITS = "large_refunds_wait"


class Desk:
    def __init__(self, state):
        self.queue, self.ran = Approvals(state), []
        self.restart()

    def restart(self, seconds=60):
        self.guard = Guard(EXAMPLES / "refunds.yaml", "support", approval_seconds=seconds)

    def refund(self, amount=900, items=(), **options):
        tool = self.guard.tool(lambda amount, items: self.ran.append(amount), name="refund", **options)
        with self.guard.trace(user=VIP) as self.trace:
            tool(amount, items)

    def park(self, **call):
        with pytest.raises(ApprovalPending) as pending:
            self.refund(wait=False, **call)
        return pending.value.approval_id

    def waiting(self):
        return wait_until(self.queue.pending, "a request", interval=0.01)[0]


@pytest.fixture
def desk(state):
    return Desk(state)


@pytest.fixture
def background():
    with ThreadPoolExecutor() as pool:
        yield pool.submit


def command(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


def test_an_approved_call_runs_and_the_approval_is_evidence(desk, background):
    running = background(desk.refund, items=[CARD, "\x1b[2J"])
    desk.waiting()
    (listed,) = json.loads(command("list", "--json"))
    assert listed["params"] == {"amount": 900, "items": ["[masked card]", "\x1b[2J"]}
    assert listed["id"] in command("list")
    assert "\x1b" not in command("list")
    assert desk.ran == []
    command("approve", listed["id"], "--as", "risk-desk")
    running.result()
    assert desk.ran == [900]
    evidence = Evidence(desk.guard)
    answers = [(e.value()["status"], e.value()["approver"]) for e in evidence.events(desk.trace, "approval")]
    assert answers == [("pending", ""), ("approved", "risk-desk")]
    assert evidence.findings() == []
    forged = evidence.events(desk.trace)
    forged[2].content = forged[2].content.replace(b'"approved"', b'"rejected"')
    assert evidence.findings(forged) == [("execproof.verdict_mismatch", False)]


def test_a_rejected_call_does_not_run(desk, background):
    running = background(desk.refund)
    command("reject", desk.waiting().id, "--note", "no")
    with pytest.raises(Denied, match="was rejected"):
        running.result()
    assert (desk.ran, Evidence(desk.guard).findings()) == ([], [(WAITS, True)])


def test_a_timeout_denies(desk):
    desk.restart(seconds=0.05)
    with pytest.raises(Denied, match="expired"):
        desk.refund()
    assert (desk.ran, desk.queue.pending()) == ([], [])


def test_an_async_call_waits_without_blocking_and_withdraws_if_cancelled(desk):
    @desk.guard.tool
    async def refund(amount):
        return amount

    async def main():
        with desk.guard.trace(user=VIP):
            first = asyncio.create_task(refund(800))
            desk.queue.approve((await asyncio.to_thread(desk.waiting)).id, "risk-desk")
            assert await first == 800
            second = asyncio.create_task(refund(800))
            await asyncio.to_thread(desk.waiting)
            second.cancel()
            await asyncio.wait([second])

    asyncio.run(main())
    assert [approval.status for approval in desk.queue.all()] == ["used", "expired"]


def test_arguments_mutated_during_the_wait_never_run(desk, background):
    items = ["book"]
    running = background(desk.refund, items=items)
    asked = desk.waiting()
    items.append("laptop")
    desk.queue.approve(asked.id, "risk-desk")
    with pytest.raises(Denied, match="other arguments"):
        running.result()
    assert desk.ran == []


def test_arguments_mutated_before_a_coroutine_starts_are_the_ones_judged(home):
    guard = guard_of(ALLOW_ALL, deny_unless("action.params.order.amount <= 500"))

    @guard.tool
    async def refund(order):
        return order["amount"]

    order = {"amount": 5}
    assert asyncio.run(refund(order)) == 5
    created = refund(order)
    order["amount"] = 5000
    with pytest.raises(Denied):
        asyncio.run(created)


def test_a_pending_call_resumes_after_a_restart_once_and_unedited(desk):
    approval_id = desk.park()
    desk.restart()
    with desk.guard.resume(approval_id):
        assert desk.park() == approval_id
        desk.queue.approve(approval_id, "risk-desk")
        with pytest.raises(Denied, match="other arguments"):
            desk.refund(901)
        desk.refund()
        with pytest.raises(Denied, match="is used"):
            desk.refund()
    assert desk.ran == [900]
    assert Evidence(desk.guard).findings() == [(WAITS, True)] * 2


def test_a_caller_may_choose_a_requests_id_once(desk):
    with desk.guard.resume(NewRequest("chosen")):
        assert desk.park() == "chosen"
        desk.queue.approve("chosen", "risk-desk")
        with pytest.raises(Denied, match="already requested"):
            desk.refund()
    assert (desk.ran, desk.queue.get("chosen").status) == ([], "approved")


def test_waiting_counts_nothing_and_limits_are_checked_again(desk, background):
    running = background(desk.refund)
    asked = desk.waiting()
    with desk.guard.trace(user=VIP):
        assert [attempt(desk.guard, "refund", amount=500) for _ in range(3)] == [[]] * 3
    desk.queue.approve(asked.id, "risk-desk")
    with pytest.raises(Denied) as refusal:
        running.result()
    assert (refusal.value.policy_ids, desk.ran) == (["refund_limit"], [])
    assert "execproof.verdict_mismatch" not in dict(Evidence(desk.guard).findings())


def test_the_shops_closing_of_accounts_waits(shared, home):
    guard = Guard(shared / "policies" / "shop.yaml")
    close_account = guard.tool(lambda: "closed", name="close_account", wait=False)
    with pytest.raises(ApprovalPending) as pending:
        close_account()
    guard.approvals.approve(pending.value.approval_id, "risk-desk")
    with guard.resume(pending.value.approval_id):
        assert close_account() == "closed"


def test_approvers_hear_of_a_request_if_the_policy_says_so(home):
    guard = guard_of(
        ALLOW_ALL, {"policy_id": "ask", "effect": "REQUIRE_APPROVAL", "on_violation": "notify(desk)"}
    )
    with pytest.raises(ApprovalPending):
        guard.tool(lambda: None, wait=False)()
    assert Evidence(guard).findings() == [("ask", False)]


class Payee:
    def __init__(self, account):
        self._account, self.itself = account, self


@dataclass
class Debit:
    amount: int
    account: str = field(default="a", repr=False)


class Credit(Debit):
    pass


class Login(BaseModel):
    token: SecretStr
    scopes: set[str] = {"read", "write"}


@pytest.mark.parametrize(
    ("make", "other"),
    [
        (lambda: Payee("a"), Payee("b")),
        (lambda: SecretStr("a"), SecretStr("b")),
        (lambda: Login(token="a"), Login(token="b")),
        (lambda: Debit(5), Debit(5, "b")),
        (lambda: Debit(5), Credit(5)),
        (lambda: io.BytesIO(b"a"), io.BytesIO(b"b")),
        (lambda: b"\xff", "\\xff"),
    ],
)
def test_an_approval_binds_what_the_snapshot_does_not_show(home, make, other):
    desk = Desk(open_state(load_settings()))
    approval_id = desk.park(items=[make()])
    desk.queue.approve(approval_id, "risk-desk")
    with desk.guard.resume(approval_id):
        with pytest.raises(Denied, match="other arguments"):
            desk.refund(items=[other])
        desk.refund(items=[make()])
    assert desk.ran == [900]


def test_an_object_with_no_readable_state_is_bound_by_its_identity(desk, background):
    with pytest.raises(Denied, match="holds a lock"):
        desk.refund(items=[threading.Lock()], wait=False)
    for swapped in (False, True):
        items = [threading.Lock()]
        running = background(desk.refund, items=items)
        asked = desk.waiting()
        if swapped:
            items[0] = threading.Lock()
        desk.queue.approve(asked.id, "risk-desk")
        assert isinstance(running.exception(), Denied) == swapped
    assert desk.ran == [900]


def test_an_object_changed_just_after_its_approval_is_used_does_not_run(desk, monkeypatch):
    payee, use = Payee("a"), desk.guard.approvals.use

    def slow_use(*arguments):
        use(*arguments)
        payee._account = "b"

    approval_id = desk.park(items=[payee])
    desk.queue.approve(approval_id, "risk-desk")
    monkeypatch.setattr(desk.guard.approvals, "use", slow_use)
    with desk.guard.resume(approval_id), pytest.raises(Denied, match="changed after the verdict"):
        desk.refund(items=[payee])
    assert (desk.ran, Evidence(desk.guard).findings()) == ([], [])
