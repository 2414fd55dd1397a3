import asyncio
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
from policy_helpers import NOW, call

from execproof.policies.approvals import ApprovalRefused, Approvals
from execproof.policies.counters import SECOND
from execproof.policies.state import open_state
from execproof.schemas.errors import InputError
from execproof.schemas.settings import load_settings

PARAMS = {"account": "a1", "amount": 5, "note": None}


def request(queue, seconds=60, **step):
    return queue.request(call(PARAMS, **step), {"account": "a1"}, ["a_person"], "why", seconds)


def succeeds(action, *arguments):
    try:
        return bool(action(*arguments))
    except ApprovalRefused:
        return False


def test_an_approval_survives_a_restart_and_is_used_once(state):
    asked = request(Approvals(state))
    state.close()
    queue = Approvals(open_state(load_settings()))
    assert queue.pending() == [asked]
    assert not succeeds(queue.use, asked.id, call(PARAMS))
    queue.approve(f" {asked.id.upper()} ", "desk", "checked")
    assert queue.pending() == []
    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(lambda _: succeeds(queue.use, asked.id, call(PARAMS)), range(8))) == 1
    evidence = queue.get(asked.id).evidence()
    assert (evidence["status"], evidence["approver"], evidence["note"]) == ("approved", "desk", "checked")


def test_an_approval_covers_exactly_one_call(state):
    queue = Approvals(state)
    asked = queue.approve(request(queue).id, "desk")
    edits = [{"amount": x} for x in (6, "5", 5.0, Decimal(5))] + [{"note": float("nan")}, {"more": 1}]
    others = [call(PARAMS | edit) for edit in edits]
    others += [call(PARAMS, "other_tool"), call(PARAMS, user="u2"), call(PARAMS, agent="other")]
    assert not any(succeeds(queue.use, asked.id, step) for step in others)
    assert succeeds(queue.use, asked.id, call(dict(reversed(PARAMS.items()))))


def test_the_caller_never_approves(state):
    queue = Approvals(state)
    asked = request(queue, context={"user": {"id": "u1", "email": "u1@example.com"}})
    for name in ("u1", " U1 ", "\uff551", "agent", "U1@example.com"):
        with pytest.raises(ApprovalRefused, match="someone else"):
            queue.approve(asked.id, name)
    for name in ("", " ", "u1\u200b"):
        with pytest.raises(InputError, match="approver's name"):
            queue.approve(asked.id, name)
    assert queue.reject(asked.id, "u1").status == "rejected"


def test_of_racing_answers_one_stands(state):
    queue = Approvals(state)
    asked = request(queue)
    with ThreadPoolExecutor(8) as pool:
        won = list(
            pool.map(lambda answer: succeeds(answer, asked.id, "desk"), [queue.approve, queue.reject] * 4)
        )
    assert sum(won) == 1
    assert queue.get(asked.id).status == ["approved", "rejected"][won.index(True) % 2]


def test_requests_and_unused_approvals_expire(state):
    now = NOW
    queue = Approvals(state, lambda: now)
    unanswered, unused = request(queue), request(queue)
    now += 59 * SECOND
    queue.approve(unused.id, "desk")
    now += SECOND
    assert not succeeds(queue.approve, unanswered.id, "desk")
    assert queue.get(unused.id).status == "approved"
    now += 59 * SECOND
    assert not succeeds(queue.use, unused.id, call(PARAMS))


def test_a_timeout_binds_an_approver_whose_clock_is_behind(state):
    queue = Approvals(state)
    asked = request(queue, 0.05)
    assert asyncio.run(queue.wait_async(asked)).status == "expired"
    assert not succeeds(Approvals(state, lambda: NOW).approve, asked.id, "desk")


def test_a_store_that_stays_down_ends_the_wait_at_the_deadline(own_valkey):
    queue = Approvals(open_state(load_settings()))
    asked = request(queue, 0.3)
    own_valkey.kill()
    assert queue.wait(asked).status == "expired"
