"""The suite on `@guard.tool` itself, which is what every other door must match."""

from concurrent.futures import ThreadPoolExecutor

from conformance.driver import ANSWER, INSTRUCTION, SESSION, USER, Driver
from conformance.suite import Conformance

from execproof import Denied


class Decorator(Driver):
    modes = ("sync",)
    lacks = frozenset({"coercion"})

    def run(self, guard, tools, turns, mode):
        guarded = {tool.__name__: guard.tool(tool) for tool in tools}

        def call(ask):
            try:
                return ask.id, guarded[ask.tool](**ask.arguments)
            except Denied as denied:
                return ask.id, str(denied)

        with guard.trace(user=USER, session=SESSION) as trace, ThreadPoolExecutor() as pool:
            trace.instruction(INSTRUCTION)
            told = dict(pair for turn in turns for pair in pool.map(trace.bind(call), turn))
            trace.answer(ANSWER)
        return told


class TestDecorator(Conformance):
    driver = Decorator()
