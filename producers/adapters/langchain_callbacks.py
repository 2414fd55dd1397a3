"""Recording what is said in a LangChain run: the instruction, thoughts, token usage and the answer."""

from collections.abc import Mapping, Sequence
from typing import Any, Unpack
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, convert_to_messages
from langchain_core.outputs import LLMResult
from langchain_core.runnables.config import var_child_runnable_config

from execproof.producers.adapters.runs import Adapter, Options, Run
from execproof.producers.guard import Guard


def instruction_in(messages: Sequence[BaseMessage]) -> str:
    """What the user has said since the agent last spoke."""
    said: list[str] = []
    for message in reversed(messages):
        if isinstance(message, AIMessage):
            break
        if isinstance(message, HumanMessage):
            said.insert(0, message.text)
    return "\n".join(said)


def record_reply(run: Run, reply: AIMessage) -> None:
    """All of a model's reply but the answer."""
    for block in reply.content_blocks:
        if block["type"] == "reasoning":
            run.thought(block.get("reasoning", ""))
    if reply.tool_calls:
        run.thought(reply.text)
    if used := reply.usage_metadata:
        run.usage(used["input_tokens"], used["output_tokens"], reply.response_metadata.get("model_name"))


class TraceHandler(BaseCallbackHandler):
    """Pass it in `callbacks`. Each outermost run becomes a trace, which its `VerifiedTool`s join."""

    raise_error = True  # LangChain would swallow a refusal
    run_inline = True

    def __init__(self, guard: Guard | None = None, **options: Unpack[Options]) -> None:
        self._adapter = Adapter(guard, **options)
        self._runs: dict[UUID, Run] = {}  # by the id of every chain, model call and tool that is running
        self._outermost: set[UUID] = set()

    def _enter(
        self, said: Any, run_id: UUID, parent_run_id: UUID | None = None, metadata: Any = None, **_: Any
    ) -> None:
        if parent_run_id and (run := self._runs.get(parent_run_id)):
            self._runs[run_id] = run
            return
        known = metadata or {}
        asked = _instruction(said)
        self._runs[run_id] = self._adapter.start(known, asked, known.get("user_id"), known.get("thread_id"))
        self._outermost.add(run_id)

    def _leave(self, run_id: UUID, output: Any = None, failed: bool = False) -> None:
        run = self._runs.pop(run_id, None)
        if run and run_id in self._outermost:
            self._outermost.remove(run_id)
            if failed:
                run.close(failed=True)
            else:
                run.end(_answer(output))

    def on_chain_start(self, serialized: Any, inputs: Any, **kwargs: Any) -> None:
        self._enter(inputs, **kwargs)

    def on_chat_model_start(self, serialized: Any, messages: list[list[BaseMessage]], **kwargs: Any) -> None:
        self._enter(messages[0], **kwargs)

    def on_llm_start(self, serialized: Any, prompts: list[str], **kwargs: Any) -> None:
        self._enter(prompts[0], **kwargs)

    def on_tool_start(self, serialized: Any, input_str: str, **kwargs: Any) -> None:
        self._enter(None, **kwargs)

    def on_retriever_start(self, serialized: Any, query: str, **kwargs: Any) -> None:
        self._enter(None, **kwargs)

    def on_chain_end(self, outputs: Any, *, run_id: UUID, **_: Any) -> None:
        self._leave(run_id, outputs)

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **_: Any) -> None:
        first = next((each for choices in response.generations for each in choices), None)
        reply = getattr(first, "message", first and first.text)
        try:
            if isinstance(reply, AIMessage) and (run := self._runs.get(run_id)):
                record_reply(run, reply)
        except BaseException:
            self._leave(run_id, failed=True)
            raise
        self._leave(run_id, reply)

    def on_tool_end(self, *_: Any, run_id: UUID, **__: Any) -> None:
        self._leave(run_id)

    def on_chain_error(self, *_: Any, run_id: UUID, **__: Any) -> None:
        self._leave(run_id, failed=True)

    on_retriever_end = on_tool_end
    on_llm_error = on_tool_error = on_retriever_error = on_chain_error


def handled_run(callbacks: Any = None) -> Run | None:
    """The run that a `TraceHandler` is recording around the caller, if any."""
    manager: Any = callbacks or (var_child_runnable_config.get() or {}).get("callbacks")
    for handler in getattr(manager, "handlers", ()):
        if isinstance(handler, TraceHandler) and (run := handler._runs.get(manager.parent_run_id)):
            return run
    return None


def _instruction(inputs: Any) -> str:
    if isinstance(inputs, Mapping):
        inputs = next((inputs[key] for key in ("messages", "input", "question") if key in inputs), None)
    if isinstance(inputs, BaseMessage | tuple | Mapping):
        inputs = [inputs]
    if isinstance(inputs, list):
        try:
            return instruction_in(convert_to_messages(inputs))
        except (ValueError, NotImplementedError):  # a list of something else
            return ""
    return inputs if isinstance(inputs, str) else ""


def _answer(output: Any) -> Any:
    if isinstance(output, Mapping):
        keys = ("structured_response", "messages", "output", "answer")
        key = next((key for key in keys if output.get(key)), None)
        if key != "messages":
            return output[key] if key else None
        output = output[key]
    if isinstance(output, list) and output:
        output = output[-1]
    if isinstance(output, AIMessage):
        return None if output.tool_calls else output.text
    return output if isinstance(output, str) else None
