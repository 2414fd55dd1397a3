"""Finds credentials in tables that are written as text: CSV, TSV, Markdown, and what shells print."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Final

from execproof.policies.functions.credential_names import credential_columns, is_cell_credential, is_pair
from execproof.policies.functions.patterns import Span, Spans, compiled

_MAX_HEADER_CHARS: Final = 8192
_SPACES: Final = "  "  # stands for columns that are lined up
_ENDS_CELL: Final = r"(?:\\*[\"'`*])*(?: ?[,;|│┃\t\r\n]| ?\\+[rnt]|  |(?: ++\w++){1,6}(?:\n|\\+n)0 )"
_NEWLINE: Final = r"[\r\n]|(?<!\\)(\\|\\\\|\\{4})[rn]|\Z"
_RULE: Final = r"[-=+:|\s\u2500-\u257f]*[-=\u2500-\u257f][-=+:|\s\u2500-\u257f]*"
_TRIMMED: Final = r"""(?s)\s*+(?:(\\*+["'`]|\*\*)(.*)\1|(.*\S)?)\s*"""


class _Syntax:
    """Lines and cells. In JSON text, a line ends with that many backslashes and an `n`."""

    def __init__(self, backslashes: int) -> None:
        if backslashes:
            escape, quote = rf"\\{{{backslashes}}}", rf'\\{{{2 * backslashes - 1}}}"'
            newline, tab = rf"(?:{escape}r)*{escape}n", f"{escape}t"
            char = rf'(?:{escape * 2}|{quote}|\\*+[^"\n])'  # any other quote ends the string
        else:
            newline, tab, quote, char = r"\r*\n", r"\t", '"', r"[^\n]"
        self.newline = re.compile(newline)
        quoted = rf" *{quote}(?:{quote * 2}|(?!{quote})(?:{char}|{newline}))*+{quote}"
        bar = r"(?<!\\)[|│┃]"
        self.cells = {
            name: re.compile(rf"({start}(?:(?!{newline}|{delimiter}){char})*+)({delimiter})?")
            for name, delimiter, start in [
                ("|", bar, ""),
                *((name, tab if name == "\t" else name, f"(?:{quoted})?") for name in "\t,;"),
                (_SPACES, r" {2,}+", " *"),
            ]
        }

    def split(self, text: str, start: int, delimiter: str) -> list[Span]:
        cells = []
        while cell := self.cells[delimiter].match(text, start):
            cells.append(cell.span(1))
            if not cell[2]:
                break
            start = cell.end()
        return cells

    def rows(self, text: str, end: int, delimiter: str) -> Iterator[list[Span]]:
        """Those below the line that ends at `end`, but for rules."""
        while newline := self.newline.match(text, end):
            cells = self.split(text, newline.end(), delimiter)
            end = cells[-1][1]
            if not compiled(_RULE).fullmatch(text, newline.end(), end):
                yield cells


_syntax = cache(_Syntax)


def find_in_tables(text: str, names: Iterable[Span]) -> Spans:
    """The cells below a name that heads a column, or beside one that starts a row of two."""
    position = line_end = backslashes = 0
    for start, end in names:
        if start < position or not compiled(_ENDS_CELL).match(text, end):
            continue
        if start >= line_end and (newline := compiled(_NEWLINE).search(text, end)):
            line_end, backslashes = newline.start(), len(newline[1] or "")
        *above, line = _lines_up_to(text, start, backslashes)
        table = _Table(text, _syntax(backslashes), line)
        if not table.is_prose_or_code():
            yield from table.beside_name()
            yield from table.below_header() if table.has_header(above) else ()
        position = table.end if table.end >= end else line_end


def _lines_up_to(text: str, position: int, backslashes: int) -> list[int]:
    """Where the line at that position starts, and up to two before it."""
    newline, starts = "\\" * backslashes + "n" if backslashes else "\n", list[int]()
    limit = max(0, position - _MAX_HEADER_CHARS)
    while len(starts) < 3:
        found = text.rfind(newline, limit, position)
        start = found + len(newline) if found >= 0 else limit
        if backslashes:  # the string that holds the table may open on this line
            opening = rf'(?s).*(?<!\\)\\{{0,{backslashes - 1}}}"'
            if before := compiled(opening).match(text, start, position):
                return [before.end(), *starts]
        starts.insert(0, start)
        if found < 0:
            break
        position = found
    return starts


class _Table:
    def __init__(self, text: str, syntax: _Syntax, start: int) -> None:
        self.text, self.syntax, self.start = text, syntax, start
        self.delimiter = next((name for name in syntax.cells if syntax.split(text, start, name)[1:]), "\t")
        self.header = syntax.split(text, start, self.delimiter)
        self.names = [self._value(cell)[0] for cell in self.header]
        self.end = self.header[-1][1]  # of what has been read as part of it

    def is_prose_or_code(self) -> bool:
        """A sentence has commas too, and so has a list in a program. An annotated type has bars."""
        line = self.text[self.start : self.end]
        if self.delimiter not in ",;":
            return self.delimiter == "|" and bool(compiled(r"\s*+\w++: [A-Za-z]").match(line))
        if not self.names[-1] and (line[:1].isspace() or len(self.names) == 2):
            return True
        is_spaced = line.count(f"{self.delimiter} ") > (len(self.header) - 2) / 2
        return is_spaced and not compiled(r'(?:\\*"?\w+\\*"?[,;] +)++\\*"?\w+\\*"?').fullmatch(line)

    def beside_name(self) -> Spans:
        cells = [self._value(cell) for cell, name in zip(self.header, self.names, strict=True) if name]
        if len(cells) == 2:
            (name, _), (value, span) = cells
            if is_pair(name, value) and compiled(r"[^\s=:#(][^\s(]{3,}[^\s,;:)]").fullmatch(value):
                yield span

    def has_header(self, lines_above: list[int]) -> bool:
        """Whether its first line is no row in the middle of a table. A lone name must start the text."""
        for start in reversed(lines_above):
            cells = self.syntax.split(self.text, start, self.delimiter)
            if not compiled(_RULE).fullmatch(self.text, start, cells[-1][1]):
                return 1 < len(self.header) != len(cells)
        return True

    def below_header(self) -> Spans:
        """It ends at an empty line, or at the second in a row that is not split like the header."""
        if self.delimiter == _SPACES:  # a single space may be all that parts two names
            self.header = [part for cell in self.header for part in self._names_in(cell)]
            self.names = [self.text[start:end] for start, end in self.header]
        columns, misfits = credential_columns(self.names), 0
        for row in self.syntax.rows(self.text, self.end, self.delimiter) if columns else ():
            fits = len(row) > 1 if len(self.header) > 1 else " " not in self._value(row[0])[0]
            misfits = 0 if fits else misfits + 1
            if misfits > 1 or row[0][0] == row[-1][1]:
                return
            self.end = row[-1][1]
            for column, cell in self._cells(row) if fits else ():
                if column in columns:
                    value, span = self._value(cell)
                    yield from [span] if is_cell_credential(self.names[column], value) else ()

    def _names_in(self, cell: Span) -> list[Span]:
        name, span = self._value(cell)
        words = [word.span() for word in compiled(r"\S+").finditer(self.text, *span)]
        return [span] if credential_columns([name]) and not credential_columns(name.split()) else words

    def _cells(self, row: list[Span]) -> Iterator[tuple[int, Span]]:
        """Where columns are lined up, cells may be empty or unnamed, so a word goes by what it is under."""
        if self.delimiter != _SPACES:
            yield from enumerate(row)
            return
        shift = row[0][0] - self.start
        for word in compiled(r"\[masked [^]]{1,64}]|\S+").finditer(self.text, row[0][0], row[-1][1]):
            column = bisect_left(self.header, (word.end() - shift,)) - 1
            if column >= 0 and word.start() - shift < self.header[column][1]:
                yield column, word.span()

    def _value(self, cell: Span) -> tuple[str, Span]:
        """Without the spaces and quotes around it."""
        inner = compiled(_TRIMMED).fullmatch(self.text, *cell)
        return (
            (inner[inner.lastindex], inner.span(inner.lastindex)) if inner and inner.lastindex else ("", cell)
        )
