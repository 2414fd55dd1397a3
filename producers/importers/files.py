"""Reads conversations from files, recognising each form by its fields."""

import gzip
import io
import json
import re
import sys
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Final, TextIO

from execproof.producers.importers.conversation import SYSTEM, Conversation, Step
from execproof.producers.importers.exchanges import Exchanges, request_steps, response_steps
from execproof.producers.importers.genai import conversation_of
from execproof.producers.importers.messages import first, is_message, steps_of_all, steps_of_each, to_time
from execproof.producers.importers.spans import Span, holds_spans, read_spans
from execproof.schemas.errors import InputError

MAX_DOCUMENT_CHARS: Final = 256 << 20  # one line of JSON Lines, or a whole JSON file
MAX_DOCUMENT_PARTS: Final = 10_000_000  # objects and lists, which each take 30 times their text's memory
FORMS: Final = "OpenAI chat, OpenAI Responses, Anthropic messages, LangChain messages, OTLP and span lists"

STDIN: Final = Path("-")

_Row = tuple[str, list[Step]]  # a message's steps, after the conversation that it names
_ID_FIELDS: Final = ("conversation_id", "session_id", "sessionId", "thread_id")
_NOT_SPACE: Final = re.compile(r"\S")


def list_files(paths: Iterable[Path]) -> list[Path]:
    """The files, with each folder replaced by the JSON and JSON Lines files below it."""
    files = []
    for path in paths:
        found = sorted(filter(_is_log, path.rglob("*"))) if path.is_dir() else [path]
        if not found or not (path.exists() or path == STDIN):
            raise InputError(f"{path}: " + ("no such file" if found else "holds no .json or .jsonl file"))
        files += found
    return files


def _is_log(path: Path) -> bool:
    is_named_so = path.name.lower().removesuffix(".gz").endswith((".json", ".jsonl", ".ndjson"))
    return is_named_so and not path.name.startswith(".") and path.is_file()


def read_conversations(
    paths: Iterable[Path], advance: Callable[[int], None] = lambda _: None
) -> Iterator[Conversation]:
    """Every conversation in the files. `advance` is told of the bytes read. Raises InputError.

    Nothing is yielded before it is whole, so a second run after a fix yields the same conversations.
    Spans come last, since those of one trace may lie in several files.
    """
    traces: defaultdict[str, list[Span]] = defaultdict(list)
    sources: defaultdict[str, set[Path]] = defaultdict(set)
    only_spans = []
    for path in paths:
        reader = _FileReader()
        count = 0
        for origin, record in _records(path, advance):
            with _blaming(origin):
                conversations = list(reader.read(record, origin))
            count += len(conversations)
            yield from conversations
        with _blaming(str(path)):
            conversations = reader.finish(str(path))
        yield from conversations
        for span in reader.spans:
            traces[span.trace_id].append(span)
            sources[span.trace_id].add(path)
        if not count and not conversations:
            only_spans.append(path)
    fruitful: set[Path] = set()
    for trace_id, spans in traces.items():
        origin = f"{min(sources[trace_id])}, trace {trace_id[:32]}"
        with _blaming(origin):
            conversation = conversation_of(spans)
        if conversation:
            conversation.origin = origin
            fruitful |= sources[trace_id]
            yield conversation
    for path in only_spans:
        if path not in fruitful:
            raise InputError(f"{path}: holds no conversation, and no GenAI or OpenInference span")


