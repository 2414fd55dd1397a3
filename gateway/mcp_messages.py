"""Reading MCP's JSON-RPC messages so that the proxy and the server cannot read one in two ways."""

import os
import re
import unicodedata
from typing import Any, Final

import msgspec

from execproof.gateway import strictjson
from execproof.gateway.limits import MAX_BATCH
from execproof.schemas.errors import InputError
from execproof.schemas.events import to_json

Message = dict[str, Any]

CALL: Final = "tools/call"
CANCELLED: Final = "notifications/cancelled"
TASK_READS: Final = ("tasks/get", "tasks/result")
RESERVED: Final = "io.modelcontextprotocol/"  # the prefix of the protocol's own keys in `_meta`
OURS: Final = "execproof-"  # the prefix of the ids that the proxy makes
PARSE_ERROR, INVALID_REQUEST, NO_METHOD, INTERNAL_ERROR = -32700, -32600, -32601, -32603

_MEMBERS: Final = frozenset({"jsonrpc", "id", "method", "params", "result", "error"})
_GATED: Final = (CALL, *TASK_READS)


def folded(name: str) -> str:
    """Go's decoder, for one, takes "Name" for "name", and C ends a string at NUL."""
    return unicodedata.normalize("NFKC", name).partition("\0")[0].strip().casefold()


def refuse_lookalikes(members: dict[str, Any], known: Any) -> None:
    unknown = [name for name in members if name not in known]
    spellings = {folded(name): name for name in known} if unknown else {}
    for name in unknown:
        if folded(name) in spellings:
            raise InputError(f"{name[:80]!r} could be taken for {spellings[folded(name)]!r}")


def split(data: bytes, *, from_server: bool = False) -> tuple[list[tuple[Any, bytes]], bool]:
    """Each message with its own bytes, and whether they came as a batch."""
    data = data.removeprefix(b"\xef\xbb\xbf").strip()
    if from_server and not data:
        return [], False
    value = strictjson.parse(data, any_text=from_server)
    if not isinstance(value, list):
        return [(value, data)], False
    if not from_server and not 0 < len(value) <= MAX_BATCH:
        raise InputError(f"a batch holds 1 to {MAX_BATCH} messages")
    try:
        parts = msgspec.json.decode(data, type=list[msgspec.Raw])
    except msgspec.DecodeError as error:
        raise InputError(f"the batch is refused: {error}") from None
    return list(zip(value, map(bytes, parts), strict=True)), True


def joined(messages: list[bytes], batch: bool) -> bytes:
    if not messages:
        return b""
    return b"[" + b",".join(messages) + b"]" if batch else messages[0]


def one_line(data: bytes) -> bytes:
    """The same JSON with nothing that some reader takes for a line's end, and so for a second message."""
    data = data.replace(b"\r", b" ").replace(b"\n", b" ")
    if not data.isascii():
        for separator in "\x85\u2028\u2029":
            data = data.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return data


def checked(message: Any) -> Message:
    """A client's message, unless a server could take it for a call that the proxy did not see."""
    if not isinstance(message, dict):
        raise InputError("a JSON-RPC message is an object")
    if unknown := message.keys() - _MEMBERS:
        raise InputError(f"JSON-RPC has no member {min(unknown)[:80]!r}")
    method = message.get("method", "")
    if not isinstance(method, str) or (folded(method) in _GATED and method not in _GATED):
        raise InputError("the method is not text, or could be taken for another")
    if method in _GATED:
        if id_of(message) is None or not isinstance(message.get("params"), dict):
            raise InputError(f"{method} needs an id (text of up to 256 characters, or an integer) and params")
        refuse_lookalikes(message["params"], ("name", "arguments", "taskId"))
    return message


def id_of(message: Any, member: str = "id") -> int | str | None:
    found = message.get(member) if isinstance(message, dict) else None
    return found if type(found) is int or (type(found) is str and len(found) <= 256) else None


def new_id() -> str:
    return OURS + os.urandom(12).hex()


def ids_in(unreadable: bytes) -> list[str]:
    return [found.decode() for found in re.findall(OURS.encode() + b"[0-9a-f]{24}", unreadable)]


def error_reply(request_id: Any, code: int, text: str) -> bytes:
    return to_json({"jsonrpc": "2.0", "id": request_id, "error": {"code": code, "message": text}})


def tool_error(text: str) -> Message:
    """A result that the model reads, so that it can carry on. Older clients ignore `resultType`."""
    return {"content": [{"type": "text", "text": text}], "isError": True, "resultType": "complete"}


def value_of(result: Any) -> Any:
    """What policies read as `result`: the tool's own value, or else everything that the client will get."""
    if not isinstance(result, dict):
        return result
    rest = {name: item for name, item in result.items() if name not in ("isError", "resultType")}
    if isinstance(meta := rest.get("_meta"), dict) and all(name.startswith(RESERVED) for name in meta):
        del rest["_meta"]
    blocks, value = rest.get("content", []), rest.get("structuredContent")
    if rest.keys() - {"content", "structuredContent"} or not isinstance(blocks, list):
        return rest
    if not all(isinstance(block, dict) and block.keys() == {"type", "text"} for block in blocks):
        return rest
    texts = [block["text"] for block in blocks]
    if value is None:
        return texts[0] if len(texts) == 1 else texts or None
    if not texts or _spell(texts, [value]):
        return value["result"] if _is_wrapped(value) else value
    if _is_wrapped(value) and (_spell(texts, [value["result"]]) or _spell(texts, value["result"])):
        return value["result"]
    return rest


def _is_wrapped(value: Any) -> bool:
    """Servers wrap a value that is not an object as {"result": value}."""
    return isinstance(value, dict) and value.keys() == {"result"}


def _spell(texts: list[Any], values: Any) -> bool:
    """Whether the texts say nothing but these values."""
    if not isinstance(values, list) or len(texts) != len(values):
        return False
    try:
        return all(
            text == value or strictjson.parse(str(text).encode(errors="replace")) == value
            for text, value in zip(texts, values, strict=True)
        )
    except InputError:
        return False
