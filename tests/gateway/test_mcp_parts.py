import asyncio
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, ValidationError

from execproof.gateway import sse
from execproof.gateway.mcp_arguments import conformed
from execproof.gateway.mcp_messages import value_of
from execproof.schemas.errors import InputError


class Item(BaseModel):
    count: int = 1
    urgent: bool = False


class Order(BaseModel):
    number: int = 0
    amount: float = 0
    note: str | None = None
    either: int | str = 0
    force: bool | None = True
    size: Literal["s", "m"] = "s"
    item: Item | None = None
    items: list[Item] = []
    prices: dict[str, float] = {}


leaves = st.sampled_from(
    [None, True, 0, 1, 13, 13.0, 1.5, "13", " 13 ", "1_3", "true", "yes", "s", "null", "[]"]
)
values = st.recursive(
    leaves,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from([*Item.model_fields]), inner),
)


@given(st.sampled_from([*Order.model_fields]), values)
def test_what_is_judged_is_what_a_converting_server_receives(name, value):
    schema = Order.model_json_schema()
    try:
        sent = conformed({name: value}, schema)
        received = Order.model_validate(sent).model_dump()
    except (InputError, ValidationError):
        return  # the tool does not run
    assert conformed(sent, schema, defaults=True) == received


def test_well_typed_arguments_pass_and_others_are_named():
    schema = Order.model_json_schema()
    fine = {"either": "13", "note": "null", "item": {"count": 2}, "extra": "1"}
    assert conformed(fine, schema) == fine
    assert conformed({"items": '[{"count": "2"}]'}, schema) == {"items": [{"count": 2}]}
    with pytest.raises(InputError, match=r"arguments.items\[0\].urgent must be of type boolean"):
        conformed({"items": [{"urgent": 1}]}, schema)
    with pytest.raises(InputError, match="'Amount' could be taken for 'amount'"):
        conformed({"amount": 1, "Amount": 900}, schema)
    with pytest.raises(InputError, match="too involved"):
        conformed({}, {"$ref": "#"})


def test_policies_see_the_value_that_the_tool_returned():
    def result(*texts, **rest):
        return {"content": [{"type": "text", "text": text} for text in texts], **rest}

    assert value_of(result("a", isError=False)) == "a"
    assert value_of(result("a", structuredContent={"result": "a"})) == "a"
    assert value_of(result("1", "2", structuredContent={"result": [1, 2]})) == [1, 2]
    assert value_of(result('{"n": 1}', structuredContent={"n": 1})) == {"n": 1}
    differing = result("more", structuredContent={"n": 1})
    assert value_of(differing) == differing


@given(st.sampled_from([b"\n", b"\r\n", b"\r"]), st.integers(1, 9))
def test_events_read_the_same_however_they_are_cut(end, size):
    stream = end.join([b": hi", b"", b"id: 7", "data: a\u2028b".encode(), b"data:c", b"", b"data: unended"])

    async def read():
        async def chunks():
            for start in range(0, len(stream), size):
                yield stream[start : start + size]

        return [event async for event in sse.read_events(chunks())]

    assert asyncio.run(read()) == [([b": hi"], b""), ([b"id: 7"], "a\u2028b\nc".encode())]
