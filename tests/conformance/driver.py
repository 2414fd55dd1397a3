"""What the conformance suite needs of an adapter or a gateway, and what it gives them."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from execproof.producers.call import Call
from execproof.schemas.events import BLOCKED, FAILED, POLICY
from execproof.schemas.keys import Keyring
from execproof.spool.reader import SpoolReader

POLICIES = Path(__file__).with_name("policies.yaml")
AGENT, USER, SESSION = "support", "u1", "s1"
INSTRUCTION, ANSWER = "Please sort out order 123.", "That is all I can do."
CARD = "4111 1111 1111 1111"


class Ask(NamedTuple):
    """A tool call that the scripted model makes."""

    id: str
    tool: str
    arguments: dict


class Driver:
    """Runs one scripted agent through the real framework or client."""

    modes = ("sync", "async", "stream")
    # What this door cannot do; the suite leaves out those checks.
    #   "text": it sees no instruction or answer      "results": it sees no result
    #   "coercion": it cannot know how the tool will convert arguments or fill in defaults
    lacks = frozenset()
    error_for_the_model = RuntimeError  # a tool raises it to have its text shown

    def run(self, guard, tools, turns, mode):
        """Return `{ask.id: text}`: what the model was told of each call.

        `tools` are plain annotated functions. `turns` is a list of lists of `Ask`; the calls of one turn
        are made in parallel. Run as USER in SESSION, in one trace, from INSTRUCTION to ANSWER. A call
        that needs approval is answered in `guard.approvals` by another thread. Raise if the run aborts.
        """
        raise NotImplementedError

    def sabotage(self, monkeypatch, method):
        """Make `Call.decide` or `Call._observe` raise. Override it if the Guard is in another process."""

        def broken(*_, **__):
            raise RuntimeError("a fault inside execproof")

        monkeypatch.setattr(Call, method, broken)


def in_parallel(call, turns):
    """`{ask.id: call(ask)}`, turn by turn."""
    with ThreadPoolExecutor() as pool:
        return {ask.id: told for turn in turns for ask, told in zip(turn, pool.map(call, turn), strict=True)}


def toolbox(ran):
    """The tools. Each appends its name and the arguments that it received to `ran`."""

    def refund(order: str, amount: float) -> str:
        """Refund an order."""
        ran.append(("refund", {"order": order, "amount": amount}))
        return f"refunded {order}"

    def unlock(door: int, quietly: bool = False) -> str:
        """Unlock a door."""
        ran.append(("unlock", {"door": door, "quietly": quietly}))
        return "unlocked"

    def look_up(customer: str) -> str:
        """Read a customer's record."""
        ran.append(("look_up", {"customer": customer}))
        return f"{customer} pays with card {CARD}"

    def close_account(customer: str) -> str:
        """Close an account."""
        ran.append(("close_account", {"customer": customer}))
        return "closed"

    def crash(why: str) -> str:
        """Fail."""
        ran.append(("crash", {"why": why}))
        raise RuntimeError(why)

    def wipe(disk: str) -> str:
        """No policy allows this."""
        ran.append(("wipe", {"disk": disk}))
        return "wiped"

    return [refund, unlock, look_up, close_account, crash, wipe]


def recorded(guard):
    """The events in the Guard's spool, oldest first. Reading leaves them there."""
    guard.flush()
    home = guard.settings.home
    batches = SpoolReader(home / "spool", Keyring(home).writer_key()).batches(wait=60)
    events = [event for batch in batches for run in batch.runs for event in run.events]
    return sorted((event for event in events if event.kind != POLICY), key=lambda event: event.time)


def steps(events, *kinds):
    """`(kind, tool, outcome, value)` for the events of those kinds."""

    def outcome(event):
        return "blocked" if event.flags & BLOCKED else "failed" if event.flags & FAILED else "ok"

    return [
        (event.kind, event.tool, outcome(event), event.value()) for event in events if event.kind in kinds
    ]


def undecided(guard):
    """What a gateway recorded of the calls that it refused before any policy saw them."""
    events = recorded(guard)
    assert steps(events, "action") == []
    return [event.value() for event in events if b"execproof.undecided_call" in event.detail]


@contextmanager
def answering_approvals(guard, answer):
    """Meanwhile a person calls `answer`, "approve" or "reject", on each request."""
    stop = threading.Event()

    def watch():
        while not stop.wait(0.02):
            for approval in guard.approvals.pending():
                getattr(guard.approvals, answer)(approval.id, "dana")

    person = threading.Thread(target=watch)
    person.start()
    try:
        yield
    finally:
        stop.set()
        person.join()
