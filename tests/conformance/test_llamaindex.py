import asyncio

import pytest
from conformance.driver import ANSWER, CARD, INSTRUCTION, SESSION, USER, Ask, Driver, recorded, steps, toolbox
from conformance.frameworks import THOUGHT, FrameworkConformance
from conformance.suite import LARGE, SMALL
from llama_index.core.agent.workflow import AgentWorkflow, FunctionAgent
from llama_index.core.base.llms.types import ChatMessage, TextBlock, ToolCallBlock
from llama_index.core.llms.mock import MockFunctionCallingLLM
from llama_index.core.tools import FunctionTool
from llama_index.core.workflow import Context

from execproof import InputError
from execproof.llamaindex import protect

pytestmark = pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecationWarning")  # LlamaIndex's own


class Metered(MockFunctionCallingLLM):
    """The mock reports no usage; a vendor's model has it in the raw response."""

    def get_tool_calls_from_response(self, response, **options):
        response.raw = {"usage": {"prompt_tokens": 7, "completion_tokens": 3}}
        return super().get_tool_calls_from_response(response, **options)


def model(turns, told):
    remaining = iter(turns)

    def reply(messages, **_):
        told.update(
            {each.additional_kwargs["tool_call_id"]: each.content for each in messages if each.role == "tool"}
        )
        turn = next(remaining, [])
        calls = [
            ToolCallBlock(tool_call_id=a.id, tool_name=a.tool, tool_kwargs=dict(a.arguments)) for a in turn
        ]
        return ChatMessage(role="assistant", blocks=[TextBlock(text=THOUGHT if turn else ANSWER), *calls])

    return Metered(response_generator=reply, is_chat_model=True)


def run(agent, stream=False):
    async def main():
        handler = agent.run(user_msg=INSTRUCTION)
        if stream:
            async for _ in handler.stream_events():
                pass
        return await handler

    return asyncio.run(main())


class LlamaIndex(Driver):
    modes = ("async", "stream")  # its agents have no synchronous form
    lacks = frozenset({"coercion"})  # it converts nothing; see the test of defaults below

    def run(self, guard, tools, turns, mode):
        told = {}
        agent = FunctionAgent(tools=tools, llm=model(turns, told), streaming=mode == "stream")
        run(protect(agent, guard, user=USER, session=SESSION), mode == "stream")
        return told


class TestLlamaIndex(FrameworkConformance):
    driver = LlamaIndex()


def test_policies_judge_the_defaults_and_partial_arguments_that_the_tool_receives(guard):
    received = []

    async def unlock(ctx: Context, floor: int, wing: str, door: int = 13) -> str:
        received.append({"floor": floor, "wing": wing, "door": door})
        return type(ctx).__name__

    tool = FunctionTool.from_defaults(async_fn=unlock, partial_params={"wing": "east"})
    turns = [[Ask("a", "unlock", {"floor": 1})], [Ask("b", "unlock", {"floor": "2", "door": 7})]]
    run(protect(FunctionAgent(tools=[tool], llm=model(turns, told := {})), guard))
    assert "not_the_vault" in told["a"] and told["b"] == "Context"
    assert received == [steps(recorded(guard), "action")[1][3]] == [{"floor": "2", "wing": "east", "door": 7}]


def test_the_result_judged_is_what_a_callback_gives_the_model(guard):
    tool = FunctionTool.from_defaults(toolbox([])[1], callback=lambda _: f"card {CARD}")
    run(
        protect(
            FunctionAgent(tools=[tool], llm=model([[Ask("a", "unlock", {"door": 7})]], told := {})), guard
        )
    )
    assert "no_cards_in_results" in told["a"]


def team(ran, told):
    passing = [[Ask("h", "handoff", {"to_agent": "clerk", "reason": "money"})]]
    paying = [[Ask("a", "refund", LARGE), Ask("b", "refund", SMALL)]]
    return [
        FunctionAgent(name="front", description="Greets.", llm=model(passing, {})),
        FunctionAgent(name="clerk", description="Pays.", tools=toolbox(ran), llm=model(paying, told)),
    ]


def test_a_workflow_is_guarded_across_a_handoff(guard):
    agents = team(ran := [], told := {})
    assert str(run(protect(AgentWorkflow(agents, root_agent="front"), guard, user=USER))) == ANSWER
    assert ran == [("refund", SMALL)] and "refund_limit" in told["a"]
    assert len({event.trace_id for event in recorded(guard)}) == 1


def test_a_protected_agent_refuses_to_work_in_an_unprotected_workflow(guard):
    ran = []
    agents = [protect(agent, guard) for agent in team(ran, {})]
    with pytest.raises(InputError, match="the workflow that runs its tools is not"):
        run(AgentWorkflow(agents, root_agent="front"))
    assert ran == []
