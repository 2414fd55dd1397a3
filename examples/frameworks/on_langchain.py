"""One LangChain tool behind a Guard, called as a model would call it. No API key is needed."""

import os
from pathlib import Path

from langchain_core.tools import tool

from execproof import Guard
from execproof.langchain import VerifiedTool

os.environ["LANGSMITH_TRACING"] = "false"
POLICIES = Path(__file__).with_name("refunds.yaml")


@tool
def refund(order: str, amount: float) -> str:
    """Refund an order."""
    print(f"paid {amount:.0f} for order {order}")
    return "refunded"


guard = Guard(POLICIES, agent="support")
verified = VerifiedTool(base_tool=refund, guard=guard)

with guard.trace(user="u1") as trace:
    trace.instruction("Refund order 123")
    for amount in (900, 80):
        call = {"type": "tool_call", "id": f"call_{amount}", "args": {"order": "123", "amount": amount}}
        print(verified.invoke(call).text)
