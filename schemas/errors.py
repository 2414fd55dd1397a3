"""The three ways in which execproof refuses, each with its exit code, and hints for their messages."""

import re
from collections.abc import Collection


class ExecproofError(Exception):
    """A refusal whose message names the cause, the place and what to do next."""

    exit_code = 2


class InputError(ExecproofError, ValueError):
    """A file, setting or argument is wrong."""


class EvidenceError(ExecproofError):
    """Evidence was read and does not hold."""

    exit_code = 1


class Unavailable(ExecproofError):
    """Something needed is out of reach, so nothing was concluded. Trying again may work."""

    exit_code = 3


def pasting_hint(text: str, line: int) -> str:
    """For a syntax error on this line: what a web page, chat or word processor left on it or before it."""
    leftovers = {
        r"^\s*```": "remove the Markdown fence",
        r"^[ -]*\xa0|^[^#]*?\w *(?:[:=] *\xa0|\xa0 *[:=])": "put plain spaces for the no-break spaces",
        r"= *[\u2018-\u201d]": "put straight quotes for the curly ones",
    }
    for number, written in enumerate(text.split("\n")[:line], 1):
        for pattern, advice in leftovers.items():
            if re.search(pattern, written[:200]):
                return f"; {advice} on line {number}"
    return ""


def suggest(word: str, known: Collection[str]) -> str:
    """What to say of a word that is not among the known ones."""
    from difflib import get_close_matches

    likely = get_close_matches(word.lower(), known, 1)
    return f"did you mean {likely[0]!r}?" if likely else f"known: {', '.join(known)}"
