"""A LlamaIndex agent behind a Guard. The model is scripted, so no API key is needed."""

import asyncio
from pathlib import Path

from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.base.llms.types import ChatMessage, ToolCallBlock
from llama_index.core.llms.mock import MockFunctionCallingLLM

from execproof import Guard
from execproof.llamaindex import protect

POLICIES = Path(__file__).with_name("refunds.yaml")
amounts = iter([900, 80])


def refund(order: str, amount: float) -> str:
    """Refund an order."""
    print(f"paid {amount:.0f} for order {order}")
    return "refunded"


def script(messages, **options):
    if messages[-1].role == "tool":
        print(messages[-1].content)
    if amount := next(amounts, None):
        arguments = {"order": "123", "amount": amount}
        call = ToolCallBlock(tool_call_id=f"call_{amount}", tool_name="refund", tool_kwargs=arguments)
        return ChatMessage(role="assistant", blocks=[call])
    return ChatMessage(role="assistant", content="I refunded 80.")


async def main():
    guard = Guard(POLICIES, agent="support")
    model = MockFunctionCallingLLM(response_generator=script, is_chat_model=True)
    agent = protect(FunctionAgent(tools=[refund], llm=model), guard, user="u1")
    print(await agent.run(user_msg="Refund order 123"))


asyncio.run(main())
