"""A counter's definition, and what one step asks of it."""

from collections.abc import Callable
from datetime import UTC, datetime, tzinfo
from decimal import Decimal
from functools import lru_cache
from typing import Any

import msgspec

from execproof.policies.expressions import Expression
from execproof.policies.models import DURATION, CounterForm
from execproof.policies.scope import Scope
from execproof.policies.values import EXACT, UNKNOWN, Doubt, Unknown, is_sensitive, to_decimal

SECOND = 1_000_000
MINUTE = 60 * SECOND
DAY = 86_400 * SECOND
KEEP_IDLE = 90 * DAY  # a trace's or session's totals and history are dropped after this long unchanged
_UNITS = {"s": SECOND, "m": MINUTE, "h": 3600 * SECOND, "d": DAY}
_SHORTER_THAN_A_CARD = 10**11
_BINARY = (float, int)
_NUMBERS = (*_BINARY, Decimal)
_LARGEST = Decimal(10) ** 18


def duration_of(text: str) -> int:
    """Microseconds in a duration such as 24h; 0 for any other text."""
    duration = DURATION.fullmatch(text)
    return int(duration[1]) * _UNITS[duration[2]] if duration else 0


class Counter:
    def __init__(self, form: CounterForm, target: Expression, add: Expression, per: list[Expression]) -> None:
        self.form, self.target, self.add, self.per = form, target, add, per
        self.expressions = (target, add, *per)
        self.name, self.window, self._timezone = form.name, form.window, form.timezone
        self.rolling = duration_of(form.window)
        self.keep = 3 * DAY if form.window == "day" else self.rolling + KEEP_IDLE
        self.only_successes = form.count == "successes"
        self._amount, self._labels = _exact_reader(add), [_exact_reader(part) for part in per]
        self.enforced = False  # whether a policy that can block reads it

    def series(self, scope: Scope) -> tuple[str, ...]:
        """Which of the counter's totals the step belongs to. Raises Doubt."""
        step = scope.step
        if self.window == "trace":
            period = step.trace_id
        elif self.window == "session":
            if step.session is UNKNOWN:
                raise Unknown("the session is not at hand")
            if not step.session:
                raise Doubt(f"the counter {self.name} needs a session")
            period = step.session
        elif step.now is None:
            raise Unknown(f"the counter {self.name} needs the time of the call")
        else:
            period = "" if self.rolling else _date(step.now // MINUTE, self._timezone)
        labels: tuple[str, ...] = (period,)
        for read in self._labels:
            value = read(scope)
            labels += (value if value and type(value) is str else self._label(value),)
        return labels

    def amount(self, scope: Scope) -> Decimal:
        value = self._amount(scope)
        if type(value) in _BINARY and 0 < value < _SHORTER_THAN_A_CARD:
            return Decimal(repr(value))
        if type(value) in _NUMBERS:
            amount = to_decimal(value)
            if amount.is_finite() and 0 <= amount < _LARGEST and _fits(amount):
                if amount >= _SHORTER_THAN_A_CARD and is_sensitive(value):
                    raise Doubt(f"the counter {self.name} cannot add what looks like a card number")
                return amount.copy_abs()
        raise Doubt(f"the counter {self.name} needs {self.add.source} to be a number from 0 to 10^18")

    def _label(self, value: Any) -> str:
        """7, 7.0 and '7' are one key, so that changing an argument's type opens no new total."""
        if isinstance(value, bool):
            return str(value)
        if (
            type(value) in _NUMBERS
            and (number := to_decimal(value)).is_finite()
            and abs(number.adjusted()) < 400
        ):
            return f"{EXACT.plus(number).normalize(EXACT):f}"
        raise Doubt(f"the counter {self.name} needs text or a number for each `per`")


class Demand(msgspec.Struct, gc=False):
    """What one step asks of one counter."""

    counter: Counter
    series: tuple[str, ...] | Doubt
    amount: Decimal | Doubt | None  # None if the step only reads it
    obstacle: Doubt | None  # why a step that should be counted cannot be

    @classmethod
    def of(cls, counter: Counter, counted: bool | None, scope: Scope) -> "Demand":
        """`counted` is None where the counter's target has yet to be evaluated."""
        series: tuple[str, ...] | Doubt
        obstacle = None
        try:
            series = counter.series(scope)
        except Doubt as doubt:
            series = obstacle = doubt.with_traceback(None)
        applies = counter.target.evaluate(scope) if counted is None else counted
        if applies is False:  # a target in doubt counts the step
            return cls(counter, series, None, None)
        try:
            if applies is not True and isinstance(applies, Unknown):
                raise applies
            return cls(counter, series, counter.amount(scope), obstacle)
        except Doubt as doubt:
            amount = doubt.with_traceback(None)
        # What is certainly wrong outranks what is only not at hand.
        if obstacle is None or isinstance(obstacle, Unknown) or not isinstance(amount, Unknown):
            obstacle = amount
        return cls(counter, series, amount, obstacle)


def _fits(amount: Decimal) -> bool:
    """Whether sums of such amounts stay within the precision of EXACT."""
    return amount.adjusted() > -330 and len(str(amount)) < 100


def _exact_reader(expression: Expression) -> Callable[[Scope], Any]:
    """A lone field or whole number needs no trip through CEL, which has only doubles."""
    code, fields = expression.code, expression.fields
    if fields and code == fields[0].variable and fields[0].use == "value":
        return fields[0].raw
    if code.isdigit():
        return lambda _: int(code)

    def evaluate(scope: Scope) -> Any:
        value = expression.evaluate(scope)
        if isinstance(value, Doubt):
            raise value
        return value

    return evaluate


@lru_cache(maxsize=64)
def _date(minute: int, timezone: str) -> str:
    zone: tzinfo = UTC
    if timezone != "UTC":
        from zoneinfo import ZoneInfo  # slow to import

        zone = ZoneInfo(timezone)
    return datetime.fromtimestamp(minute * 60, zone).date().isoformat()
