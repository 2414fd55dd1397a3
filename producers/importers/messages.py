"""Turns one message of any supported vendor into steps.

The forms mix freely (LangChain messages hold Anthropic blocks, spans hold OpenAI messages), and their
field names do not clash, so one reader serves all of them. Bad input raises ValueError.
"""

import ast
import json
import math
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from execproof.producers.importers.conversation import SYSTEM, Step
from execproof.schemas.events import ACTION, ANSWER, INSTRUCTION, MAX_TIME, OBSERVATION, THOUGHT, USAGE
from execproof.schemas.findings import to_micros

_ROLES = {
    **dict.fromkeys(["system", "developer"], SYSTEM),
    **dict.fromkeys(["user", "human"], INSTRUCTION),
    **dict.fromkeys(["assistant", "ai", "model"], ANSWER),
    **dict.fromkeys(["tool", "function"], OBSERVATION),
}
_CALL_ENDINGS = ("_call", "tool_use")
_RESULT_ENDINGS = ("_call_output", "tool_result", "_call_response")
_HOSTED_ARGUMENTS = ("action", "queries", "code")
_THINKING = ("thinking", "reasoning", "redacted_thinking")
_NO_CONTENT = ("item_reference", "mcp_list_tools", "mcp_approval_request", "mcp_approval_response")


def first(source: dict[str, Any], *names: str) -> Any:
    """The first of these fields that is present and not null."""
    return next((source[name] for name in names if source.get(name) is not None), None)


