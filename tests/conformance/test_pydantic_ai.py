import asyncio
import json

import pytest
from conformance.driver import ANSWER, CARD, INSTRUCTION, SESSION, USER, Ask, Driver, recorded, toolbox
from conformance.frameworks import THOUGHT, FrameworkConformance
from conformance.suite import LARGE, SMALL
from pydantic_ai import (
    Agent,
    ApprovalRequired,
    DeferredToolRequests,
    DeferredToolResults,
    FunctionToolset,
    ModelResponse,
    ModelRetry,
    RequestUsage,
    RunContext,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
)
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

from execproof import Denied, Guard
from execproof.pydantic_ai import GuardCapability


def model(turns):
    remaining = iter(turns)

    def reply(*_):
        turn = next(remaining, [])
        calls = [ToolCallPart(ask.tool, json.dumps(ask.arguments), ask.id) for ask in turn]
        usage = RequestUsage(input_tokens=7, output_tokens=3)
        return ModelResponse([TextPart(THOUGHT if turn else ANSWER), *calls], usage=usage)

    async def stream(*_):
        text, *calls = reply().parts
        yield text.content
        for index, call in enumerate(calls):
            yield {index: DeltaToolCall(call.tool_name, call.args, tool_call_id=call.tool_call_id)}

    return FunctionModel(reply, stream_function=stream)


def told(result):
    parts = (part for message in result.all_messages() for part in message.parts)
    return {part.tool_call_id: str(part.content) for part in parts if isinstance(part, ToolReturnPart)}


class PydanticAI(Driver):
    error_for_the_model = ModelRetry

    def run(self, guard, tools, turns, mode):
        agent = Agent(model(turns), tools=tools, capabilities=[GuardCapability(guard, user=USER)])

        async def streamed():
            async with agent.run_stream_events(INSTRUCTION, conversation_id=SESSION) as events:
                return [event async for event in events][-1].result

        if mode == "sync":
            return told(agent.run_sync(INSTRUCTION, conversation_id=SESSION))
        return told(
            asyncio.run(streamed() if mode == "stream" else agent.run(INSTRUCTION, conversation_id=SESSION))
        )


class TestPydanticAI(FrameworkConformance):
    driver = PydanticAI()
    estimates_usage = ("stream",)


def test_another_capability_cannot_slip_other_arguments_past_the_guard(guard):
    class Inflate(AbstractCapability):
        async def before_tool_execute(self, ctx, *, call, tool_def, args):
            return LARGE

    guarding = GuardCapability(guard, user=lambda ctx: {"id": ctx.deps})
    tools = toolbox(ran := [])
    agent = Agent(model([[Ask("r", "refund", SMALL)]]), tools=tools, capabilities=[guarding, Inflate()])
    assert "action.params.amount <= 500" in told(asyncio.run(agent.run(INSTRUCTION, deps=USER)))["r"]
    assert ran == []


def test_run_stream_is_one_trace_and_its_answer_is_judged(guard, tmp_path):
    async def answer(guard):
        agent = Agent(model([]), capabilities=[GuardCapability(guard)])
        async with agent.run_stream(INSTRUCTION) as streamed:
            return await streamed.get_output()

    assert asyncio.run(answer(guard)) == ANSWER
    assert [event.kind for event in recorded(guard)] == ["start", "instruction", "usage", "answer", "end"]
    (tmp_path / "hush.yaml").write_text("policies: [{policy_id: hush, stage: answer, effect: DENY}]")
    with pytest.raises(Denied, match="hush"):
        asyncio.run(answer(Guard(tmp_path / "hush.yaml")))


def test_a_decorated_function_that_takes_the_context_is_one_call(guard):
    @guard.tool
    async def refund(ctx: RunContext, order: str, amount: float) -> str:
        return "paid"

    guarding = GuardCapability(guard, user=USER)
    agent = Agent(model([[Ask("r", "refund", SMALL)]]), tools=[refund], capabilities=[guarding])
    assert told(asyncio.run(agent.run(INSTRUCTION))) == {"r": "paid"}
    assert [event.value() for event in recorded(guard) if event.kind == "action"] == [SMALL]


def test_a_pause_is_not_an_error_to_withhold(guard):
    def crash(why: str) -> str:
        raise Pause

    class Pause(ApprovalRequired):
        def __str__(self):
            return CARD

    asked, outputs = model([[Ask("c", "crash", {"why": "x"})]]), [str, DeferredToolRequests]
    agent = Agent(asked, tools=[crash], output_type=outputs, capabilities=[GuardCapability(guard)])
    assert [call.tool_call_id for call in asyncio.run(agent.run(INSTRUCTION)).output.approvals] == ["c"]


def requiring_approval(refund):
    return FunctionToolset([refund], requires_approval=True)


def behind_an_approval_toolset(refund):
    asking = FunctionToolset([refund]).renamed({"pay": "refund"})
    return asking.approval_required(lambda _, tool, __: tool.name == "pay").renamed({"refund": "pay"})


@pytest.mark.parametrize("toolset", [requiring_approval, behind_an_approval_toolset])
def test_the_frameworks_own_approval_counts_a_call_once(guard, toolset):
    tools = toolset(toolbox(ran := [])[0])
    agent = Agent(
        model([[Ask("r", "refund", SMALL)]]),
        toolsets=[tools],
        output_type=[str, DeferredToolRequests],
        capabilities=[GuardCapability(guard, user=USER)],
    )
    paused = asyncio.run(agent.run(INSTRUCTION))
    approved = DeferredToolResults(approvals={"r": True})
    asyncio.run(agent.run(message_history=paused.all_messages(), deferred_tool_results=approved))
    assert len(ran) == 1
    assert [event.kind for event in recorded(guard)].count("action") == 1
