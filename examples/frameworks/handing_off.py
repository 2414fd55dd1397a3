"""One trace across two processes: a supervisor hands its trace to a clerk that runs elsewhere."""

import json
import subprocess
import sys
from pathlib import Path

from execproof import Denied, Guard

POLICIES = Path(__file__).with_name("refunds.yaml")


def refund(order: str, amount: float) -> str:
    """Refund an order."""
    print(f"paid {amount:.0f} for order {order}")
    return "refunded"


def supervisor():
    with Guard(POLICIES, agent="supervisor").trace(user="u1", session="s1") as trace:
        trace.instruction("Refund order 123")
        subprocess.run(
            [sys.executable, __file__, "clerk"], input=json.dumps(trace.handoff()).encode(), check=True
        )
        trace.answer("I refunded 80.")


def clerk():
    guard = Guard(POLICIES, agent="clerk")
    with guard.trace(**json.load(sys.stdin)):
        for amount in (900, 80):
            try:
                guard.tool(refund)("123", amount)
            except Denied as denied:
                print(denied)


clerk() if sys.argv[1:] == ["clerk"] else supervisor()
