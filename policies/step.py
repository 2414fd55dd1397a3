"""What a policy decides on, and what is recorded of the decision."""

from collections.abc import Collection
from typing import Any, Final

import msgspec

ACTION_STAGE: Final = "action"
RESULT_STAGE: Final = "result"
USAGE_STAGE: Final = "usage"

NOT_ALLOWED: Final = "execproof.not_allowed"  # no ALLOW policy permits the call
UNCOUNTED: Final = "execproof.uncounted"  # a limit needs this call counted, and it cannot be

# How a history fact was answered.
NO: Final = 0
BY_WRITER: Final = 1  # from this writer's own earlier calls
BY_STORE: Final = 2  # from the state store: another writer or trace
UNANSWERED: Final = 3


class Step(msgspec.Struct, gc=False):
    """One step of an agent, in JSON-like values: dict, list, str, int, float, Decimal, bool, None."""

    stage: str  # action, result, instruction, answer or usage
    tool: str = ""
    params: Any = None
    agent: str = ""
    context: Any = None  # the trace's context, with the user under "user"
    session: str | None = None
    trace_id: str = ""
    now: int | None = None  # microseconds since 1970; None where an import has no times
    last_instruction: str | None = None
    attempted: Collection[str] = ()  # tools that this writer has run in this trace
    succeeded: Collection[str] = ()
    result: Any = None
    text: str | None = None
    cost: Any = None  # the tool's own estimate, before it runs
    usage: Any = None  # {"model", "input_tokens", "output_tokens", "cost"}


class Count(msgspec.Struct, omit_defaults=True, gc=False):
    """One reading of a counter, and what the step then added."""

    name: str
    key: str  # a keyed hash of the set, counter, window and `per` values
    ordinal: int  # of this addition for the key, from 1; with no addition, of the last one read
    total: str  # before this step
    add: str | None = None  # negative when an earlier addition is given back
    of: int | None = None  # the ordinal of the addition that is given back


class Record(msgspec.Struct, omit_defaults=True, gc=False):
    """The inputs to a verdict that its event does not otherwise hold. Stored as `detail.policy`."""

    set: str  # the policy set's digest
    fired: tuple[str, ...] = ()
    also_met: tuple[str, ...] = ()  # conditional ALLOW policies, and others that were overruled or approved
    counters: tuple[Count, ...] = ()
    facts: dict[str, int] | None = None  # by "attempted:trace:<tool>" and the like
    opa: dict[str, bool | str] | None = None  # by rule: its answer, or why there was none
    unfit: tuple[str, ...] = ()  # fields with values that JSON cannot hold, such as NaN
    unevaluated: tuple[str, ...] = ()  # policies that need a clock which an import lacks
    approved: bool = False
    store_down: bool = False
    rules: str = "1"  # of evaluation; see semantics.py


def user_id_of(context: Any) -> str:
    user = context.get("user") if isinstance(context, dict) else None
    found = user.get("id") if isinstance(user, dict) else None
    return "" if found is None else str(found)
