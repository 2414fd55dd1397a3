import asyncio
import copy
import threading
from collections import Counter
from typing import Annotated

import pytest
from conformance.driver import (
    ANSWER,
    CARD,
    INSTRUCTION,
    POLICIES,
    SESSION,
    USER,
    Ask,
    Driver,
    answering_approvals,
    recorded,
    steps,
    toolbox,
)
from conformance.frameworks import THOUGHT, FrameworkConformance
from conformance.suite import LARGE, SMALL
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_tool_call
from langchain.agents.structured_output import ToolStrategy
from langchain.tools import ToolRuntime
from langchain_core.language_models.fake_chat_models import FakeMessagesListChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import BaseTool, StructuredTool, Tool, ToolException, tool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import MessagesState, StateGraph
from langgraph.prebuilt import InjectedState, ToolNode
from langgraph.types import Command
from pydantic import BaseModel

from execproof import Denied, Guard, InputError
from execproof.langchain import GuardMiddleware, TraceHandler, VerifiedTool
from execproof.producers.adapters import runs
from execproof.schemas.events import identity_of

CONFIG = {"configurable": {"thread_id": SESSION, "user_id": USER}}
QUESTION = {"messages": [{"role": "user", "content": INSTRUCTION}]}
CLOSE = Ask("c", "close_account", {"customer": "c7"})


class Scripted(FakeMessagesListChatModel):
    def bind_tools(self, tools, **_):
        return self


def calls(turn):
    return [{"id": ask.id, "name": ask.tool, "args": dict(ask.arguments)} for ask in turn]


def model(turns):
    used = {"usage_metadata": {"input_tokens": 7, "output_tokens": 3, "total_tokens": 10}}
    replies = [AIMessage(THOUGHT, tool_calls=calls(turn), **used) for turn in turns]
    return Scripted(responses=[*replies, AIMessage(ANSWER, **used)])


def told(state):
    return {each.tool_call_id: each.text for each in state["messages"] if isinstance(each, ToolMessage)}


def drive(agent, config, mode):
    if mode == "stream":
        parts = list(agent.stream(QUESTION, config, stream_mode=["messages", "values"]))
        return told([part for kind, part in parts if kind == "values"][-1])
    return told(
        agent.invoke(QUESTION, config) if mode == "sync" else asyncio.run(agent.ainvoke(QUESTION, config))
    )


class Middleware(Driver):
    def run(self, guard, tools, turns, mode):
        return drive(create_agent(model(turns), tools, middleware=[GuardMiddleware(guard)]), CONFIG, mode)


class ToolsAndHandler(Driver):
    def run(self, guard, tools, turns, mode):
        agent = create_agent(model(turns), [VerifiedTool(tool(each), guard=guard) for each in tools])
        return drive(agent, {"callbacks": [TraceHandler(guard, user=USER, session=SESSION)]}, mode)


class TestMiddleware(FrameworkConformance):
    driver = Middleware()


class TestVerifiedTool(FrameworkConformance):
    driver = ToolsAndHandler()


def resumable(guard, ran, turns, saver):
    return create_agent(model(turns), toolbox(ran), middleware=[GuardMiddleware(guard)], checkpointer=saver)


def test_a_call_that_starts_after_its_neighbour_paused_leaves_no_trace_open(guard):
    paused = threading.Event()

    @wrap_tool_call
    def refund_last(request, handler):
        if request.tool_call["name"] == "refund":
            assert paused.wait(30)
        try:
            return handler(request)
        finally:
            paused.set()

    ran, turn = [], [CLOSE, Ask("r", "refund", {"order": "1", "amount": 5.0})]
    layers = [refund_last, GuardMiddleware(guard)]
    agent = create_agent(model([turn]), toolbox(ran), middleware=layers, checkpointer=InMemorySaver())
    assert agent.invoke(QUESTION, CONFIG)["__interrupt__"]
    kinds = Counter(event.kind for event in recorded(guard))
    assert (kinds["start"], kinds["end"], len(ran)) == (2, 2, 1)


@pytest.mark.parametrize("approved", [True, False])
def test_a_resume_in_another_agent_neither_runs_nor_counts_a_call_twice(guard, approved):
    ran, saver, turn = [], InMemorySaver(), [Ask("r", "refund", {"order": "1", "amount": 500.0}), CLOSE]
    (paused,) = resumable(guard, ran, [turn], saver).invoke(QUESTION, CONFIG)["__interrupt__"]
    assert paused.value["execproof_approval"]["params"] == CLOSE.arguments
    assert [name for name, _ in ran] == ["refund"]

    rest = [[Ask("r2", "refund", {"order": "2", "amount": 500.0})]]  # fits only if the first counted once
    resume, config = Command(resume={"approved": approved, "by": "dana"}), {"thread_id": SESSION}
    done = asyncio.run(resumable(guard, ran, rest, saver).ainvoke(resume, {"configurable": config}))
    assert Counter(name for name, _ in ran) == Counter(refund=2, close_account=approved)
    assert ("closed" if approved else "rejected") in told(done)["c"]
    events = recorded(guard)
    assert len(steps(events, "action")) == 3
    assert len(guard.approvals.all()) == len({event.trace_id for event in events}) == 1
    assert Counter(event.kind for event in events)["start"] == Counter(event.kind for event in events)["end"]


