"""Turns one trace's GenAI and OpenInference spans into a conversation.

Spans of model calls supply what was said and which calls were asked for. A tool's own span, where there
is one, overrides that with the arguments, result and times of what really ran.
"""

import re
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable
from typing import Any

from execproof.producers.importers.conversation import SYSTEM, UNPARSED, Conversation, Step, pair_results
from execproof.producers.importers.exchanges import Transcript, likeness
from execproof.producers.importers.messages import (
    decoded,
    first,
    parameters,
    steps_of_all,
    to_amount,
    usage_steps,
)
from execproof.producers.importers.spans import Span
from execproof.schemas.events import ACTION, ANSWER, INSTRUCTION, OBSERVATION, THOUGHT, USAGE

_ARGUMENTS = (
    "gen_ai.tool.call.arguments",
    "gen_ai.tool.args",
    "gcp.vertex.agent.tool_call_args",
    "tool_arguments",
    "input.value",
)
_RESULTS = (
    "gen_ai.tool.call.result",
    "gen_ai.output",
    "gcp.vertex.agent.tool_response",
    "tool_response",
    "output.value",
    "exception.message",
    "error.type",
)
_MODEL_OPERATIONS = ("chat", "call_llm", "generate_content", "text_completion")


def conversation_of(spans: Iterable[Span]) -> Conversation | None:
    """The conversation in the spans of one trace, in any order; None if no agent's step is among them.

    A span that was delivered twice counts once. Raises ValueError for messages that cannot be read.
    """
    by_id = {span.id: span for span in spans}
    ordered = sorted(by_id.values(), key=lambda span: span.start or 0)
    tools = [span for span in ordered if _is_tool(span)]
    delegated = _descendants(tools, ordered)
    transcript = Transcript()
    for span, request, response in _model_calls(ordered):
        if span in delegated:  # what one agent tells another is neither the user's word nor the reply
            for step in request + response:
                step.kind = THOUGHT if step.kind in (INSTRUCTION, ANSWER) else step.kind
        transcript.add(request, response)
    steps = _with_tool_spans(transcript.steps, tools)
    if not any(step.kind != SYSTEM for step in steps):
        return None
    if all(step.time for step in steps):
        steps.sort(key=lambda step: step.time or 0)

    def attribute(*names: str) -> str:
        return next(
            (str(span.attributes[n]) for n in names for span in ordered if span.attributes.get(n)), ""
        )

    user = attribute("user.id", "enduser.id")
    return Conversation(
        id=attribute("gen_ai.conversation.id", "session.id") or ordered[0].trace_id,
        steps=steps,
        agent=attribute("gen_ai.agent.name", "agent.name", "service.name").removeprefix("unknown_service"),
        user={"id": user} if user else {},
        context={"otel_trace_id": ordered[0].trace_id},
    )


def _is_tool(span: Span) -> bool:
    kind = first(span.attributes, "openinference.span.kind", "gen_ai.operation.name")
    is_summary = span.attributes.get("gen_ai.tool.name") == "(merged tools)"  # ADK, after parallel calls
    return (
        kind in ("TOOL", "execute_tool") or (not kind and "gen_ai.tool.name" in span.attributes)
    ) and not is_summary


def _is_model_call(span: Span) -> bool:
    kind = first(span.attributes, "openinference.span.kind", "gen_ai.operation.name")
    if kind:
        return kind == "LLM" or kind in _MODEL_OPERATIONS
    return bool(span.attributes.keys() & {"gen_ai.request.model", "gen_ai.input.messages"})


def _descendants(roots: list[Span], spans: list[Span]) -> set[Span]:
    children = defaultdict(list)
    for span in spans:
        children[span.parent].append(span)
    found: set[Span] = set()
    pending = list(roots)
    while pending:
        below = children.pop(pending.pop().id, [])
        found.update(below)
        pending += below
    return found


def _model_calls(spans: list[Span]) -> list[tuple[Span, list[Step], list[Step]]]:
    """Each call once: a framework and its client library may both trace it, one span inside the other."""
    calls = [(span, *_exchange(span)) for span in spans if _is_model_call(span)]
    kept = []
    holders: dict[Hashable, Span] = {}
    for span, request, response in sorted(calls, key=lambda call: call[0].end or 0):
        said = tuple(likeness(step) for step in response if step.kind != USAGE)
        tokens = [
            (s.value.get("input_tokens"), s.value.get("output_tokens")) for s in response if s.kind == USAGE
        ]
        repeats = [
            mark in holders and (span.start or 0) <= (holders[mark].start or 0)
            for mark in (said, tuple(tokens))
        ]
        if said and repeats[0]:
            continue
        holders[said] = holders[tuple(tokens)] = span
        kept.append((span, request, [step for step in response if step.kind != USAGE or not repeats[1]]))
    return sorted(kept, key=lambda call: call[0].start or 0)


