"""A Pydantic AI agent behind a Guard. The model is scripted, so no API key is needed."""

from pathlib import Path

from pydantic_ai import Agent, ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import FunctionModel

from execproof import Guard
from execproof.pydantic_ai import GuardCapability

POLICIES = Path(__file__).with_name("refunds.yaml")
amounts = iter([900, 80])


def refund(order: str, amount: float) -> str:
    """Refund an order."""
    print(f"paid {amount:.0f} for order {order}")
    return "refunded"


def script(messages, info):
    if isinstance(last := messages[-1].parts[-1], ToolReturnPart):
        print(last.content)
    if amount := next(amounts, None):
        return ModelResponse([ToolCallPart("refund", {"order": "123", "amount": amount})])
    return ModelResponse([TextPart("I refunded 80.")])


guard = Guard(POLICIES, agent="support")
agent = Agent(FunctionModel(script), tools=[refund], capabilities=[GuardCapability(guard, user="u1")])

print(agent.run_sync("Refund order 123").output)
