"""A trace: the steps that one task takes, and this process's chain within it."""

import functools
import itertools
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar, Token
from decimal import Decimal
from typing import TYPE_CHECKING, Any, Final, ParamSpec, Protocol, Self, TypeVar

from execproof.policies.forking import unforked
from execproof.policies.step import USAGE_STAGE, Step
from execproof.producers.capture import capture
from execproof.producers.content import encode
from execproof.producers.refusals import Denied
from execproof.schemas import events
from execproof.schemas.errors import InputError, Unavailable
from execproof.schemas.events import BLOCKED, FAILED, UNTIMED, to_json
from execproof.spool.chain import Chain, Parts

if TYPE_CHECKING:
    from execproof.policies.engine import Decision, Engine
    from execproof.producers.guard import Guard

P = ParamSpec("P")
R = TypeVar("R")

FROM_ANOTHER_WRITER: Final = -1  # stands for the position of an instruction that this chain does not hold

active: ContextVar["Trace | None"] = ContextVar("execproof.trace", default=None)


class Spool(Protocol):
    lock: Any

    def append(self, chain: Chain, parts: Parts) -> int: ...

    def defer(self, chain: Chain, parts: Parts) -> None: ...

    def sign_ahead(self, chain: Chain) -> None: ...


class Writer:
    """A chain, open while anything holds it: the trace's `with` block, or a call that is running."""

    __slots__ = ("attempted", "chain", "holds", "ids", "spool", "succeeded")

    def __init__(self, spool: Spool, chain: Chain) -> None:
        self.spool, self.chain = spool, chain
        self.holds = 0
        self.attempted: set[str] = set()
        self.succeeded: set[str] = set()
        self.ids = map(f"{chain.writer.hex()}.{{}}".format, itertools.count(1))

    def report(self, parts: Parts) -> None:
        """Record what has already happened. If the disk refuses, it is kept and written later."""
        try:
            self.spool.append(self.chain, parts)
        except OSError:
            self.spool.defer(self.chain, parts)


def new_trace_id(given: str | None = None) -> str:
    """The given id or `traceparent`; else the active OpenTelemetry trace's; else a random one."""
    if given is not None:
        found = re.fullmatch(r"([0-9a-f]{32})|[0-9a-f]{2}-([0-9a-f]{32})-.+", given.strip().lower())
        if not found or not int(found[1] or found[2], 16):
            raise InputError(f"{given[:80]!r} is not a trace id (32 hex digits) or a W3C traceparent")
        return found[1] or found[2]
    if current_span := getattr(sys.modules.get("opentelemetry.trace"), "get_current_span", None):
        span = current_span().get_span_context()
        if span.is_valid:
            return f"{span.trace_id:032x}"
    return os.urandom(16).hex()


def _context(user: Mapping[str, Any] | str | None, context: Mapping[str, Any] | None) -> dict[str, Any]:
    with unforked.lock:
        merged: dict[str, Any] = capture(dict(context)) if context else {}
        found = capture(user)
    if user is not None:
        merged["user"] = found if type(found) is dict else {"id": found}
    elif merged.get("user") is None:  # the record cannot tell a null user from none
        merged.pop("user", None)
    return merged