def as_object(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{what} must be a JSON object")
    return value


def as_list(value: Any, what: str) -> list[Any]:
    if value is not None and not isinstance(value, list):
        raise ValueError(f"{what} must be a list")
    return value or []


def decoded(value: Any) -> Any:
    """What a text spells as JSON, or as the Python literal that some tracers write; else the value."""
    if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
        for parse in json.loads, ast.literal_eval:
            try:
                return parse(value)
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return value


def parameters(arguments: Any) -> dict[str, Any]:
    """Arguments that are not an object, such as a model's broken JSON, are kept under `input`."""
    value = arguments
    if isinstance(value, str) and value.startswith('"{'):  # encoded twice
        with suppress(ValueError):
            value = json.loads(value)
    value = decoded(value)
    return value if isinstance(value, dict) else {} if value in (None, "", "null") else {"input": value}


def to_time(value: Any) -> int | None:
    """Microseconds from ISO 8601 (UTC unless it says otherwise) or from seconds down to nanoseconds."""
    if value in (None, "", 0, "0"):
        return None
    try:
        if isinstance(value, str) and not value.replace(".", "", 1).isdigit():
            moment = datetime.fromisoformat(value)
            micros = to_micros(moment if moment.tzinfo else moment.replace(tzinfo=UTC))
        else:
            number = json.loads(value) if isinstance(value, str) else value
            scale = next((10**power for power in (9, 6, 3) if number >= 10 ** (8 + power)), 1)
            micros = int(number * 1_000_000 // scale)
    except (ValueError, TypeError, OverflowError):
        micros = -1
    if not 0 <= micros <= MAX_TIME:
        raise ValueError("a time must be ISO 8601, or a count since 1970")
    return micros


def to_amount(value: Any) -> int | float:
    """A count or a cost, also if written as text; 0 where the source gives none that can be used."""
    try:
        amount = float(value)
    except (TypeError, ValueError, OverflowError):
        return 0
    return 0 if not 0 < amount < math.inf else int(amount) if amount.is_integer() else amount


def usage_steps(usage: Any, model: Any, time: int | None = None) -> list[Step]:
    if not isinstance(usage, dict):
        return []
    read = {
        "input_tokens": first(usage, "input_tokens", "prompt_tokens"),
        "output_tokens": first(usage, "output_tokens", "completion_tokens"),
        "cost": usage.get("cost"),
    }
    amounts = {name: amount for name, written in read.items() if (amount := to_amount(written))}
    return [Step(USAGE, {"model": str(model or ""), **amounts}, time=time)] if amounts else []


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    kind = str(value.get("type"))
    is_item = kind.endswith(_CALL_ENDINGS + _RESULT_ENDINGS) or kind in _THINKING
    return "role" in value or "lc" in value or is_item or kind.lower() in _ROLES


def steps_of_each(messages: Any) -> Iterator[list[Step]]:
    for number, message in enumerate(as_list(messages, "`messages`"), 1):
        try:
            yield steps_of(message)
        except ValueError as error:
            raise ValueError(f"message {number}: {error}") from None


def steps_of_all(messages: Any) -> list[Step]:
    return [step for steps in steps_of_each(messages) for step in steps]


def steps_of(message: Any) -> list[Step]:
    message = _unwrapped(as_object(message, "a message"))
    role = str(first(message, "role", "type")).strip().lower().removesuffix("chunk").removesuffix("message")
    kind = _ROLES.get(role)
    if kind is None:
        steps = None if "role" in message else _special_part(message)  # an item of OpenAI Responses
        if steps is None:
            raise ValueError(f"unknown role or type {role[:40]!r}")
    elif kind == OBSERVATION and "parts" not in message:
        steps = [_result(message)]
    else:
        steps = _spoken(message, kind)
    time = to_time(first(message, "timestamp", "created_at"))
    for step in steps:
        step.time = time
    return steps


def _unwrapped(message: dict[str, Any]) -> dict[str, Any]:
    """The message inside one of LangChain's envelopes, or a log's."""
    if "content" not in message and isinstance(message.get("message"), dict):
        return {**message, **message["message"]}
    if "lc" in message:
        name = as_list(message.get("id"), "`id`")[-1:] or [""]
        return {"type": name[0], **as_object(message.get("kwargs"), "`kwargs`")}
    if "role" not in message and isinstance(message.get("data"), dict):  # messages_to_dict()
        return {"type": message.get("type"), **message["data"]}
    return message


def _spoken(message: dict[str, Any], kind: str) -> list[Step]:
    steps = []
    if thinking := first(message, "reasoning_content", "reasoning"):
        steps.append(Step(THOUGHT, _text(thinking)))
    content = first(message, "content", "parts", "refusal")
    may_be_silent = kind == ANSWER and not message.keys() & {"text", "message", "value"}
    if (
        not message.keys() & {"content", "parts", "refusal", "tool_calls", "function_call"}
        and not may_be_silent
    ):
        raise ValueError("a message needs `content`")
    if unknown := [name for name in message if _is_unknown_call_field(name) and message[name]]:
        raise ValueError(f"unknown field {unknown[0][:40]!r}; tool calls belong in `tool_calls`")
    texts = []
    for part in content if isinstance(content, list) else [content]:
        special = _special_part(part) if isinstance(part, dict) else None
        if special is None:
            texts.append(_text(part))
        else:
            steps += special
    in_content = {(step.tool, step.call_id) for step in steps if step.kind == ACTION}
    steps += [
        call for call in map(_call, _listed_calls(message)) if (call.tool, call.call_id) not in in_content
    ]
    if (text := "\n".join(filter(None, texts))) or (kind == INSTRUCTION and not steps):
        first_call = next((index for index, step in enumerate(steps) if step.kind == ACTION), None)
        if first_call is None:
            steps.append(Step(kind, text))
        else:  # words on the way to a tool are not the reply
            steps.insert(first_call, Step(THOUGHT if kind == ANSWER else kind, text))
    metadata = message.get("response_metadata")
    model = first(metadata, "model_name", "model") if isinstance(metadata, dict) else message.get("model")
    return usage_steps(first(message, "usage_metadata", "usage"), model) + steps


def _is_unknown_call_field(name: object) -> bool:
    spelt = str(name).lower().replace("_", "").replace("-", "")
    holds_calls = spelt in ("toolcalls", "toolcall", "functioncall", "functioncalls", "toolinvocations")
    return holds_calls and name not in ("tool_calls", "function_call")


def _listed_calls(message: dict[str, Any]) -> list[Any]:
    for source in message, as_object(message.get("additional_kwargs") or {}, "`additional_kwargs`"):
        calls = as_list(decoded(source.get("tool_calls")), "`tool_calls`")  # databases keep them as text
        invalid = as_list(source.get("invalid_tool_calls"), "`invalid_tool_calls`")
        calls = calls + [call for call in invalid if isinstance(call, dict) and call.get("name")]
        if calls or source.get("function_call"):
            return calls or [source["function_call"]]
    return []


def _special_part(part: dict[str, Any]) -> list[Step] | None:
    """The steps of a part that is a call, a result or reasoning; None for any other."""
    kind = str(part.get("type"))
    if call := first(part, "function_call", "functionCall", "toolUse"):
        return [_call(call)]
    if result := first(part, "function_response", "functionResponse", "toolResult"):
        return [_result(as_object(result, "a tool's result"))]
    if kind.endswith(_RESULT_ENDINGS):
        return [_result(part)]
    if kind.endswith(_CALL_ENDINGS):
        is_hosted = kind not in ("function_call", "tool_call", "tool_use")  # run by the vendor: no name
        call = _call({"name": kind.removesuffix("_call"), **part} if is_hosted else part)
        if first(part, "output", "results", "outputs", "error") is None:
            return [call]
        return [call, _result(part)]
    if kind in _THINKING:
        text = _text(part.get("summary") or first(part, "thinking", "reasoning", "content", "text"))
        return [Step(THOUGHT, text)] if text else []
    if "tool" in kind.lower() and kind not in _NO_CONTENT:  # never let a call pass as an attachment
        raise ValueError(f"unknown kind of tool part {kind[:40]!r}")
    return [] if kind in _NO_CONTENT else None


def _call(call: Any) -> Step:
    call = as_object(call, "a tool call")
    inner = as_object(first(call, "function", "custom") or call, "a tool call's `function`")
    name = first(inner, "name", "tool.name")
    if not isinstance(name, str) or not name:
        raise ValueError("a tool call needs a `name`")
    arguments = first(
        inner, "arguments", "args", "input", "tool.args", "parameters", "params", *_HOSTED_ARGUMENTS
    )
    return Step(ACTION, parameters(arguments), name, str(first(call, "call_id", "id", "toolUseId") or ""))


def _result(source: dict[str, Any]) -> Step:
    value = first(source, "content", "output", "response", "result", "results", "outputs", "error")
    if isinstance(value, list) and value and all(_is_text_part(part) for part in value):
        value = _text(value)
    is_message = "role" in source or source.get("type") in ("tool", "function")  # its `id` is its own
    call_id = first(source, "tool_call_id", "tool_use_id", "call_id", "toolUseId", "" if is_message else "id")
    failed = bool(source.get("is_error") or source.get("error")) or source.get("status") in (
        "error",
        "failed",
    )
    return Step(OBSERVATION, value, str(source.get("name") or ""), str(call_id or ""), failed)


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and str(part.get("type")).endswith("text") and "text" in part


def _text(part: Any) -> str:
    """A part's words. An image, a file or a sound is named, not copied."""
    if isinstance(part, list):
        return "\n".join(map(_text, part))
    if not isinstance(part, dict):
        return "" if part is None else str(part)
    words = first(part, "text", "refusal", "content" if part.get("type") == "text" else "")
    if words is not None:
        return _text(words)
    return f"[{part['type']}]" if "type" in part else json.dumps(part, ensure_ascii=False)