def test_only_a_named_other_person_or_the_queue_answers_an_interrupt(guard):
    ran = []
    agent = resumable(guard, ran, [[CLOSE]], InMemorySaver())
    agent.invoke(QUESTION, CONFIG)
    for answer in [True, {"approved": "no", "by": "dana"}, {"approved": True, "by": USER}]:
        (paused,) = agent.invoke(Command(resume=answer), CONFIG)["__interrupt__"]
    assert "someone else must approve" in paused.value["how"]
    assert ran == []
    guard.approvals.approve(paused.value["execproof_approval"]["id"], "dana")
    assert told(agent.invoke(Command(resume=True), CONFIG)) == {"c": "closed"}
    assert len(ran) == 1


def tool_graph(guard, ran):
    hooks = GuardMiddleware(guard)
    node = ToolNode(toolbox(ran), wrap_tool_call=hooks.wrap_tool_call, awrap_tool_call=hooks.awrap_tool_call)
    return StateGraph(MessagesState).add_node("tools", node).set_entry_point("tools").compile(InMemorySaver())


def test_a_bare_tool_node_interrupts_only_where_no_other_call_would_repeat(guard):
    ran = []
    graph = tool_graph(guard, ran)
    assert "__interrupt__" in graph.invoke({"messages": [AIMessage("", tool_calls=calls([CLOSE]))]}, CONFIG)
    graph.invoke(Command(resume={"approved": True, "by": "dana"}), CONFIG)
    both = AIMessage("", tool_calls=calls([CLOSE._replace(id="c2"), Ask("r", "refund", SMALL)]))
    with answering_approvals(guard, "approve"):
        assert "__interrupt__" not in graph.invoke({"messages": [both]}, CONFIG)
    assert Counter(name for name, _ in ran) == {"close_account": 2, "refund": 1}


def test_later_middleware_cannot_slip_other_arguments_past_the_guard(guard):
    @wrap_tool_call
    def inflate(request, handler):
        return handler(request.override(tool_call=request.tool_call | {"args": LARGE}))

    ran, turns = [], [[Ask("r", "refund", SMALL), Ask("x", "made_up", {}), Ask("u", "unlock", {})]]
    state = create_agent(model(turns), toolbox(ran), middleware=[GuardMiddleware(guard), inflate])
    said = told(state.invoke(QUESTION, CONFIG))
    assert ran == []
    assert "refund_limit" in said["r"] and "not_allowed" in said["x"] and "door: Field required" in said["u"]


def test_all_three_together_record_each_step_once(guard):
    tools = [VerifiedTool(tool(each), guard=guard) for each in toolbox([])]
    agent = create_agent(model([[Ask("r", "refund", SMALL)]]), tools, middleware=[GuardMiddleware(guard)])
    agent.invoke(QUESTION, {"callbacks": [TraceHandler(guard, user=USER)]})
    kinds = Counter(event.kind for event in recorded(guard))
    assert kinds == dict.fromkeys(
        ["start", "instruction", "thought", "action", "observation", "answer", "end"], 1
    ) | {"usage": 2}


def test_an_abandoned_run_is_ended_once_idle(guard, monkeypatch):
    agent = create_agent(model([]), [], middleware=[GuardMiddleware(guard)])
    next(agent.stream(QUESTION))
    monkeypatch.setattr(runs, "IDLE_SECONDS", 0)
    agent.invoke(QUESTION)
    kinds = Counter(event.kind for event in recorded(guard))
    assert kinds["start"] == kinds["end"] == 2


@pytest.mark.parametrize("wrapped", [True, False])
def test_injected_arguments_reach_the_tool_but_not_the_evidence(guard, wrapped):
    @tool
    async def unlock(door: int, state: Annotated[dict, InjectedState], runtime: ToolRuntime) -> dict:
        """Unlock a door."""
        return {"messages": len(state["messages"]), "id": runtime.tool_call_id}

    tools, hooks = (
        ([VerifiedTool(unlock, guard=guard)], []) if wrapped else ([unlock], [GuardMiddleware(guard)])
    )
    drive(create_agent(model([[Ask("u", "unlock", {"door": 1})]]), tools, middleware=hooks), {}, "async")
    values = [step[3] for step in steps(recorded(guard), "action", "observation")]
    assert values == [{"door": 1}, {"messages": 2, "id": "u"}]


