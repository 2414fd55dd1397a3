"""Keeping recorded text from acting in a terminal or a spreadsheet."""

import re
from typing import Any

# Control characters, line separators, and the marks that reorder text.
_ACTIVE = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_FORMULA = re.compile("\\s*[=+\\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n]")


def printable(text: str, *, keep_lines: bool = False) -> str:
    """With control characters written as escapes."""

    def escape(found: re.Match[str]) -> str:
        return "\n" if keep_lines and found[0] == "\n" else found[0].encode("unicode_escape").decode()

    return _ACTIVE.sub(escape, text)


def shorten(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 1]}…"


def spreadsheet_cell(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    return "'" + value if isinstance(value, str) and _FORMULA.match(value) else value
