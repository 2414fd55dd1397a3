"""An agent of the OpenAI Agents SDK behind a Guard. The model is scripted, so no API key is needed."""

from pathlib import Path

from agents import Agent, Runner, function_tool, set_tracing_disabled
from agents.testing import ScriptedModel, assistant_message, function_call

from execproof import Guard
from execproof.openai_agents import protect

set_tracing_disabled(True)  # the SDK would send its own traces to OpenAI
POLICIES = Path(__file__).with_name("refunds.yaml")


@function_tool
def refund(order: str, amount: float) -> str:
    """Refund an order."""
    print(f"paid {amount:.0f} for order {order}")
    return "refunded"


attempts = [[function_call("refund", {"order": "123", "amount": n}, call_id=f"call_{n}")] for n in (900, 80)]
model = ScriptedModel([*attempts, [assistant_message("I refunded 80.")]])

guard = Guard(POLICIES, agent="support")
agent = protect(Agent("support", model=model, tools=[refund]), guard, user="u1")

result = Runner.run_sync(agent, "Refund order 123")
for item in result.new_items:
    if item.type == "tool_call_output_item":
        print(item.output)
print(result.final_output)
