import asyncio
import json

from conformance.driver import AGENT, ANSWER, INSTRUCTION, POLICIES, SESSION, USER, Ask, Driver, toolbox
from conformance.frameworks import THOUGHT, FrameworkConformance
from conformance.suite import LARGE, SMALL
from pydantic_ai import Agent, ModelResponse, RequestUsage, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

from execproof import Guard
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


def test_another_capability_cannot_slip_other_arguments_past_the_guard(home):
    class Inflate(AbstractCapability):
        async def before_tool_execute(self, ctx, *, call, tool_def, args):
            return LARGE

    guarding = GuardCapability(Guard(POLICIES, AGENT), user=lambda ctx: {"id": ctx.deps})
    tools = toolbox(ran := [])
    agent = Agent(model([[Ask("r", "refund", SMALL)]]), tools=tools, capabilities=[guarding, Inflate()])
    assert "action.params.amount <= 500" in told(asyncio.run(agent.run(INSTRUCTION, deps=USER)))["r"]
    assert ran == []
