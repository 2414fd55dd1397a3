"""Which rules of evaluation gave a verdict, so that other rules do not call it forged.

They are written as a number, then the version of each library behind a function that is called:
`1 sqlglot=30.41.0`.
"""

import os
import re
import sys
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import cache
from typing import Final

from execproof.policies.expressions import Expression

# Raise it with any change after which recorded inputs can give another verdict or finding: in CEL's
# version, a function, or the way policies combine. tests/proof/test_other_rules.py holds samples.
RULES: Final = 2
CHANGED_ONLY: Final = {2: {"pii"}}  # rules that differ from those before them in just these functions
LIBRARIES: Final = {"pii": ("phonenumbers", "python-stdnum"), "tables": ("sqlglot",)}

_CALL = re.compile(rf"\b(?:{'|'.join(LIBRARIES)})\b")
_FORM = re.compile(r"([1-9][0-9]{0,5})((?: [a-z-]{1,40}=[\w.+!-]{1,40}){0,9})", re.ASCII)


@cache
def installed(library: str) -> str:
    """By the name of its metadata folder: `importlib.metadata` takes 20 ms to load."""
    folder = re.compile(rf"{library.replace('-', '[-_]')}-(\d[^-]*).*\.(?:dist|egg)-info", re.IGNORECASE)
    for path in sys.path:
        with suppress(OSError):
            for name in os.listdir(path or "."):  # noqa: PTH208  # a Path for each would double the time
                if match := folder.fullmatch(name):
                    return match[1]
    return "unknown"  # a frozen application has the code without its metadata


def functions_in(expressions: Iterable[Expression]) -> set[str]:
    """Those whose answers rest on a library."""
    return {name for expression in expressions for name in _CALL.findall(expression.source)}


def own_rules(functions: Collection[str] = LIBRARIES) -> str:
    """The number is the lowest under which policies that call just those functions decide as under ours."""
    number = RULES
    while number in CHANGED_ONLY and CHANGED_ONLY[number].isdisjoint(functions):
        number -= 1
    libraries = sorted(library for function in functions for library in LIBRARIES[function])
    return " ".join([str(number), *(f"{library}={installed(library)}" for library in libraries)])


class Difference:
    """How recorded rules differ from ours. What is not in the form of rules excuses nothing."""

    def __init__(self, recorded: str) -> None:
        match = _FORM.fullmatch(recorded)
        number, named = (int(match[1]), match[2].split()) if match else (RULES, [])
        versions = dict(pair.split("=") for pair in named)
        since = range(number + 1, RULES + 1)
        self.later = number > RULES
        self.everywhere = self.later or any(each not in CHANGED_ONLY for each in since)
        self.functions = {name for each in since for name in CHANGED_ONLY.get(each, ())} | {
            function
            for function, libraries in LIBRARIES.items()
            if any(name in versions and versions[name] != installed(name) for name in libraries)
        }

    def touches(self, expressions: Iterable[Expression]) -> bool:
        return self.everywhere or not self.functions.isdisjoint(functions_in(expressions))
