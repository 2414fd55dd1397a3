"""What each framework adapter adds to a tool call, and what one event costs the Claude Code hook.

A scripted agent makes the same calls with and without the adapter, under the shop policies. Times are
CPU time of the whole process, so they include the signing thread. LangChain and Pydantic AI charge for any
hook, so they are also timed with hooks that do nothing. Run: python benchmarks/adapters.py
"""

import argparse
import asyncio
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from importlib.resources import files

from execproof import Guard

POLICIES = files("execproof") / "demo_policies.yaml"
CALLS = 10  # in one turn of one run
ARGUMENTS = {"url": "https://track.example.com/123"}
IDS = [f"call_{number}" for number in range(CALLS)]
EMPTY = "hooks that do nothing"
ran = 0


async def http_get(url: str) -> str:
    """Call an outside API."""
    global ran
    ran += 1
    return "delivered"


def langchain(guard):
    from langchain.agents import create_agent
    from langchain.agents.middleware import AgentMiddleware
    from langchain_core.language_models.fake_chat_models import FakeMessagesListChatModel
    from langchain_core.messages import AIMessage

    from execproof.langchain import GuardMiddleware

    class Scripted(FakeMessagesListChatModel):
        def bind_tools(self, tools, **_):
            return self

    class Empty(AgentMiddleware):
        async def abefore_agent(self, state, runtime): ...

        async def aafter_agent(self, state, runtime): ...

        async def awrap_model_call(self, request, handler):
            return await handler(request)

        awrap_tool_call = awrap_model_call

    hooks = [Empty()] if guard is EMPTY else [GuardMiddleware(guard)] if guard else []
    calls = [{"id": each, "name": "http_get", "args": ARGUMENTS} for each in IDS]
    model = Scripted(responses=[AIMessage("", tool_calls=calls), AIMessage("Done.")])
    agent = create_agent(model, [http_get], middleware=hooks)
    return lambda: agent.ainvoke({"messages": ["Where is it?"]})


def llamaindex(guard):
    from llama_index.core.agent.workflow import FunctionAgent
    from llama_index.core.base.llms.types import ChatMessage, ToolCallBlock
    from llama_index.core.llms.mock import MockFunctionCallingLLM

    from execproof.llamaindex import protect

    def script(messages, **_):
        if messages[-1].role == "tool":
            return ChatMessage(role="assistant", content="Done.")
        calls = [
            ToolCallBlock(tool_call_id=each, tool_name="http_get", tool_kwargs=ARGUMENTS) for each in IDS
        ]
        return ChatMessage(role="assistant", blocks=calls)

    agent = FunctionAgent(tools=[http_get], llm=MockFunctionCallingLLM(response_generator=script))
    agent = protect(agent, guard) if guard else agent
    return lambda: agent.run(user_msg="Where is it?")


def openai_agents(guard):
    from agents import Agent, Runner, function_tool
    from agents.testing import ScriptedModel, assistant_message, function_call

    from execproof.openai_agents import protect

    agent = Agent("support", tools=[function_tool(http_get)])
    agent = protect(agent, guard) if guard else agent

    def run():
        calls = [function_call("http_get", ARGUMENTS, call_id=each) for each in IDS]
        agent.model = ScriptedModel([calls, [assistant_message("Done.")]])
        return Runner.run(agent, "Where is it?")

    return run


def pydantic_ai(guard):
    from pydantic_ai import Agent, ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.capabilities import AbstractCapability
    from pydantic_ai.models.function import FunctionModel

    from execproof.pydantic_ai import GuardCapability

    async def script(messages, _):
        calls = [ToolCallPart("http_get", ARGUMENTS, each) for each in IDS]
        return ModelResponse(calls if len(messages) == 1 else [TextPart("Done.")])

    class Empty(AbstractCapability): ...

    hooks = [Empty()] if guard is EMPTY else [GuardCapability(guard)] if guard else []
    agent = Agent(FunctionModel(script), tools=[http_get], capabilities=hooks)
    return lambda: agent.run("Where is it?")


async def compare(framework, guard, rounds):
    """Microseconds a call: alone, guarded, and with empty hooks. They alternate, to share the load."""
    kinds = (None, guard, EMPTY) if framework in (langchain, pydantic_ai) else (None, guard)
    agents, times = list(map(framework, kinds)), [[] for _ in kinds]
    for _ in range(rounds + 1):
        for run, taken in zip(agents, times, strict=True):
            before, started = ran, time.process_time()
            await run()
            guard.flush()
            taken.append((time.process_time() - started) / CALLS * 1e6)
            assert ran - before == CALLS
    return [statistics.median(taken[1:]) for taken in times]


def hook_milliseconds(rounds):
    command = [sys.executable, "-m", "execproof", "hook", "claude-code", "--policies", str(POLICIES)]
    event = {
        "hook_event_name": "PreToolUse",
        "session_id": "s",
        "tool_name": "http_get",
        "tool_input": ARGUMENTS,
    }
    times = []
    for number in range(rounds):
        given, before = (
            json.dumps(event | {"tool_use_id": str(number)}),
            resource.getrusage(resource.RUSAGE_CHILDREN),
        )
        assert subprocess.check_output(command, input=given, text=True) == "{}\n"
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        times.append((after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime) * 1e3)
    return statistics.median(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=40)
    rounds = parser.parse_args().rounds
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(EXECPROOF_HOME=home, OPENAI_AGENTS_DISABLE_TRACING="1", LANGSMITH_TRACING="false")
        guard = Guard(POLICIES, "support")
        print("| Framework | Alone, µs a call | Guarded | Added | By empty hooks |\n|---|---|---|---|---|")
        for framework in (langchain, llamaindex, openai_agents, pydantic_ai):
            alone, guarded, *empty = asyncio.run(compare(framework, guard, rounds))
            figures = [f"{each:.0f}" for each in (alone, guarded, guarded - alone)]
            floor = f"{empty[0] - alone:.0f}" if empty else ""
            print("|", " | ".join([framework.__name__, *figures, floor]), "|")
        print(f"\nClaude Code hook: {hook_milliseconds(min(rounds, 9)):.0f} ms an event")
        guard.recorder.close()


if __name__ == "__main__":
    main()
