"""Google's CEL, with our functions and with decimal arithmetic.

CEL adds doubles in binary and will not mix them with integers, and the binding cannot replace a
standard overload. So the arithmetic operators are renamed in the parsed expression, and the new
names are implemented here. So are `==`, `!=` and `in` where an operand's type is unknown: CEL calls
values of different types unequal, which would let 7 pass a deny list that holds '7'.
"""

import operator
import re
import threading
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import cache, lru_cache
from typing import Any

from cel_expr_python import cel
from cel_expr_python.ext import ext_strings

from execproof.policies.scope import Scope
from execproof.policies.values import EXACT, Doubt, to_cel, to_double

T = cel.Type
ROOTS = ("action", "agent", "context", "now", "result", "session", "text", "trace", "usage")
NOW = "_now"

_JSON_TYPES = [T.STRING, T.LIST, T.MAP, T.INT, T.DOUBLE, T.BOOL, T.NULL]
_MIXED = ([T.INT, T.DOUBLE], [T.DOUBLE, T.INT])
# A new name is as long as the old one, so that no length in the serialized expression changes.
_ARITHMETIC = {b"_+_": b"add", b"_-_": b"sub", b"_*_": b"mul", b"_/_": b"div", b"_%_": b"mod"}
_EQUALITY = {b"_==_": b"_eq_", b"_!=_": b"_ne_", b"@in": b"_in"}
# Field 2 (`function`) of a cel.expr.Expr.Call, followed by field 3 (`args`). A macro's own additions
# to its accumulator are left to CEL, or `map` and `filter` would convert the list at every item.
_OPERATOR = re.compile(
    rb"(?s)(?:(?<=\x12\x03)(?:_[-+*/%]_|@in)|(?<=\x12\x04)_[=!]=_)(?=\x1a)(?!.{7,9}@result)"
)

running = threading.local()  # `.scope` is the Scope of this thread's evaluation


def find_pii(scope: Scope, value: Any, roots: Sequence[str] = ("action", "result", "text")) -> list[str]:
    from execproof.policies.functions.pii import pii

    scope.vouch_for("pii")
    return pii(value, [entry for root in roots for entry in scope.masked.get(root, ())])


def _host(scope: Scope, url: str) -> str:
    from execproof.policies.functions.hosts import host

    return host(url)


def _tables(scope: Scope, sql: str) -> list[str]:
    from execproof.policies.functions.sql import tables

    scope.vouch_for("tables")
    return tables(sql)


def _history(fact: str) -> Callable[..., bool]:
    def ask(scope: Scope, tool: str, span: str = "trace") -> bool:
        if span not in ("trace", "session"):
            raise Doubt(f"the second argument of {fact}() is 'trace' or 'session'")
        return scope.history(fact, span, tool)

    return ask


