"""A call that one process admits and another finishes, on one unbroken chain."""

from typing import Any, Self

import msgspec

from execproof.policies.engine import Decision
from execproof.policies.ledger import Held
from execproof.policies.step import ACTION_STAGE, Record
from execproof.producers.call import Call, ToolOptions
from execproof.producers.capture import capture
from execproof.producers.trace import Trace, Writer
from execproof.schemas.events import ALLOW
from execproof.spool.chain import Chain


class Ticket(msgspec.Struct):
    """It holds no argument or result. Redeem it once: a second use would fork the chain."""

    trace_id: str
    agent: str
    writer: bytes
    position: int
    head: bytes
    call: str
    tool: str
    held: tuple[Held, ...]


class SuspendedCall(Call):
    @staticmethod
    def ticket(call: Call) -> Ticket:
        """The call must be the last thing that this process records on its chain."""
        chain, held = call._writer.chain, tuple(call._decision.held) if call._decision else ()
        return Ticket(
            call.trace.id, chain.agent, chain.writer, chain.position, chain.head, call.id, call.tool, held
        )

    @classmethod
    def redeem(cls, ticket: Ticket, trace: Trace, params: Any) -> Self:
        """`trace` is new, with the ticket's id and the identity that the first process gave it."""
        chain = Chain(bytes.fromhex(ticket.trace_id), ticket.agent)
        chain.writer, chain.position, chain.head = ticket.writer, ticket.position, ticket.head
        trace._writer = writer = Writer(trace.spool(), chain)
        writer.attempted.add(ticket.tool)
        call = cls(trace, ticket.tool, params, ToolOptions(), None)
        call.id, call.params = ticket.call, capture(params)
        call._engine, call._decision = trace.guard.engine(), None
        if call._engine:
            trace.guard.announce(call._engine)
            call.step = trace.step(writer, ACTION_STAGE, ticket.tool, trace.now(), {})
            record = Record(call._engine.policies.digest)
            call._decision = Decision(ALLOW, False, record, action_id=ticket.call, held=ticket.held)
        return call