@contextmanager
def _blaming(origin: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InputError(f"{origin}: {error}") from None
    except RecursionError:
        raise InputError(f"{origin}: nested too deeply") from None


class _FileReader:
    """Yields conversations that are whole in one record, and gathers those that are spread over many."""

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self._exchanges = Exchanges()
        self._loose: list[_Row] = []

    def read(self, record: Any, origin: str) -> Iterator[Conversation]:
        if isinstance(record, list):
            if _holds_messages(record):
                yield from _conversations(_rows(record), origin)
                return
            for number, item in enumerate(record, 1):
                try:
                    yield from self.read(item, f"{origin}, item {number}")
                except ValueError as error:
                    raise ValueError(f"item {number}: {error}") from None
        elif not isinstance(record, dict):
            raise ValueError(f"unknown form: not a JSON object. Known forms are {FORMS}")
        elif holds_spans(record):
            self.spans += read_spans(record)
        elif "request" in record and "response" in record:
            self._exchanges.add(record, origin)
        elif "messages" in record or isinstance(record.get("input"), list):
            yield _checked(_conversation(record, origin))
        elif is_message(record):
            self._loose += _rows([record])
        else:
            fields = ", ".join(repr(name[:30]) for name in list(record)[:8]) or "none"
            raise ValueError(f"unknown form: an object with the fields {fields}. Known forms are {FORMS}")

    def finish(self, origin: str) -> list[Conversation]:
        return [*map(_checked, self._exchanges.conversations), *_conversations(self._loose, origin)]


def _rows(messages: list[Any]) -> list[_Row]:
    read = zip(steps_of_each(messages), messages, strict=True)
    return [(str(first(message, *_ID_FIELDS) or ""), steps) for steps, message in read]


def _conversations(rows: list[_Row], origin: str) -> list[Conversation]:
    """Rows from a database may interleave. One that names no conversation joins the row before it."""
    named: defaultdict[str, list[Step]] = defaultdict(list)
    current = next((name for name, _ in rows if name), "")
    for name, steps in rows:
        current = name or current
        named[current] += steps
    return [_checked(Conversation(name, steps, origin=origin)) for name, steps in named.items()]


def _conversation(record: dict[str, Any], origin: str) -> Conversation:
    steps = request_steps(record)
    if isinstance(record.get("response"), dict):
        steps += response_steps(record["response"])
    elif record.get("choices"):
        steps += response_steps(record)
    elif "messages" not in record or _holds_messages(record.get("output")):
        steps += steps_of_all(record.get("output"))
    if steps and not steps[0].time:
        steps[0].time = to_time(first(record, "timestamp", "created_at"))
    name = first(record, "id", *_ID_FIELDS)
    user, agent, context = first(record, "user", "user_id"), record.get("agent"), record.get("context")
    return Conversation(
        id="" if name is None else str(name),
        steps=steps,
        agent=agent if isinstance(agent, str) else "",
        user=user if isinstance(user, dict) else {} if user is None else {"id": str(user)},
        context=context if isinstance(context, dict) else {},
        origin=origin,
    )


def _holds_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and is_message(value[0])


def _checked(conversation: Conversation) -> Conversation:
    if all(step.kind == SYSTEM for step in conversation.steps):
        raise ValueError("the conversation has no message from a user, a model or a tool")
    return conversation


def _records(path: Path, advance: Callable[[int], None]) -> Iterator[tuple[str, Any]]:
    """The file's JSON values, each with its place."""
    line = done = 0
    try:
        with open(sys.stdin.fileno() if path == STDIN else path, "rb", closefd=path != STDIN) as raw:
            stream: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            with io.TextIOWrapper(stream, "utf-8-sig", errors="surrogateescape") as text:
                for line, record in _values(text, path):
                    position = raw.tell() if raw.seekable() else 0
                    advance(position - done)
                    done = position
                    yield f"{path}, line {line}", record
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise InputError(f"{path}: the gzip data is damaged or cut short after line {line}") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def _values(text: TextIO, path: Path) -> Iterator[tuple[int, Any]]:
    number, is_first = 0, True
    while line := text.readline(MAX_DOCUMENT_CHARS + 1):
        number += 1
        if line.isspace() and len(line) <= MAX_DOCUMENT_CHARS:
            continue
        try:
            values = list(_document(line, path, number))
        except InputError:
            if not is_first and line.strip() not in ("{", "["):  # else an indented document starts here
                raise
            rest = text.read(max(0, MAX_DOCUMENT_CHARS + 1 - len(line)))
            if line.lstrip().startswith("{") and re.match(r'\s*^\{".*\}$', rest, re.MULTILINE):
                raise  # JSON Lines after all, and the first is broken
            values = list(_document(line + rest, path, number))
        is_first = False
        yield from values


def _document(text: str, path: Path, line: int) -> Iterator[tuple[int, Any]]:
    """The JSON values in a text that starts at this line."""
    if len(text) > MAX_DOCUMENT_CHARS:
        raise InputError(f"{path}, line {line}: over {MAX_DOCUMENT_CHARS >> 20} MB; split it into JSON Lines")
    if len(text) > MAX_DOCUMENT_PARTS and text.count("{") + text.count("[") > MAX_DOCUMENT_PARTS:
        raise InputError(
            f"{path}, line {line}: over {MAX_DOCUMENT_PARTS:,} objects; split it into JSON Lines"
        )
    text = text.rstrip().removeprefix("\ufeff")  # files joined with cat keep their byte order marks
    first_line, position = line, 0
    try:
        text.encode()
        while found := _NOT_SPACE.search(text, position):
            line += text.count("\n", position, found.start())
            value, position = json.JSONDecoder().raw_decode(text, found.start())
            yield line, value
            line += text.count("\n", found.start(), position)
        return
    except UnicodeEncodeError as error:
        line, cause = first_line + text.count("\n", 0, error.start), "not UTF-8; save the file as UTF-8"
    except json.JSONDecodeError as error:
        line, cause = first_line + error.lineno - 1, f"not valid JSON at column {error.colno}: {error.msg}"
        if text.startswith(("#", "//", "/*", "```"), error.pos):
            cause += "; remove the comment or code fence"
    except RecursionError:
        cause = "nested too deeply"
    except ValueError:
        cause = "a number is too long"
    raise InputError(f"{path}, line {line}: {cause}")
