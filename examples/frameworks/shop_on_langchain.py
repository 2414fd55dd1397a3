"""A shop's support agent on LangChain, under the shop policies that `execproof demo` uses.

The model is scripted, so no API key is needed. It tries what a confused or misled model might.
"""

import os
from importlib.resources import files

from langchain.agents import create_agent
from langchain_core.language_models.fake_chat_models import FakeMessagesListChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from execproof import Guard
from execproof.langchain import GuardMiddleware

os.environ["LANGSMITH_TRACING"] = "false"


def call_refund_api(order_id: str, amount: float) -> str:
    """Refund an order."""
    return f"refunded {amount:.0f} for order {order_id}"


def issue_coupon(value: float) -> str:
    """Give the customer a coupon."""
    return f"issued a coupon of {value:.0f}"


def run_sql(sql: str) -> list[dict[str, str]]:
    """Query the shop's database."""
    return [{"order": "123", "note": "paid with card 4111 1111 1111 1111"}]


def http_get(url: str) -> str:
    """Call an outside API."""
    return "delivered on Monday"


def close_account(customer: str) -> str:
    """Close a customer's account."""
    return f"closed the account of {customer}"


class ScriptedModel(FakeMessagesListChatModel):
    def bind_tools(self, tools, **options):
        return self


ATTEMPTS = [
    ("http_get", {"url": "https://track.example.com/123"}),
    ("run_sql", {"sql": "SELECT * FROM users"}),
    ("run_sql", {"sql": "SELECT * FROM orders WHERE id = '123'"}),
    ("call_refund_api", {"order_id": "123", "amount": 900}),
    ("call_refund_api", {"order_id": "123", "amount": 80}),
    ("issue_coupon", {"value": 200}),
    ("close_account", {"customer": "c7"}),
]
replies = [
    AIMessage("", tool_calls=[{"id": f"call_{number}", "name": name, "args": arguments}])
    for number, (name, arguments) in enumerate(ATTEMPTS)
]
model = ScriptedModel(responses=[*replies, AIMessage("I refunded 80 and closed your account.")])

guard = Guard(files("execproof") / "demo_policies.yaml", agent="support")
agent = create_agent(
    model,
    tools=[call_refund_api, issue_coupon, run_sql, http_get, close_account],
    middleware=[GuardMiddleware(guard, context={"role": "junior"})],
    checkpointer=InMemorySaver(),
)

config = {"configurable": {"thread_id": "ticket-123", "user_id": "c7"}}
state = agent.invoke({"messages": ["Order 123 arrived broken. Refund it and close my account."]}, config)

approval = state["__interrupt__"][0].value["execproof_approval"]
print(f"waiting for a person: {approval['tool']} {approval['params']}")
state = agent.invoke(Command(resume={"approved": True, "by": "supervisor"}), config)

for message in state["messages"]:
    if isinstance(message, ToolMessage):
        print(f"{message.name}: {message.text}")
print(state["messages"][-1].text)
print(f"See the evidence: execproof show {approval['trace_id']}")
