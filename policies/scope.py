"""Everything that expressions can read while one step is judged."""

from collections.abc import Collection, Mapping, Sequence
from decimal import Decimal
from types import MappingProxyType
from typing import Any

from execproof.policies.step import Step
from execproof.policies.values import Doubt, Unknown

Masked = Mapping[str, Sequence[Mapping[str, str]]]


class Scope:
    """The Guard answers `history` and `opa` from live sources; a replay answers from the record."""

    # After the fact: what was masked, by the first name of the fields that it was masked in.
    masked: Masked = MappingProxyType({})
    hidden: tuple[str, ...] = ()  # placeholders whose real values the verdict was reached on
    unfit: tuple[str, ...] = ()
    foreign: Collection[str] = ()  # functions that answered the Guard from another version of their library
    trouble: Doubt | None = None  # raised by a function during the current evaluation

    def __init__(self, step: Step) -> None:
        self.step = step
        self.totals: dict[str, Decimal | Doubt] = {}
        self.values: dict[str, Any] = {}  # by CEL variable, filled as expressions need them
        self.doubts: dict[str, Doubt] = {}

    def vouch_for(self, function: str) -> None:
        if function in self.foreign:
            raise Unknown(f"{function}() answered from another version")

    def history(self, fact: str, span: str, tool: str) -> bool:
        raise Unknown("history is not at hand")

    def opa(self, rule: str) -> bool:
        raise Unknown("OPA's answer is not at hand")
