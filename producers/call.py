"""One tool call: decided and recorded before it runs, and its result judged before anyone sees it."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import TYPE_CHECKING, Any, Literal

from execproof.policies.forking import unforked
from execproof.policies.functions.unread import UNREAD
from execproof.policies.step import ACTION_STAGE, RESULT_STAGE, Step
from execproof.policies.values import is_sensitive
from execproof.producers.capture import capture
from execproof.producers.content import encode
from execproof.producers.refusals import ARGUMENTS_CHANGED, UNRECORDED, Denied
from execproof.producers.trace import Trace
from execproof.schemas.errors import InputError
from execproof.schemas.events import (
    ACTION,
    ALLOW,
    BLOCKED,
    CRITICAL,
    FAILED,
    MAX_NAME_BYTES,
    OBSERVATION,
    REQUIRE_APPROVAL,
    to_json,
)

if TYPE_CHECKING:
    from execproof.policies.engine import Decision, Engine

Level = Literal["digest", "full", "critical"]

_FLAGS = {"digest": 0, "full": 0, "critical": CRITICAL}
_IMMUTABLE = frozenset((str, int, float, bool, type(None)))

log = logging.getLogger("execproof")


@dataclass(frozen=True, slots=True)
class ToolOptions:
    record: Level = "full"
    failed: Callable[[Any], object] | None = None  # says which returned values are failures
    cost: Any = None  # a number, or a function of the parameters, as `action.cost`
    wait: bool = True  # for an approval; else raise ApprovalPending

    def __post_init__(self) -> None:
        if self.record not in tuple(_FLAGS):
            raise InputError(f"record is 'digest', 'full' or 'critical', not {self.record!r}")


def checked_name(name: str, of: str) -> str:
    if not isinstance(name, str) or not name or len(name.encode(errors="replace")) > MAX_NAME_BYTES:
        raise InputError(f"the name of {of} is text of 1 to {MAX_NAME_BYTES} bytes")
    return name if name.isascii() else str(capture(name))


class Call:
    """Returned by `Guard.begin` once the tool may run. End it with `finish` or `fail`."""

    __slots__ = (
        "_decision", "_detail", "_ended", "_engine", "_now", "_writer",
        "arguments", "id", "options", "params", "step", "tool", "trace",
    )  # fmt: skip

    step: Step
    _engine: "Engine | None"
    _decision: "Decision | None"

    def __init__(
        self, trace: Trace, tool: str, params: Any, options: ToolOptions, call_id: str | None
    ) -> None:
        self.trace, self.tool, self.options, self.arguments = trace, tool, options, params
        try:
            self._writer = trace.hold()
        except OSError as error:
            raise self.unrecorded(error) from error
        self._ended = False
        self.id = next(self._writer.ids)
        self._detail: dict[str, Any] = {"id": self.id}
        if call_id:
            self._detail["call_id"] = capture(str(call_id)[:256])

    @property
    def verdict(self) -> str:
        return self._decision.verdict if self._decision else ALLOW

    @property
    def result_may_be_withheld(self) -> bool:
        return bool(self._engine and self._engine.policies.plan(RESULT_STAGE, self.tool).inline)

    def snapshot(self) -> Any:
        """The arguments as they are now."""
        return capture(self.arguments)

    def decide(self, params: Any, approval_id: str | None = None) -> "Decision | None":
        """Returns the decision if the call must wait for a person."""
        trace = self.trace
        self.params, self._now = params, trace.now()
        self._engine = engine = trace.guard.engine()
        self._decision = None
        if engine is None:
            return None
        self.step = step = trace.step(self._writer, ACTION_STAGE, self.tool, self._now, self._detail)
        step.params = params
        if self.options.cost is not None:
            step.cost = self._detail["cost"] = self._estimate()
        if approval_id:
            self._detail["approval"] = approval_id
        try:
            trace.guard.announce(engine)
        except OSError as error:
            raise self.unrecorded(error) from error
        approved = approval_id is not None
        self._decision = decision = engine.decide(step, self.id, trace.enforce, approved, new_id=not approved)
        self._detail["policy"] = decision.record
        return decision if decision.blocked and decision.verdict == REQUIRE_APPROVAL else None

    def admit(self, refusal: str = "") -> None:
        """Record the action under its verdict. Raises `Denied` unless the tool may now run."""
        decision, writer, level = self._decision, self._writer, self.options.record
        verdict, blocked = (decision.verdict, decision.blocked) if decision else (ALLOW, False)
        try:
            content, flags = encode(self.params, self._detail, False, level == "digest")
            flags |= self.trace.flags | _FLAGS[level] | (BLOCKED if blocked else 0)
            parts = self._now, ACTION, self.tool, verdict, flags, to_json(self._detail), content
            writer.spool.append(writer.chain, parts)
        except Exception as error:
            if self._engine and decision:
                self._engine.undo(decision)
            raise self.unrecorded(error) from error
        if decision and blocked:
            raise Denied(f"{decision.message} {refusal}".rstrip(), decision.policy_ids, self.trace.id)
        writer.attempted.add(self.tool)
        if decision and decision.reads_params and self._has_changed():
            raise self.abort()

    def abort(self) -> Denied:
        """End an admitted call whose arguments are no longer the ones that were judged."""
        message = f"The call to {self.tool} was denied, because its arguments changed after the verdict."
        self.fail(message)
        return Denied(message, (ARGUMENTS_CHANGED,), self.trace.id)

    def _has_changed(self) -> bool:
        """Another thread may have run while the decision waited for a store, for OPA or for the disk."""
        arguments = self.arguments
        flat = type(arguments) is dict and _IMMUTABLE.issuperset(map(type, arguments.values()))
        return not (flat and arguments == self.params) and to_json(self.snapshot()) != to_json(self.params)

    def finish(self, result: Any, *, failed: bool = False) -> None:
        """Record what the tool returned. Raises `Denied` if the caller must not see it."""
        if not self._ended:
            try:
                ok = not (failed or (self.options.failed and self._is_failure(result)))
                with unforked.lock:
                    self._observe(capture(result), ok, returned=True)
            finally:
                self.release()

    def fail(self, error: BaseException | str, yielded: Any = None) -> None:
        """Record that the tool raised, with what it had already handed over."""
        if not self._ended:
            try:
                text = _describe(error)
                outcome = {"yielded": yielded, "error": text} if yielded else text
                with unforked.lock:
                    self._observe(capture(outcome), ok=False, returned=False)
            finally:
                self.release()

    def raised(self, error: BaseException, yielded: Any = None, *, told: bool = False) -> None:
        """`fail`, for an error that is passed on. Raises `Denied` if its text must not be.

        One that the model is `told` is judged as any result. Others are judged only if a policy objects
        to their words, since one about the shape or size of the tool's results says nothing of its errors.
        """
        try:
            if isinstance(error, Exception) and not self._ended and self.result_may_be_withheld:
                text = _describe(error)
                if told or self._is_objected_to(text):
                    self.finish(text, failed=True)
        except Denied as denied:
            raise denied from None  # a traceback would show what was withheld
        finally:
            self.fail(error, yielded)  # unless it has just been finished

    def _is_objected_to(self, text: str) -> bool:
        with unforked.lock:
            step = self._result_step(capture(text), self.trace.now(), {})
            return bool(self._engine and self._engine.policies.plan(RESULT_STAGE, self.tool).objects_to(step))

    def _result_step(self, result: Any, now: int, detail: dict[str, Any]) -> Step:
        step = self.trace.step(self._writer, RESULT_STAGE, self.tool, now, detail)
        step.params, step.cost, step.result = self.params, self.step.cost, result
        return step

    def release(self) -> None:
        """End the call with no result, as when it was refused or its result is never seen."""
        if not self._ended:
            self._ended = True
            self.trace.release(self._writer)

    def _observe(self, result: Any, ok: bool, returned: bool) -> None:
        trace, writer, engine, level = self.trace, self._writer, self._engine, self.options.record
        if ok:
            writer.succeeded.add(self.tool)
        now, decision = trace.now(), None
        detail: dict[str, Any] = {"id": self.id}
        if engine and self._decision:
            if returned and engine.applies(RESULT_STAGE, self.tool):
                decision = engine.decide(self._result_step(result, now, detail), self.id, trace.enforce)
            if record := engine.finished(
                self.step, self._decision, ok, decision.record if decision else None
            ):
                detail["policy"] = record
        verdict, blocked = (decision.verdict, decision.blocked) if decision else ("", False)
        if writer.spool is trace.spool():  # else the tool forked, and the parent records the result
            # An import withholds nothing, but what it would have withheld is masked all the same.
            content, flags = encode(result, detail, bool(decision and decision.message), level == "digest")
            flags |= trace.flags | _FLAGS[level] | (BLOCKED if blocked else 0) | (0 if ok else FAILED)
            writer.report((now, OBSERVATION, self.tool, verdict, flags, to_json(detail), content))
        if decision and blocked:
            raise Denied(decision.message, decision.policy_ids, trace.id, ran=True)

    def _estimate(self) -> Any:
        cost = self.options.cost
        try:
            estimate = capture(cost(self.arguments) if callable(cost) else cost)
            if (
                type(estimate) in (int, float, Decimal)
                and math.isfinite(estimate)
                and not is_sensitive(estimate)
            ):
                return estimate
        except Exception as error:  # its text is not logged, since it may quote an argument
            log.error("the cost of %s could not be estimated: %s", self.tool, type(error).__name__)
        return {UNREAD: "the cost could not be estimated"}  # doubt, which a budget denies

    def _is_failure(self, result: Any) -> bool:
        try:
            return bool(self.options.failed and self.options.failed(result))
        except Exception as error:  # calling it a failure would give back what a limit has counted
            log.error("`failed` raised %s, so %s counts as a success", type(error).__name__, self.tool)
            return False

    def unrecorded(self, error: Exception) -> Denied:
        log.error("a call to %s is refused because it cannot be recorded: %r", self.tool, error)
        message = f"The call to {self.tool} was denied, because it could not be recorded."
        return Denied(message, (UNRECORDED,), self.trace.id)


def _describe(error: BaseException | str) -> str:
    if isinstance(error, str):
        return error
    try:
        return f"{type(error).__name__}: {error}"
    except Exception:
        return type(error).__name__
