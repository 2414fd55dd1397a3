"""What the adapters that run in the agent's process share, beyond what every door does."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from conformance.driver import AGENT, ANSWER, INSTRUCTION, POLICIES, Ask, recorded, toolbox
from conformance.suite import SMALL, Conformance
from opentelemetry.sdk.trace import TracerProvider

from execproof import Denied, Guard
from execproof.schemas.events import identity_of

THOUGHT = "Let me see."  # what a driver's model says beside its tool calls; each reply uses 7 and 3 tokens


class FrameworkConformance(Conformance):
    driver = type("Abstract", (), {"lacks": ()})
    estimates_usage = ()  # modes in which the scripted model makes up its own token counts

    def add_policy(self, tmp_path, policy):
        (tmp_path / "more.yaml").write_text(f"{POLICIES.read_text()}\n  - {policy}\n")
        self.guard = Guard(tmp_path / "more.yaml", AGENT)

    def test_thoughts_and_usage_are_recorded_and_the_trace_ends(self, mode):
        self.play(mode, [("refund", SMALL)])
        assert [step[3] for step in self.evidence("thought")] == [THOUGHT]
        used = [step[3] for step in self.evidence("usage")]
        counts = [(each["input_tokens"], each["output_tokens"]) for each in used]
        assert len(counts) == 2 if mode in self.estimates_usage else counts == [(7, 3), (7, 3)]
        events = recorded(self.guard)
        assert len({event.writer for event in events}) == 1
        assert events[-1].kind == "end"

    def test_a_run_joins_the_active_trace_and_takes_its_user(self, mode):
        with self.guard.trace(user="u2", session="s2") as trace:
            self.play(mode, [("refund", SMALL)])
        events = recorded(self.guard)
        assert {event.trace_id.hex() for event in events} == {trace.id}
        assert [identity_of(event) for event in events if event.kind == "start"] == [("u2", "s2")]

    def test_a_run_takes_the_id_of_the_opentelemetry_trace(self, mode):
        with TracerProvider().get_tracer("shop").start_as_current_span("request") as span:
            self.play(mode, [("refund", SMALL)])
        expected = span.get_span_context().trace_id.to_bytes(16)
        assert {event.trace_id for event in recorded(self.guard)} == {expected}

    def test_runs_at_the_same_time_have_a_trace_each(self):
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda _: self.play("async", [("refund", SMALL)]), range(3)))
        actions = [event.trace_id for event in recorded(self.guard) if event.kind == "action"]
        assert len(set(actions)) == len(actions) == 3

    @pytest.mark.parametrize("sub_agent", [AGENT, "clerk"])
    def test_a_sub_agent_joins_the_trace_but_cannot_speak_for_the_user(self, sub_agent):
        guard = self.guard if sub_agent == AGENT else Guard(POLICIES, sub_agent)

        def delegate(task: str) -> str:
            """Hand a task to another agent."""
            return self.driver.run(guard, toolbox(self.ran), [[Ask("inner", "refund", SMALL)]], "async")[
                "inner"
            ]

        told = self.driver.run(self.guard, [delegate], [[Ask("outer", "delegate", {"task": "x"})]], "async")
        assert "refunded 123" in told["outer"]
        events = recorded(self.guard)
        assert len({event.trace_id for event in events}) == 1
        calls = [(event.tool, event.agent) for event in events if event.kind == "action"]
        assert calls == [("delegate", AGENT), ("refund", sub_agent)]
        assert [step[3] for step in self.evidence("instruction", "answer")] == [INSTRUCTION, ANSWER]

    def test_a_function_that_is_also_decorated_is_one_call_with_the_decorators_options(self, mode):
        tools = [self.guard.tool(tool, record="digest") for tool in toolbox(self.ran)]
        turns = [[Ask(f"c{n}", "refund", {"order": "1", "amount": 400.0})] for n in range(3)]
        told = self.driver.run(self.guard, tools, [*turns, [Ask("l", "look_up", {"customer": "c7"})]], mode)
        assert [name for name, _ in self.ran] == ["refund", "refund", "look_up"]
        assert "refund_limit" in told["c2"] and "no_cards_in_results" in told["l"]
        actions = self.evidence("action")
        assert [step[2] for step in actions] == ["ok", "ok", "blocked", "ok"]
        assert all(step[3].keys() == {"sha256", "bytes"} for step in actions)

    def test_other_guarded_calls_inside_a_tool_are_decided_on_their_own(self):
        inner = self.guard.tool(toolbox(self.ran)[0])

        def refund(order: str, amount: float) -> str:
            """Refund an order, and more."""
            with suppress(Denied):
                inner(order, 900.0)
            return inner(order, amount) + inner(order, amount)

        self.driver.run(self.guard, [refund], [[Ask("c", "refund", SMALL)]], "async")
        assert self.ran == [("refund", SMALL)] * 2
        assert [step[2] for step in self.evidence("action")] == ["ok", "blocked", "ok"]

    def test_policies_see_the_instruction(self, tmp_path):
        asked = "trace.last_instruction.contains(action.params.order)"
        self.add_policy(tmp_path, f"{{policy_id: asked_for, effect: DENY, conditions: ['{asked}']}}")
        told = self.play("async", [("refund", SMALL | {"order": "999"})], [("refund", SMALL)])
        assert "asked_for" in told[0]
        assert self.ran == [("refund", SMALL)]

    @pytest.mark.parametrize(("stage", "calls"), [("instruction", 0), ("answer", 1)])
    def test_a_refused_instruction_or_answer_ends_the_run(self, mode, tmp_path, stage, calls):
        self.add_policy(tmp_path, f"{{policy_id: hush, stage: {stage}, effect: DENY}}")
        with pytest.raises(Denied, match="hush"):
            self.play(mode, [("refund", SMALL)])
        assert len(self.ran) == calls
        assert recorded(self.guard)[-1].kind == "end"
