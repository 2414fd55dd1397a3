"""Google's CEL, with our functions and with decimal arithmetic.

CEL adds doubles in binary and will not mix them with integers, and the binding cannot replace a
standard overload. So the arithmetic operators are renamed in the parsed expression, and the new
names are implemented here.
"""

import operator
import re
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from cel_expr_python import cel
from cel_expr_python.ext import ext_strings

from execproof.policies.scope import Scope
from execproof.policies.values import EXACT, Doubt, to_cel, to_decimal, to_double

T = cel.Type
ROOTS = ("action", "agent", "context", "now", "result", "session", "text", "trace", "usage")
NOW = "_now"

_MIXED = ([T.INT, T.DOUBLE], [T.DOUBLE, T.INT])
_RENAMED = {"+": "add", "-": "sub", "*": "mul", "/": "div"}
# Field 2 (`function`) of a cel.expr.Expr.Call, three bytes long, followed by field 3 (`args`).
_OPERATOR = re.compile(rb"\x12\x03_([-+*/])_(?=\x1a)")

running = threading.local()  # `.scope` is the Scope of this thread's evaluation


def find_pii(scope: Scope, value: Any, roots: Sequence[str] = ("action", "result", "text")) -> list[str]:
    from execproof.policies.functions.pii import pii

    return pii(value, [entry for root in roots for entry in scope.masked.get(root, ())])


def _host(scope: Scope, url: str) -> str:
    from execproof.policies.functions.hosts import host

    return host(url)


def _tables(scope: Scope, sql: str) -> list[str]:
    from execproof.policies.functions.sql import tables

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


def _divide_integers(left: int, right: int) -> int:
    return int(EXACT.divide_int(left, right))  # towards zero, as CEL does


def _arithmetic(name: str, whole: Callable[..., int], exact: Callable[..., Any], *others: Any) -> Any:
    def integers(left: int, right: int) -> Any:
        return to_cel(whole(left, right))

    def decimals(left: float, right: float) -> float:
        return to_double(exact(to_decimal(left), to_decimal(right)))

    return _declare(
        name,
        (integers, T.INT, [T.INT, T.INT]),
        *[(decimals, T.DOUBLE, pair) for pair in ([T.DOUBLE, T.DOUBLE], *_MIXED)],
        *[(whole, returns, takes) for returns, *takes in others],
    )


def _finite_double(value: Any) -> Any:
    return to_cel(float(value))


class _NoMessages:
    """An empty descriptor pool: expressions never see protobuf messages."""

    def FindFileByName(self, name: str) -> None:
        raise KeyError(name)

    FindFileContainingSymbol = FindFileByName


def _new_env(variables: dict[str, Any], functions: list[Any], *more: Any) -> Any:
    extensions = [ext_strings.ExtStrings(), *more]
    return cel.NewEnv(_NoMessages(), variables=variables, functions=functions, extensions=extensions)


@cache
def _checker() -> Any:
    variables = dict.fromkeys(ROOTS, T.DYN) | {"now": T.TIMESTAMP, "agent": T.STRING, "text": T.STRING}
    mixed = [
        _declare(f"_{symbol}_", *[(None, returns, pair) for pair in _MIXED])
        for symbols, returns in ((_RENAMED, T.DOUBLE), (("<", "<=", ">", ">="), T.BOOL))
        for symbol in symbols
    ]
    return _new_env(variables, _functions([T.DYN]), cel.CelExtension("mixed", mixed))


@cache
def _evaluator() -> Any:
    stamp, span = T.TIMESTAMP, T.DURATION
    sums = [(kind, kind, kind) for kind in (T.STRING, T.LIST, span)]
    arithmetic = [
        _arithmetic("add", operator.add, EXACT.add, *sums, (stamp, stamp, span), (stamp, span, stamp)),
        _arithmetic(
            "sub", operator.sub, EXACT.subtract, (span,) * 3, (stamp, stamp, span), (span, stamp, stamp)
        ),
        _arithmetic("mul", operator.mul, EXACT.multiply),
        _arithmetic("div", _divide_integers, EXACT.divide),
        _declare("_double", *[(_finite_double, T.DOUBLE, [kind]) for kind in (T.STRING, T.INT, T.DOUBLE)]),
    ]
    any_value = [T.STRING, T.LIST, T.MAP, T.INT, T.DOUBLE, T.BOOL, T.NULL]
    return _new_env({NOW: stamp}, _functions(any_value) + arithmetic)


def result_type(source: str) -> str:
    """Type-check an expression as it was written. Raises ValueError with CEL's complaint."""
    try:
        return str(_checker().compile(source).return_type().name())
    except RuntimeError as error:
        complaint = re.sub(r"^\w+: (ERROR: <input>:-?\d+:-?\d+: )?", "", str(error))
        complaint = re.sub(r" \[[A-Z_]+\]$| \(in container ''\)", "", complaint)
        raise ValueError(complaint.partition("\nERROR")[0]) from None


def compile_program(code: str) -> Any:
    env = _evaluator()
    program = env.compile(code, disable_check=True)
    if not any(symbol in code for symbol in _RENAMED):
        return program
    renamed = _OPERATOR.sub(lambda m: b"\x12\x03" + _RENAMED[m[1].decode()].encode(), program.serialize())
    return env.deserialize(renamed)
