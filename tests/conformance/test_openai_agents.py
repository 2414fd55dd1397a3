import asyncio
import itertools
import json
from dataclasses import dataclass

import pytest
from agents import (
    Agent,
    AgentHooks,
    FunctionTool,
    RunContextWrapper,
    Runner,
    Usage,
    WebSearchTool,
    function_tool,
    handoff,
)
from agents.mcp import MCPServer
from agents.testing import ScriptedModel, assistant_message, function_call
from conformance.driver import ANSWER, INSTRUCTION, SESSION, USER, Ask, Driver, recorded, steps, toolbox
from conformance.frameworks import THOUGHT, FrameworkConformance
from conformance.suite import LARGE, SMALL
from mcp import types
from pydantic import BaseModel, field_validator

from execproof import InputError
from execproof.openai_agents import protect


def model(*turns):
    def reply(turn):
        calls = (function_call(ask.tool, ask.arguments, call_id=ask.id) for ask in turn)
        return [assistant_message(THOUGHT, item_id=turn[0].id + "m"), *calls]

    usage = Usage(requests=1, input_tokens=7, output_tokens=3, total_tokens=10)
    return ScriptedModel([*map(reply, turns), [assistant_message(ANSWER)]], default_usage=usage)


def told(scripted):
    items = scripted.last_call.input
    return {item["call_id"]: item["output"] for item in items if item.get("type") == "function_call_output"}


class OpenAIAgents(Driver):
    def run(self, guard, tools, turns, mode):
        agent = Agent("support", model=model(*turns), tools=list(map(function_tool, tools)))
        protect(agent, guard, user=USER, session=SESSION)

        async def streamed():
            async for _ in Runner.run_streamed(agent, INSTRUCTION).stream_events():
                pass

        if mode == "sync":
            Runner.run_sync(agent, INSTRUCTION)
        else:
            asyncio.run(streamed() if mode == "stream" else Runner.run(agent, INSTRUCTION))
        return told(agent.model)


class TestOpenAIAgents(FrameworkConformance):
    driver = OpenAIAgents()


def run(agent, **options):
    asyncio.run(Runner.run(agent, INSTRUCTION, **options))


@pytest.mark.parametrize("wrap", [lambda agent: agent, handoff], ids=["agent", "handoff"])
def test_clones_and_handoff_targets_are_guarded_in_the_same_trace(guard, wrap):
    tools = list(map(function_tool, toolbox(ran := [])))
    clerk = Agent("clerk", model=model([Ask("a", "refund", LARGE), Ask("b", "refund", SMALL)]), tools=tools)
    front = Agent("front", model=model([Ask("h", "transfer_to_clerk", {})]), handoffs=[wrap(clerk)])
    run(protect(front, guard, user=lambda run: run.context).clone(name="copy"), context=USER)
    assert ran == [("refund", SMALL)]
    assert "refund_limit" in told(clerk.model)["a"]
    assert len({event.trace_id for event in recorded(guard)}) == 1
    assert [step[3] for step in steps(recorded(guard), "instruction", "answer")] == [INSTRUCTION, ANSWER]


def test_an_agent_used_as_a_tool_is_guarded_too(guard):
    tools = list(map(function_tool, toolbox(ran := [])))
    clerk = Agent("clerk", model=model([Ask("a", "refund", LARGE), Ask("b", "refund", SMALL)]), tools=tools)
    asked = model([Ask("d", "delegate", {"input": "Refund it"})])
    run(protect(Agent("front", model=asked, tools=[clerk.as_tool("delegate", "")]), guard, user=USER))
    assert ran == [("refund", SMALL)]
    events = recorded(guard)
    assert steps(events, "action")[0] == ("action", "delegate", "ok", {"input": "Refund it"})
    assert [step[3] for step in steps(events, "instruction", "answer")] == [INSTRUCTION, ANSWER]
    assert (len({event.writer for event in events}), events[-1].kind) == (1, "end")


def test_validators_run_once_and_the_context_is_left_out(guard):
    serial, received = itertools.count(1), []

    class Key(BaseModel):
        number: int

        @field_validator("number")
        @classmethod
        def fresh(cls, _):
            return next(serial)

    @function_tool
    async def unlock(context: RunContextWrapper, door: int, key: Key) -> str:
        received.append((context.context, key.number))
        return "ok"

    asked = model([Ask("u", "unlock", {"door": 1, "key": {"number": 0}})])
    run(protect(Agent("a", model=asked, tools=[unlock]), guard), context="mine")
    assert received == [("mine", 1)]
    assert steps(recorded(guard), "action")[0][3] == {"door": 1, "key": {"number": 1}}


def test_hand_made_and_mcp_tools_are_guarded(guard):
    ran, schema = [], {"type": "object", "properties": {}}

    class Till(MCPServer):
        name = "till"
        connect = cleanup = list_prompts = get_prompt = None

        async def list_tools(self, *_):
            return [types.Tool(name="refund", input_schema=schema)]

        async def call_tool(self, name, arguments, **_):
            ran.append(arguments)
            return types.CallToolResult(content=[types.TextContent(type="text", text="paid")])

    async def unlock(_, arguments):
        ran.append(json.loads(arguments))

    doors = [Ask(f"u{door}", "unlock", {"door": door}) for door in (13, 7)]
    asked = model([Ask("a", "refund", LARGE), Ask("b", "refund", SMALL)], doors)
    tools = [FunctionTool("unlock", "", schema, unlock, strict_json_schema=False)]
    run(protect(Agent("a", model=asked, tools=tools, mcp_servers=[Till()]), guard, user=USER))
    assert ran == [SMALL, {"door": 7}]


def test_a_hosted_tool_is_refused_unless_named_and_own_hooks_still_run(guard):
    class Own(AgentHooks):
        async def on_end(self, context, agent, output):
            heard.append(output)

    heard, agent = [], Agent("a", model=model(), tools=[WebSearchTool()], hooks=Own())
    with pytest.raises(InputError, match="cannot guard web_search"):
        protect(agent, guard)
    run(protect(agent, guard, unguarded=["web_search"]))
    assert heard == [ANSWER]


def test_a_callable_object_is_a_tool_and_the_sdks_own_approval_counts_it_once(guard):
    @dataclass
    class Unlock:
        opened: list

        def __call__(self, context: RunContextWrapper, door: int) -> str:
            self.opened.append(door)
            return "unlocked"

    tool = function_tool(Unlock(opened := []), name_override="unlock", needs_approval=True)
    agent = protect(Agent("a", model=model([Ask("u", "unlock", {"door": "7"})]), tools=[tool]), guard)
    with guard.trace() as trace:
        state = asyncio.run(Runner.run(agent, INSTRUCTION)).to_state()
    state.approve(state.get_interruptions()[0])
    with guard.trace(**trace.handoff()):
        asyncio.run(Runner.run(agent, state))
    assert opened == [7]
    assert [step[3] for step in steps(recorded(guard), "action")] == [{"door": 7}]
    assert {event.trace_id.hex() for event in recorded(guard)} == {trace.id}