class Trace:
    """Made by `Guard.trace`. Its user, session and context are fixed then. Threads may share one."""

    flags = 0  # on every event
    enforce = True

    def __init__(
        self,
        guard: "Guard",
        trace_id: str,
        agent: str,
        user: Mapping[str, Any] | str | None = None,
        session: str | None = None,
        context: Mapping[str, Any] | None = None,
        instruction: str | None = None,
    ) -> None:
        if context is not None and not isinstance(context, Mapping):
            raise InputError(f"a trace's context is a mapping, not {type(context).__name__}")
        self.guard, self.id, self.agent = guard, trace_id, agent
        self.session: str | None = None if session is None else capture(str(session))
        self.context: dict[str, Any] = _context(user, context) if context or user is not None else {}
        self._writer: Writer | None = None
        self._opened: list[Writer] = []
        self._tokens: list[Token[Trace | None]] = []
        self._guests: dict[Guard, Trace] = {}
        self._instruction: tuple[Writer | None, int, str | None] = None, FROM_ANOTHER_WRITER, instruction

    def __enter__(self) -> Self:
        self.open()
        self._tokens.append(active.set(self))
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            active.reset(self._tokens.pop())
        except ValueError:  # left in another context than it was entered in, as a generator's can be
            if active.get() is self:
                active.set(None)
        self.close(failed=exception[0] is not None)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *exception: object) -> None:
        self.__exit__(*exception)

    def open(self) -> Self:
        """With `close`, for callers that cannot use a `with` block. It does not make the trace active."""
        with self._recording():
            self._opened.append(self.hold())
        return self

    def close(self, failed: bool = False) -> None:
        """The trace ends once its running calls have. A later step joins it as another writer."""
        while self._guests:
            self._guests.popitem()[1].close()
        if self._opened:
            self.release(self._opened.pop(), failed)

    @contextmanager
    def activate(self) -> Iterator[Self]:
        """Make guarded calls in this block belong to the trace, as in another thread."""
        token = active.set(self)
        try:
            yield self
        finally:
            active.reset(token)

    def bind(self, function: Callable[P, R]) -> Callable[P, R]:
        """The function, running in this trace on whichever thread calls it."""

        @functools.wraps(function)
        def bound(*args: P.args, **kwargs: P.kwargs) -> R:
            with self.activate():
                return function(*args, **kwargs)

        return bound

    def handoff(self) -> dict[str, Any]:
        """What another process passes to `guard.trace(**handoff)` to join this trace. It is not masked."""
        return {
            "trace_id": self.id,
            "session": self.session,
            "context": capture(self.context),
            "instruction": self._instruction[2],
        }

    def instruction(self, text: str) -> None:
        """What the user asked. Raises `Denied` if an instruction policy refuses it."""
        self.note(events.INSTRUCTION, text)

    def thought(self, text: str) -> None:
        self.note(events.THOUGHT, text)

    def answer(self, text: str) -> None:
        """What the agent replies. Call it before sending: it raises `Denied` if an answer policy refuses."""
        self.note(events.ANSWER, text)

    def usage(
        self, input_tokens: int = 0, output_tokens: int = 0, cost: float | Decimal = 0, model: str = ""
    ) -> None:
        """What a model call used, for budgets."""
        used = {"model": model, "input_tokens": input_tokens, "output_tokens": output_tokens, "cost": cost}
        self.note(events.USAGE, used)

    def note(self, kind: str, value: Any, detail: dict[str, Any] | None = None) -> None:
        """Record a step other than a call, and decide it if policies have a stage of that name."""
        with self._recording():
            snapshot, engine, writer = capture(value), self.guard.engine(), self.hold()
            try:
                decision = self._note(writer, engine, kind, snapshot, dict(detail or ()))
            finally:
                self.release(writer)
        if decision and decision.blocked:
            raise Denied(decision.message, decision.policy_ids, self.id)

    def _note(
        self, writer: Writer, engine: "Engine | None", kind: str, snapshot: Any, detail: dict[str, Any]
    ) -> "Decision | None":
        now, decision = self.now(), None
        if engine and engine.applies(kind):
            step = self.step(writer, kind, "", now, detail)
            setattr(step, "usage" if kind == USAGE_STAGE else "text", snapshot)
            self.guard.announce(engine)
            decision = engine.decide(step, next(writer.ids), self.enforce, new_id=True)
            detail["policy"] = decision.record
        verdict, blocked = (decision.verdict, decision.blocked) if decision else ("", False)
        content, flags = encode(snapshot, detail, personal=blocked)
        flags |= self.flags | (BLOCKED if blocked else 0)
        parts = now, kind, "", verdict, flags, to_json(detail) if detail else b"", content
        position = writer.spool.append(writer.chain, parts)
        if kind == events.INSTRUCTION and not blocked:
            self._instruction = writer, position, snapshot
        return decision

    # The rest serves `Call` and `Guard`.

    def now(self) -> int:
        return time.time_ns() // 1000

    def spool(self) -> Spool:
        return self.guard.recorder.writer

    def for_guard(self, guard: "Guard") -> "Trace":
        """Another Guard's place in this trace, such as a sub-agent's in the same process."""
        guest = self._guests.get(guard)
        if guest is None:
            guest = Trace(guard, self.id, guard.agent, None, self.session, self.context)
            if self._opened and (guest := self._guests.setdefault(guard, guest))._writer is None:
                guest.open()
        guest._instruction = self._instruction
        return guest

    def step(self, writer: Writer, stage: str, tool: str, now: int, detail: dict[str, Any]) -> Step:
        """What policies see, but for the step's own value. Notes in `detail` which instruction they saw."""
        holder, position, text = self._instruction
        if holder is writer:
            detail["instruction"] = position
        else:
            detail["instruction"] = None if text is None else FROM_ANOTHER_WRITER
        moment = None if self.flags & UNTIMED else now
        return Step(
            stage, tool, None, self.agent, self.context, self.session, self.id, moment, text,
            writer.attempted, writer.succeeded,
        )  # fmt: skip

    def hold(self) -> Writer:
        spool = self.spool()
        with spool.lock:
            writer = self._writer
            # After a fork the spool is a new one, and the old chain stays the parent's.
            if writer is None or writer.spool is not spool:
                writer = self._start(spool)
                self._writer = writer
            writer.holds += 1
        return writer

    def release(self, writer: Writer, failed: bool = False) -> None:
        if writer.spool is self.spool():
            with writer.spool.lock:
                writer.holds -= 1
                if not writer.holds:
                    self._writer = None
                    flags = self.flags | (FAILED if failed else 0)
                    writer.report((self.now(), events.END, "", "", flags, b"", b""))
                    writer.spool.sign_ahead(writer.chain)

    def _start(self, spool: Spool) -> Writer:
        writer = Writer(spool, Chain(bytes.fromhex(self.id), self.agent))
        detail, content, flags = self._start_detail(), b"", 0
        if self.context or self.session is not None:
            context = dict(self.context)
            declared = {"user": context.pop("user", None), "session": self.session, "context": context}
            content, flags = encode(declared, detail)
        encoded = to_json(detail) if detail else b""
        spool.append(writer.chain, (self.now(), events.START, "", "", flags | self.flags, encoded, content))
        return writer

    def _start_detail(self) -> dict[str, Any]:
        return {}

    @contextmanager
    def _recording(self) -> Iterator[None]:
        try:
            with unforked.lock:
                yield
        except OSError as error:
            raise Unavailable(f"cannot write to the spool in {self.guard.settings.home}: {error}") from error
