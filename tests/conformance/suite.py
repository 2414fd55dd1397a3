"""The behaviour that every adapter and gateway shares. Subclass `Conformance` and set `driver`."""

from collections import Counter
from contextlib import suppress

import pytest
from conformance.driver import (
    AGENT,
    ANSWER,
    CARD,
    INSTRUCTION,
    SESSION,
    USER,
    Ask,
    answering_approvals,
    recorded,
    steps,
    toolbox,
)

from execproof.schemas.events import identity_of

SMALL, LARGE = {"order": "123", "amount": 40.0}, {"order": "123", "amount": 900.0}


def needs(ability):
    def mark(test):
        test.needs = ability
        return test

    return mark


class Conformance:
    driver = None

    def __init_subclass__(cls):
        for name, test in vars(Conformance).items():
            if getattr(test, "needs", None) in cls.driver.lacks:
                setattr(cls, name, None)

    def pytest_generate_tests(self, metafunc):
        if "mode" in metafunc.fixturenames:
            metafunc.parametrize("mode", self.driver.modes)

    @pytest.fixture(autouse=True)
    def _fresh(self, guard):
        self.guard, self.ran = guard, []

    def play(self, mode, *turns):
        """Each turn is a list of `(tool, arguments)`. Returns what the model was told, in that order."""
        asks = [[Ask(f"call_{t}_{n}", *call) for n, call in enumerate(turn)] for t, turn in enumerate(turns)]
        told = self.driver.run(self.guard, toolbox(self.ran), asks, mode)
        return [told[ask.id] for turn in asks for ask in turn]

    def evidence(self, *kinds):
        return steps(recorded(self.guard), *kinds)

    def test_a_denied_call_never_runs_and_the_model_carries_on(self, mode):
        told = self.play(mode, [("refund", LARGE)], [("wipe", {"disk": "c"})], [("refund", SMALL)])
        assert self.ran == [("refund", SMALL)]
        assert "refund_limit" in told[0] and "At most 500 a refund" in told[0]
        assert "execproof.not_allowed" in told[1]
        assert "refunded 123" in told[2]

    def test_the_evidence_is_the_same_through_every_door(self, mode):
        self.play(mode, [("refund", LARGE)], [("refund", SMALL)])
        expected = [("action", "refund", "blocked", LARGE), ("action", "refund", "ok", SMALL)]
        if "results" not in self.driver.lacks:
            expected.append(("observation", "refund", "ok", "refunded 123"))
        if "text" not in self.driver.lacks:
            expected = [("instruction", "", "ok", INSTRUCTION), *expected, ("answer", "", "ok", ANSWER)]
        assert self.evidence("instruction", "action", "observation", "answer") == expected
        events = recorded(self.guard)
        assert [event.verdict for event in events if event.kind == "action"] == ["DENY", "ALLOW"]
        assert len({event.trace_id for event in events}) == 1
        assert {event.agent for event in events} == {AGENT}
        assert {identity_of(event) for event in events if event.kind == "start"} == {(USER, SESSION)}

    def test_an_approved_call_runs_once(self, mode):
        with answering_approvals(self.guard, "approve"):
            told = self.play(mode, [("close_account", {"customer": "c7"})])
        assert self.ran == [("close_account", {"customer": "c7"})]
        assert "closed" in told[0]
        assert self.evidence("action") == [("action", "close_account", "ok", {"customer": "c7"})]
        assert [step[3]["status"] for step in self.evidence("approval")] == ["pending", "approved"]

    def test_a_rejected_call_never_runs(self, mode):
        with answering_approvals(self.guard, "reject"):
            told = self.play(mode, [("close_account", {"customer": "c7"})])
        assert self.ran == []
        assert "rejected" in told[0]
        assert self.evidence("action") == [("action", "close_account", "blocked", {"customer": "c7"})]

    @needs("results")
    def test_a_withheld_result_reaches_neither_the_model_nor_the_spool(self, mode):
        told = self.play(mode, [("look_up", {"customer": "c7"})])
        assert self.ran == [("look_up", {"customer": "c7"})]
        assert "no_cards_in_results" in told[0] and CARD not in told[0]
        assert [step[2] for step in self.evidence("observation")] == ["blocked"]
        assert not any(CARD.encode() in event.content for event in recorded(self.guard))

    @needs("results")
    def test_a_raising_tool_is_recorded_as_failed(self, mode):
        with suppress(Exception):  # whether the run goes on is the framework's choice
            self.play(mode, [("crash", {"why": "out of paper"})])
        assert self.ran == [("crash", {"why": "out of paper"})]
        assert [step[:3] for step in self.evidence("action", "observation")] == [
            ("action", "crash", "ok"),
            ("observation", "crash", "failed"),
        ]

    @needs("results")
    def test_an_error_that_the_model_would_read_is_judged_like_a_result(self, mode):
        def crash(why: str) -> str:
            """Fail."""
            raise self.driver.error_for_the_model(f"{why} {CARD}")

        told = self.driver.run(self.guard, [crash], [[Ask("c", "crash", {"why": "declined"})]], mode)["c"]
        assert "no_cards_in_results" in told and CARD not in told
        assert [step[2] for step in self.evidence("observation")] == ["blocked"]

    def test_parallel_calls_share_one_trace_and_one_limit(self, mode):
        told = self.play(mode, [("refund", {"order": str(n), "amount": 400.0}) for n in range(4)])
        paid = {arguments["order"] for _, arguments in self.ran}
        assert len(self.ran) == len(paid) == 2
        for order, text in enumerate(told):
            assert (f"refunded {order}" if str(order) in paid else "refund_limit") in text
        assert Counter(step[2] for step in self.evidence("action")) == {"ok": 2, "blocked": 2}
        assert len({event.trace_id for event in recorded(self.guard)}) == 1

    @needs("coercion")
    def test_policies_judge_what_the_tool_will_receive(self, mode):
        told = self.play(mode, [("unlock", {"door": "13"})], [("unlock", {"door": "7"})])
        assert self.ran == [("unlock", {"door": 7, "quietly": False})]
        assert "not_the_vault" in told[0]
        assert self.evidence("action") == [
            ("action", "unlock", "blocked", {"door": 13, "quietly": False}),
            ("action", "unlock", "ok", {"door": 7, "quietly": False}),
        ]

    def test_if_execproof_fails_the_tool_does_not_run(self, mode, monkeypatch):
        self.play(mode, [("refund", SMALL)])
        self.driver.sabotage(monkeypatch, "decide")
        with suppress(Exception):
            self.play(mode, [("refund", SMALL | {"order": "124"})])
        assert self.ran == [("refund", SMALL)]

    @needs("results")
    def test_if_execproof_fails_on_a_result_the_model_does_not_see_it(self, mode, monkeypatch):
        self.driver.sabotage(monkeypatch, "_observe")
        told = []
        with suppress(Exception):
            told = self.play(mode, [("look_up", {"customer": "c7"})])
        assert self.ran == [("look_up", {"customer": "c7"})]
        assert CARD not in str(told)
