"""A capability for Pydantic AI agents."""

from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Unpack

from pydantic_ai import AgentRunResult, DeferredToolRequests, RunContext, ToolReturn
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering, WrapRunHandler
from pydantic_ai.exceptions import ApprovalRequired, CallDeferred, ModelRetry, ToolFailed
from pydantic_ai.messages import ModelResponse, TextContent, ToolReturnPart
from pydantic_ai.models import ModelRequestContext
from pydantic_ai.tools import ToolDefinition
from pydantic_ai.toolsets import (
    AbstractToolset,
    ApprovalRequiredToolset,
    CombinedToolset,
    PrefixedToolset,
    RenamedToolset,
    ToolsetTool,
    WrapperToolset,
)

from execproof.producers.adapters.runs import Adapter, Errors, Options, Run, readable
from execproof.producers.guard import Guard
from execproof.producers.refusals import Denied

_run: ContextVar[Run | None] = ContextVar("execproof.pydantic_ai.run", default=None)
_ERRORS = Errors(told=(ModelRetry, ToolFailed), pauses=(ApprovalRequired, CallDeferred))


class GuardCapability(AbstractCapability[Any]):
    """Guards every tool that the agent runs in this process, and records each run as one trace."""

    def __init__(self, guard: Guard | None = None, **options: Unpack[Options]) -> None:
        super().__init__()
        self._adapter = Adapter(guard, **options)

    @classmethod
    def get_serialization_name(cls) -> None:
        """It holds a Guard, which an agent's spec cannot."""

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="innermost")

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        # Not `wrap_tool_execute`: other capabilities may still change the arguments after that hook.
        return _GuardedToolset(toolset, self._adapter)

    async def wrap_run(self, ctx: RunContext[Any], *, handler: WrapRunHandler) -> AgentRunResult[Any]:
        run = self._adapter.start(ctx, _text(ctx.prompt), ctx.user_id, ctx.conversation_id)
        token = _run.set(run)
        try:
            with run.closing_on_error():
                result = await handler()
        finally:
            _run.reset(token)
        run.end(None if isinstance(result.output, DeferredToolRequests) else result.output)
        return result

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, response: ModelResponse
    ) -> ModelResponse:
        if run := _run.get():
            run.thought(response.thinking or "")
            if response.tool_calls:
                run.thought(response.text or "")
            run.usage(response.usage.input_tokens, response.usage.output_tokens, response.model_name)
        return response


@dataclass
class _GuardedToolset(WrapperToolset[Any]):
    adapter: Adapter

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        approvals, function = _beneath(self.wrapped, tool)
        # They would stop the call after it was counted, and it would be counted again once approved.
        for toolset, seen in () if ctx.tool_call_approved else approvals:
            if toolset.approval_required_func(replace(ctx, tool_name=seen.name), seen, tool_args):
                raise ApprovalRequired
        try:
            return await self.adapter.call(
                _run.get(),
                name,
                tool_args,
                ctx.tool_call_id,
                lambda: self.wrapped.call_tool(name, tool_args, ctx, tool),
                _outcome,
                function,
                _ERRORS,
            )
        except Denied as denied:
            raise ToolFailed(str(denied)) from None


def _beneath(
    toolset: Any, tool: Any
) -> tuple[list[tuple[ApprovalRequiredToolset[Any], ToolDefinition]], Any]:
    """The `approval_required()` toolsets on a call's way, with the tool as each sees it; and its function."""
    approvals, definition = [], tool.tool_def
    while toolset is not None:
        if isinstance(toolset, ApprovalRequiredToolset):
            approvals.append((toolset, definition))
        elif isinstance(toolset, PrefixedToolset):
            definition = replace(definition, name=definition.name.removeprefix(f"{toolset.prefix}_"))
        elif isinstance(toolset, RenamedToolset):
            definition = replace(definition, name=toolset.name_map.get(definition.name, definition.name))
        if isinstance(toolset, CombinedToolset):
            toolset, tool = tool.source_toolset, tool.source_tool
        else:
            toolset = getattr(toolset, "wrapped", None) or getattr(toolset, "_toolset", None)
    schema = getattr(getattr(tool, "call_func", None), "__self__", None)
    return approvals, getattr(schema, "function", None)


def _outcome(result: Any) -> tuple[Any, bool]:
    if isinstance(result, ToolReturn):  # its metadata is not for the model
        shown = result.return_value
        result = shown if result.content is None else {"return_value": shown, "content": result.content}
    return readable(result, lambda: ToolReturnPart("", result).model_response_str()), False


def _text(prompt: Any) -> str:
    parts = [prompt] if isinstance(prompt, str) else prompt or ()
    texts = (part.content if isinstance(part, TextContent) else part for part in parts)
    return "\n".join(text for text in texts if isinstance(text, str))