def _scoped(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        scope = running.scope
        try:
            return function(scope, *arguments)
        except Doubt as doubt:
            scope.trouble = doubt
            raise
        except ValueError as error:
            scope.trouble = Doubt(f"{name}(): {error}")
            raise

    return call


def _declare(name: str, *forms: tuple[Any, Any, list[Any]]) -> Any:
    overloads = [
        cel.Overload(f"{name}_{index}", returns, takes, impl=function)
        for index, (function, returns, takes) in enumerate(forms)
    ]
    return cel.FunctionDecl(name, overloads)


def _functions(pii_takes: list[Any]) -> list[Any]:
    texts = T.List(T.STRING)
    declared = [
        _declare("pii", *[(_scoped("pii", find_pii), texts, [takes]) for takes in pii_takes]),
        _declare("host", (_scoped("host", _host), T.STRING, [T.STRING])),
        _declare("tables", (_scoped("tables", _tables), texts, [T.STRING])),
    ]
    for fact in ("attempted", "succeeded"):
        ask = _scoped(fact, _history(fact))
        declared.append(_declare(fact, (ask, T.BOOL, [T.STRING]), (ask, T.BOOL, [T.STRING, T.STRING])))
    return declared


def _arithmetic(name: str, whole: Callable[..., Any], exact: Callable[..., Any], *others: Any) -> Any:
    def integers(left: int, right: int) -> Any:
        return to_cel(whole(left, right))

    def decimals(left: float, right: float) -> float:
        return to_double(exact(Decimal(repr(left)), Decimal(repr(right))))

    return _declare(
        name,
        (integers, T.DYN, [T.INT, T.INT]),
        *[(decimals, T.DOUBLE, pair) for pair in ([T.DOUBLE, T.DOUBLE], *_MIXED)],
        *[(whole, returns, takes) for returns, *takes in others],
    )


def _kind(value: Any) -> type:
    return float if type(value) is int else type(value)


def _is_member(scope: Scope, value: Any, items: Any) -> bool:
    alike = [item for item in items if _kind(item) is _kind(value)]
    if not alike and value is not None and any(item is not None for item in items):
        raise Doubt("values of different types are compared")
    return value in alike


def _equality() -> list[Any]:
    kinds = [*_JSON_TYPES, T.UINT, T.BYTES, T.TIMESTAMP, T.DURATION]
    pairs = [[left, right] for left in kinds for right in kinds]
    equal = _scoped("==", lambda scope, left, right: _is_member(scope, left, [right]))
    member = _scoped("in", _is_member)
    return [
        _declare("_eq_", *[(equal, T.BOOL, pair) for pair in pairs]),
        _declare("_ne_", *[(lambda *values: not equal(*values), T.BOOL, pair) for pair in pairs]),
        _declare("_in", *[(member, T.BOOL, [kind, items]) for kind in kinds for items in (T.LIST, T.MAP)]),
    ]


def _finite_double(value: Any) -> Any:
    return to_cel(float(value))


def _refuse_import(name: str, *details: Any) -> None:
    raise ModuleNotFoundError(name)


def _new_env(variables: dict[str, Any], functions: list[Any], *more: Any) -> Any:
    """An environment as CEL makes it where protobuf is not installed.

    Otherwise it imports protobuf, which is slow, and lets expressions name whatever messages the agent
    has loaded. C code imports through its caller's builtins, so this hides protobuf from that call alone.
    """
    options = {
        "variables": variables,
        "functions": functions,
        "extensions": [ext_strings.ExtStrings(), *more],
    }
    caller = {"__builtins__": {"__import__": _refuse_import}, "NewEnv": cel.NewEnv, "options": options}
    return eval("NewEnv(**options)", caller)


@cache
def _checker() -> Any:
    variables = dict.fromkeys(ROOTS, T.DYN) | {"now": T.TIMESTAMP, "agent": T.STRING, "text": T.STRING}
    mixed = [
        _declare(f"_{symbol}_", *[(None, returns, pair) for pair in _MIXED])
        for symbols, returns in (("+-*/%", T.DOUBLE), (("<", "<=", ">", ">="), T.BOOL))
        for symbol in symbols
    ]
    return _new_env(variables, _functions([T.DYN]), cel.CelExtension("mixed", mixed))


@cache
def _evaluator(strict: bool) -> Any:
    stamp, span = T.TIMESTAMP, T.DURATION
    sums = [(kind, kind, kind) for kind in (T.STRING, T.BYTES, T.LIST, span)]
    arithmetic = [
        _arithmetic("add", operator.add, EXACT.add, *sums, (stamp, stamp, span), (stamp, span, stamp)),
        _arithmetic(
            "sub", operator.sub, EXACT.subtract, (span,) * 3, (stamp, stamp, span), (span, stamp, stamp)
        ),
        _arithmetic("mul", operator.mul, EXACT.multiply),
        # Not CEL's integer division: an agent that sends 3 rather than 3.0 must not round a ratio to zero.
        _arithmetic("div", EXACT.divide, EXACT.divide),
        _arithmetic("mod", EXACT.remainder, EXACT.remainder),
        _declare("_double", *[(_finite_double, T.DOUBLE, [kind]) for kind in (T.STRING, T.INT, T.DOUBLE)]),
    ]
    return _new_env({NOW: stamp}, _functions(_JSON_TYPES) + arithmetic + (_equality() if strict else []))


def result_type(source: str) -> str:
    """Type-check an expression as it was written. Raises ValueError with CEL's complaint."""
    try:
        return str(_checker().compile(source).return_type().name())
    except RuntimeError as error:
        complaint = re.sub(r"^\w+: (ERROR: <input>:-?\d+:-?\d+: )?", "", str(error))
        complaint = re.sub(r" \[[A-Z_]+\]$| \(in container ''\)", "", complaint)
        raise ValueError(complaint.partition("\nERROR")[0]) from None


@lru_cache(maxsize=4096)  # tools under the same conditions share a program, and so the cache lines it fills
def compile_program(code: str, strict: bool = False) -> Any:
    """With `strict`, it is an error to compare values of different types, other than with null."""
    env = _evaluator(strict)
    program = env.compile(code, disable_check=True)
    if not strict and not any(symbol in code for symbol in "+-*/%"):
        return program
    names = _ARITHMETIC | _EQUALITY if strict else _ARITHMETIC
    return env.deserialize(_OPERATOR.sub(lambda old: names.get(old[0], old[0]), program.serialize()))