def _exchange(span: Span) -> tuple[list[Step], list[Step]]:
    found = span.attributes
    try:
        request = _steps(found, "gen_ai.input.messages", "gen_ai.prompt", "llm.input_messages")
        response = _steps(found, "gen_ai.output.messages", "gen_ai.completion", "llm.output_messages")
        if not request and not response:
            request, response = _adk_exchange(found)
        response = response or steps_of_all(_any_agent_output(found.get("gen_ai.output")))
    except ValueError as error:
        raise ValueError(f"span {span.id}: {error}") from None
    costs = [found.get(name) for name in ("gen_ai.usage.input_cost", "gen_ai.usage.output_cost")]
    usage = {
        "input_tokens": first(found, "gen_ai.usage.input_tokens", "llm.token_count.prompt"),
        "output_tokens": first(found, "gen_ai.usage.output_tokens", "llm.token_count.completion"),
        "cost": first(found, "operation.cost", "llm.cost.total") or sum(map(to_amount, costs)),
    }
    response = usage_steps(usage, first(found, "gen_ai.request.model", "llm.model_name")) + response
    for steps, time in (request, span.start), (response, span.end):
        for step in steps:
            step.time = time
    return request, response


def _steps(attributes: dict[str, Any], whole: str, *prefixes: str) -> list[Step]:
    """Messages from one JSON attribute, or from flattened ones such as `gen_ai.prompt.0.role`."""
    if whole in attributes:
        messages = decoded(attributes[whole])  # tracers limit an attribute's length, even in mid-JSON
        return [Step(UNPARSED, messages)] if isinstance(messages, str) else steps_of_all(messages)
    tree: dict[str, Any] = {}
    for name, value in attributes.items():
        for prefix in prefixes:
            if name.startswith(prefix + ".") and name[len(prefix) + 1 :][:1].isdigit():
                path = re.sub(r"\.(?:message|message_content|tool_call)\.", ".", name[len(prefix) :])
                *parents, leaf = path.replace(".contents.", ".parts.").split(".")[1:]
                node = tree
                for parent in parents:
                    if not isinstance(node.get(parent), dict):
                        node[parent] = {}
                    node = node[parent]
                node[leaf] = value
    role = "user" if "input" in whole else "assistant"
    return steps_of_all([{"role": role, "content": None, **m} for m in _listed(tree) if isinstance(m, dict)])


def _listed(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    if all(key.isdecimal() for key in node):
        return [_listed(node[key]) for key in sorted(node, key=int)]
    return {key: _listed(value) for key, value in node.items()}


def _adk_exchange(attributes: dict[str, Any]) -> tuple[list[Step], list[Step]]:
    request, response = (
        decoded(attributes.get(f"gcp.vertex.agent.llm_{side}")) for side in ("request", "response")
    )
    if not isinstance(request, dict) or not isinstance(response, dict):
        return [], []
    reply = [response["content"]] if response.get("content") else []
    return steps_of_all(request.get("contents")), steps_of_all(reply)


def _any_agent_output(output: Any) -> list[dict[str, Any]]:
    calls = decoded(output)
    if isinstance(calls, list) and all(isinstance(call, dict) and "tool.name" in call for call in calls):
        return [{"role": "assistant", "tool_calls": calls}]
    return [{"role": "assistant", "content": output}]


def _with_tool_spans(steps: list[Step], tools: list[Span]) -> list[Step]:
    pair_results(steps)
    results = {step.call: step for step in steps if step.call}
    asked: defaultdict[Hashable, deque[Step]] = defaultdict(deque)
    for step in steps:
        if step.kind == ACTION:
            for key in _call_keys(step):
                asked[key].append(step)
    ran = {span: _action_of(span) for span in tools}
    matched: dict[Span, Step] = {}
    taken: set[Step] = set()
    for level in range(3):  # the surest matches first
        for span, action in ran.items():
            candidates = asked[_call_keys(action)[level]] if level or action.call_id else deque()
            while candidates and span not in matched:
                candidate = candidates.popleft()
                if candidate not in taken:
                    matched[span] = candidate
                    taken.add(candidate)
    added = []
    for span, action in ran.items():
        request = matched.get(span)
        told = results.get(request) if request else None
        if request and first(span.attributes, *_ARGUMENTS) is None:
            action.value = request.value
        value = first(span.attributes, *_RESULTS)
        value = told.value if value is None and told else value
        added += [
            action,
            Step(OBSERVATION, value, action.tool, action.call_id, span.failed, span.end, action),
        ]
    return [step for step in steps if step not in taken and step.call not in taken] + added


def _action_of(span: Span) -> Step:
    found = span.attributes
    name = first(found, "gen_ai.tool.name", "tool.name") or span.name.removeprefix("execute_tool ")
    call_id = first(found, "gen_ai.tool.call.id", "tool_call.id", "tool.id") or ""
    return Step(ACTION, parameters(first(found, *_ARGUMENTS)), str(name), str(call_id), time=span.start)


def _call_keys(action: Step) -> list[Hashable]:
    return [(action.tool, action.call_id), likeness(action), action.tool]