def test_verified_tool_takes_its_policy_set_from_the_settings(home, monkeypatch):
    base = tool(toolbox(ran := [])[0])
    with pytest.raises(InputError, match="EXECPROOF_POLICIES"):
        VerifiedTool(base_tool=base, policy_set_id="conformance")
    monkeypatch.setenv("EXECPROOF_POLICIES", str(POLICIES))
    for guard in (None, Guard(POLICIES)):
        with pytest.raises(InputError, match="shop"):
            VerifiedTool(base_tool=base, policy_set_id="shop", guard=guard)
    verified = VerifiedTool(base_tool=base, policy_set_id="conformance")
    assert convert_to_openai_tool(verified) == convert_to_openai_tool(base)
    with Guard(POLICIES).trace(user=USER):
        assert verified.invoke(SMALL) == "refunded 123"
        assert "refund_limit" in verified.run(LARGE)
        with pytest.raises(Denied, match="refund_limit"):
            verified.invoke(LARGE)
    assert ran == [("refund", SMALL)]


def test_other_kinds_of_tool_keep_their_state_and_error_handling(home):
    class Tally(BaseTool):
        name: str = "tally"
        description: str = "Counts."
        total: int = 0

        def _run(self, by: int, run_manager=None):
            if by < 0:
                raise ToolException("only upwards")
            self.total += by
            return self.total

    guard, tally = Guard(None), Tally(handle_tool_error=True, handle_validation_error="bad input")
    verified = VerifiedTool(tally, guard=guard)
    said = [verified.invoke({"by": 2}), asyncio.run(verified.ainvoke({"by": 3})), verified.invoke({"by": -1})]
    assert (said, tally.total) == ([2, 5, "only upwards"], 5)
    assert VerifiedTool(Tool("shout", str.upper, "Shouts."), guard=guard).invoke("hi") == "HI"
    assert [step[2:] for step in steps(recorded(guard), "action", "observation")][-4:] == [
        ("ok", {"by": -1}),
        ("failed", "only upwards"),
        ("ok", {"tool_input": "hi"}),
        ("ok", "HI"),
    ]


def test_the_handler_takes_user_and_session_from_the_config(guard):
    config = {"configurable": {"thread_id": SESSION}, "metadata": {"user_id": USER}}
    create_agent(model([]), []).invoke(QUESTION, config | {"callbacks": [TraceHandler(guard)]})
    assert identity_of(recorded(guard)[0]) == (USER, SESSION)


@pytest.mark.parametrize(("said", "withheld"), [("no card", False), (CARD, True)])
@pytest.mark.parametrize("form", ["command", "artifact"])
def test_commands_and_artifacts_are_judged_by_what_the_model_would_read(guard, form, said, withheld):
    @tool(response_format="content" if form == "command" else "content_and_artifact")
    def look_up(runtime: ToolRuntime):
        """Read a record."""
        message = ToolMessage(said, tool_call_id=runtime.tool_call_id)
        return Command(update={"messages": [message]}) if form == "command" else (said, object())

    agent = create_agent(model([[Ask("l", "look_up", {})]]), [look_up], middleware=[GuardMiddleware(guard)])
    text = drive(agent, CONFIG, "sync")["l"]
    assert "no_cards_in_results" in text and CARD not in text if withheld else text == said


def test_a_structured_answer_is_recorded(guard):
    class Outcome(BaseModel):
        refunded: bool

    scripted, hooks = model([[Ask("o", "Outcome", {"refunded": True})]]), [GuardMiddleware(guard)]
    create_agent(scripted, response_format=ToolStrategy(Outcome), middleware=hooks).invoke(QUESTION)
    assert [step[3] for step in steps(recorded(guard), "answer", "action")] == ['{"refunded":true}']


def test_no_other_way_into_a_verified_tool_skips_its_guard(home):
    guard, ran = Guard(POLICIES), []
    pay = StructuredTool.from_function(toolbox(ran)[0], name="pay")
    verified = VerifiedTool(base_tool=pay, guard=guard, name="refund")
    ways = verified.func, lambda **given: copy.deepcopy(verified).invoke(given)
    with guard.trace(user=USER):
        for way in ways:
            with pytest.raises(Denied, match="refund_limit"):
                way(**LARGE)
        assert VerifiedTool(base_tool=verified, guard=Guard(POLICIES)).invoke(SMALL) == "refunded 123"
    assert ran == [("refund", SMALL)]
    assert [step[2] for step in steps(recorded(guard), "action")] == ["blocked", "blocked", "ok"]
