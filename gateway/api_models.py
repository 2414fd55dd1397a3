"""The bodies of the HTTP API. Their descriptions become the OpenAPI document."""

from decimal import Decimal
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

Name = Annotated[str, Field(min_length=1, max_length=256)]
Tokens = Annotated[int, Field(ge=0, lt=1 << 53, strict=True)]


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid")


class NewTrace(_Body):
    user: dict[str, Any] | Name | None = Field(None, description="`context.user`. Trusted agents only.")
    session: Name | None = Field(None, description="Stored as `AGENT/SESSION` unless the agent is trusted.")
    context: dict[str, Any] | None = Field(None, description="What policies read. Trusted agents only.")
    trace_id: Name | None = Field(None, description="An id or `traceparent` to join. Trusted agents only.")


class OpenedTrace(BaseModel):
    trace_id: str
    token: str = Field(description="Acts in this trace alone, at any door. Hand it to an untrusted agent.")


class Text(_Body):
    kind: Literal["instruction", "thought", "answer"]
    text: str


class Usage(_Body):
    kind: Literal["usage"]
    model: str = Field("", max_length=256)
    input_tokens: Tokens = 0
    output_tokens: Tokens = 0
    cost: Decimal = Field(Decimal(0), ge=0, lt=10**15)


class NewCall(_Body):
    tool: Name
    params: dict[str, Any] = Field({}, description="Exactly what the tool will receive, defaults included.")
    trace_id: Name | None = Field(None, description="Without one, the call gets a trace of its own.")
    call_id: Name | None = Field(None, description="The model's id for the call, kept in the evidence.")
    approval_id: Name | None = Field(None, description="Takes up the approval that this call was told of.")


class Result(_Body):
    result: Any = Field(None, description="What the tool returned.")
    error: str | None = Field(None, description="What the tool raised, in place of a result.")
    failed: bool = Field(False, strict=True, description="The result is the tool's report of a failure.")

    @model_validator(mode="after")
    def _one_of_them(self) -> Self:
        if ("result" in self.model_fields_set) == (self.error is not None):
            raise ValueError("give either `result` or `error`")
        return self


class Allowed(BaseModel):
    allowed: Literal[True]


class AllowedCall(Allowed):
    id: str = Field(description="The call's id, for reporting its result.")
    verdict: Literal["ALLOW", "ALERT"]
    trace_id: str


class Refused(BaseModel):
    allowed: Literal[False]
    message: str = Field(description="Why. With a verdict, it is fit to hand to the model.")
    verdict: Literal["DENY", "REQUIRE_APPROVAL"] | None = None
    policy_ids: list[str] = []
    trace_id: str | None = None
    approval_id: str | None = Field(None, description="Send the call again with it, once it is answered.")


class ApprovalStatus(BaseModel):
    approval_id: str
    status: Literal["pending", "approved", "rejected", "expired", "used"]
