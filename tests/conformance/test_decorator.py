"""The suite on `@guard.tool` itself, which is what every other door must match."""

from conformance.driver import ANSWER, INSTRUCTION, SESSION, USER, Driver, in_parallel
from conformance.suite import Conformance

from execproof import Denied


class Decorator(Driver):
    modes = ("sync",)
    lacks = frozenset({"coercion"})

    def run(self, guard, tools, turns, mode):
        guarded = {tool.__name__: guard.tool(tool) for tool in tools}

        def call(ask):
            try:
                return guarded[ask.tool](**ask.arguments)
            except Denied as denied:
                return str(denied)

        with guard.trace(user=USER, session=SESSION) as trace:
            trace.instruction(INSTRUCTION)
            told = in_parallel(trace.bind(call), turns)
            trace.answer(ANSWER)
        return told


class TestDecorator(Conformance):
    driver = Decorator()
