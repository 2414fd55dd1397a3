"""Regular expressions, compiled on first use: most processes never need most of them.

RE2 reads 2 ns a byte whatever the pattern, so it says where to look. `re` can look around, so it decides.
"""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any

Span = tuple[int, int]  # [start, end)
Spans = Iterator[Span]

compiled = cache(re.compile)


@cache
def _in_re2(pattern: str) -> Any:
    import re2

    options = re2.Options()
    options.never_capture = True  # groups take a slower engine
    return re2.compile(pattern, options)


def scan(pattern: str, text: str) -> Spans:
    """Where RE2's matches are."""
    encoded = text.encode()  # given text, the library takes longer over the offsets than over the search
    done = chars = 0
    for match in _in_re2(pattern).finditer(encoded):
        start, end = match.span()
        first = chars + len(encoded[done:start].decode())
        done, chars = end, first + len(encoded[start:end].decode())
        yield first, chars


def places(hint: str, text: str) -> Spans:
    """Stretches of the text, in one of which every match of the hint starts.

    Each takes the rest of its word, or a long word full of hints would be read again for each of them.
    """
    return scan(rf"(?:{hint})[\w.-]*", text)
