import gzip
import json

import pytest

from execproof.producers.importers import files
from execproof.producers.importers.conversation import pair_results
from execproof.producers.importers.files import list_files, read_conversations
from execproof.producers.importers.messages import to_time
from execproof.schemas.errors import InputError


def user(text):
    return {"role": "user", "content": text}


def reply(text):
    return {"role": "assistant", "content": text}


def calls(*named, text=None):
    listed = [{"id": id, "function": {"name": name, "arguments": arguments}} for id, name, arguments in named]
    return {"role": "assistant", "content": text, "tool_calls": listed}


def result(id, text):
    return {"role": "tool", "tool_call_id": id, "content": text}


CHAT = {
    "id": "c",
    "messages": [user("héllo"), calls(("1", "find", '{"q": 1}')), result("1", "ok"), reply("bye")],
}
LINE = json.dumps(CHAT, ensure_ascii=False).encode()


@pytest.fixture
def read(tmp_path):
    def read(*contents):
        paths = [tmp_path / f"log{number}.json" for number in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return list(read_conversations(paths))

    return read


def said(conversation):
    return [(step.kind, step.value) for step in conversation.steps if step.kind != "usage"]


def ran(conversation):
    pair_results(conversation.steps)
    results = {step.call: step.value for step in conversation.steps}
    return [
        (step.tool, step.value, results.get(step)) for step in conversation.steps if step.kind == "action"
    ]


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + LINE + b"\r\n\r\n",
        b"\n \n" + LINE,
        gzip.compress(LINE, mtime=0),
        json.dumps(CHAT, indent=2).encode(),
        json.dumps([CHAT], indent=2).replace("\n", "\r\n").encode(),
        b"[\n" + LINE + b"\n]",
        json.dumps(CHAT, sort_keys=True).replace('"user"', '" User "').encode(),
    ],
)
def test_a_file_reads_the_same_however_it_is_saved(read, content):
    assert [found.digests()[0] for found in read(content)] == [read(LINE)[0].digests()[0]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no conversation"),
        (b"[]", "holds no conversation"),
        (LINE + b"\n\n" + LINE[:-5] + b"\n" + LINE, "line 3: not valid JSON"),
        (LINE[:-2] + b"\n" + LINE + b"\n", "line 1: not valid JSON"),
        (b'{\n "messages": [\n oops]}', "line 3: not valid JSON"),
        (LINE + b"\n" + LINE.decode().encode("latin-1"), "line 2: not UTF-8"),
        (LINE.decode().encode("utf-16"), "line 1: not UTF-8"),
        (gzip.compress(LINE * 50, mtime=0)[:-20], "gzip data is damaged"),
        (b"[" * 100_000, "nested too deeply"),
        (b"3", "unknown form"),
        (b"// exported\n" + LINE, "remove the comment"),
        ({"spans": [{"trace_id": 1e38, "span_id": 1, "attributes": {}}]}, "rounded number"),
        ({"conversations": [{"from": "human"}]}, "unknown form: an object with the fields 'conversations'"),
        ({"messages": []}, "no message from a user"),
        ({"messages": {"a": 1}}, "must be a list"),
        ({"messages": "hello"}, "must be a list"),
        (
            {"messages": [user("a"), {"role": "robot", "content": "b"}]},
            "message 2: unknown role or type 'robot'",
        ),
        ({"messages": [{"role": "user", "text": "a"}]}, "needs `content`"),
        ({"messages": [user("a"), {"role": "assistant", "toolCalls": [{}]}]}, "unknown field 'toolCalls'"),
        ({"messages": [reply([{"type": "tool-invocation"}])]}, "unknown kind of tool part"),
        ([CHAT, {"messages": [calls(("1", None, "{}"))]}], "item 2: message 1: a tool call needs a `name`"),
        ({"messages": [user("a") | {"timestamp": "01/02/2024"}]}, "ISO 8601"),
        ({"spans": [{"trace_id": "a", "span_id": "b", "attributes": {"http.url": "x"}}]}, "no GenAI"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_is_named(read, content, message):
    with pytest.raises(InputError, match=r"log0\.json") as error:
        read(content)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("filler", "message"), [(b" " * 5000, "MB; split"), (b"{}," * 200, "objects; split")]
)
def test_a_gzip_bomb_is_refused_before_it_is_parsed(read, monkeypatch, filler, message):
    monkeypatch.setattr(files, "MAX_DOCUMENT_CHARS", 4000)
    monkeypatch.setattr(files, "MAX_DOCUMENT_PARTS", 100)
    assert read(gzip.compress(LINE))
    with pytest.raises(InputError, match=f"line 2: .*{message}"):
        read(gzip.compress(LINE + b"\n" + filler))


def test_folders_and_missing_files(tmp_path):
    with pytest.raises(InputError, match="holds no"):
        list_files([tmp_path])
    with pytest.raises(InputError, match="no such file"):
        list_files([tmp_path / "absent.json"])
    for name in "b.JSONL.gz", "a.json", "notes.txt", "._a.json":
        (tmp_path / name).touch()
    assert [path.name for path in list_files([tmp_path])] == ["a.json", "b.JSONL.gz"]


def test_results_find_their_calls(read):
    messages = [
        calls(("a", "first", "{}"), ("b", "second", "{}")),
        result("b", "2"),
        result("a", "1"),
        calls(("a", "lost", "{}")),
        user("again"),
        calls(("a", "reused", '{"broken": ')),
        result("a", "3"),
        calls((None, "x", ""), ("", "y", "[1]")),
        result("", "4"),
        result(None, "5"),
        {"role": "assistant", "function_call": {"name": "old", "arguments": "{}"}},
        {"role": "function", "name": "old", "content": "6"},
    ]
    assert ran(read(messages)[0]) == [
        ("first", {}, "1"),
        ("second", {}, "2"),
        ("lost", {}, None),
        ("reused", {"input": '{"broken": '}, "3"),
        ("x", {}, "4"),
        ("y", {"input": [1]}, "5"),
        ("old", {}, "6"),
    ]


@pytest.mark.parametrize(
    "content",
    [
        {"messages": [user("a")], "response": {"choices": [{"message": calls(("1", "f", '{"n": 9}'))}]}},
        {"messages": [user("a")], "choices": [{"message": calls(("1", "f", '{"n": 9}'))}]},
        {"messages": [user("a")], "output": [calls(("1", "f", '{"n": 9}'))]},
        [user("a"), calls(("1", "f", json.dumps('{"n": 9}')))],
        [user("a"), {"type": "assistant", "message": calls(("1", "f", '{"n": 9}'))}],
        [user("a"), {"role": "assistant", "tool_calls": '[{"name": "f", "parameters": {"n": 9}}]'}],
        [user("a"), {"type": "ai", "content": "", "invalid_tool_calls": [{"name": "f", "args": "{'n': 9}"}]}],
    ],
)
def test_a_call_is_found_wherever_a_log_keeps_it(read, content):
    assert ran(read(content)[0]) == [("f", {"n": 9}, None)]


def test_rows_of_several_conversations_are_sorted(read):
    rows = [
        user("a") | {"session_id": 1},
        user("b") | {"session_id": 2},
        reply("c"),
        reply("d") | {"session_id": 1},
    ]
    for content in rows, "\n".join(map(json.dumps, rows)).encode():
        found = {each.id: [step.value for step in each.steps] for each in read(content)}
        assert found == {"1": ["a", "d"], "2": ["b", "c"]}


def test_compact_and_indented_documents_may_be_joined(read):
    assert len(read(LINE + b"\n" + json.dumps(CHAT, indent=2).encode())) == 2


def test_a_trace_id_follows_id_and_content_but_not_secrets(read):
    def trace_id(id, text):
        return read({"id": id, "messages": [user(text)]})[0].digests()[0]

    assert len({trace_id("a", "x"), trace_id("b", "x"), trace_id("a", "y")}) == 3
    assert trace_id("a", "4111111111111111") == trace_id("a", "5555555555554444")
    ordered = [read([calls(("1", "f", text))])[0].digests()[0] for text in ('{"a":1,"b":2}', '{"b":2,"a":1}')]
    assert ordered[0] == ordered[1]
    assert trace_id(None, "a@example.com") != trace_id(None, "b@example.com")


def test_times():
    spellings = [
        "2026-01-01T00:00:00Z",
        "2026-01-01 01:00+01:00",
        "2026-01-01",
        1767225600.0,
        "1767225600000",
    ]
    assert {to_time(time) for time in [*spellings, 1767225600 * 10**9]} == {1767225600 * 10**6}


def exchange(messages, answer):
    return {"request": {"messages": messages}, "response": {"choices": [{"message": answer}]}}


def test_interleaved_exchanges_with_repeated_words(read):
    a, b = [user("hi"), reply("Cancel?"), user("yes")], [user("hi"), reply("Refund?"), user("no")]
    first, second = read(
        [
            exchange(a[:1], a[1]),
            exchange(b[:1], b[1]),
            exchange(a, reply("Sure?")),
            exchange(b, reply("Fine")),
            exchange([reply("Sure?"), user("yes")], reply("Done")),  # its history was trimmed
        ]
    )
    assert [text for _, text in said(first)] == ["hi", "Cancel?", "yes", "Sure?", "yes", "Done"]
    assert [text for _, text in said(second)] == ["hi", "Refund?", "no", "Fine"]


def test_a_failed_request_that_is_retried_counts_once(read):
    failed = {"request": {"messages": [user("hi")]}, "response": {"error": {"type": "overloaded"}}}
    (found,) = read([failed, exchange([user("hi")], reply("hello"))])
    assert said(found) == [("instruction", "hi"), ("answer", "hello")]


def test_responses_kept_by_the_server(read):
    search = {"type": "web_search_call", "id": "w", "action": {"query": "q"}}
    (found,) = read(
        [
            {"request": {"input": "yes"}, "response": {"id": "r1", "output": [reply("Sure?")]}},
            {"request": {"input": "yes", "previous_response_id": "r1"}, "response": {"output": [search]}},
        ]
    )
    assert [value for _, value in said(found)] == ["yes", "Sure?", "yes", {"query": "q"}]


def span(id, start, **attributes):
    named = {"gen_ai." + name.replace("_dot_", "."): value for name, value in attributes.items()}
    return {"trace_id": "t", "span_id": id, "start_time": start, "end_time": start + 1, "attributes": named}


ASKED = span(
    "a",
    10,
    operation_dot_name="chat",
    input_dot_messages=json.dumps([user("pay")]),
    output_dot_messages=json.dumps([calls(("c", "pay", '{"amount": "5"}'))]),
)


def test_a_tools_span_overrides_the_request_across_files(read):
    tool = span("b", 12, tool_dot_name="pay", tool_dot_call_dot_arguments='{"amount": 5}')
    tool["status"] = {"code": 2, "message": "declined"}
    (found,) = read([tool], [ASKED, tool])
    assert ran(found) == [("pay", {"amount": 5}, "declined")]
    assert found.steps[-1].failed


def test_calls_are_found_without_tool_spans(read):
    history = [user("pay"), calls(("c", "pay", '{"amount": "5"}')), result("c", "paid")]
    later = span("b", 20, operation_dot_name="chat", input_dot_messages=history, output="Done")
    (found,) = read([ASKED, later])
    assert ran(found) == [("pay", {"amount": "5"}, "paid")]
    assert [kind for kind, _ in said(found)] == ["instruction", "action", "observation", "answer"]


def test_messages_cut_by_the_tracer_lose_no_call(read):
    cut = span(
        "a", 10, operation_dot_name="chat", input_dot_messages='[{"role": "us', usage_dot_input_tokens="7"
    )
    (found,) = read([cut, span("b", 12, tool_dot_name="pay")])
    assert said(found)[:2] == [("unparsed", '[{"role": "us'), ("action", {})]
    assert found.steps[1].value == {"model": "", "input_tokens": 7}


def mutations(value):
    yield from [None, 1, "x", [], {}, [1], [{}]]
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        for changed in mutations(value[key]):
            copy = value.copy()
            copy[key] = changed
            yield copy


def test_any_wrong_type_is_read_or_refused(read):
    pair = {"key": "gen_ai.tool.name", "value": {"arrayValue": {"values": [{"intValue": "1"}]}}}
    otlp = {
        "resourceSpans": [
            {"scopeSpans": [{"spans": [{"traceId": "a", "spanId": "b", "attributes": [pair]}]}]}
        ]
    }
    block = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "a"}]}
    langchain = {"lc": 1, "id": ["AIMessage"], "kwargs": {"content": [block], "additional_kwargs": {}}}
    samples = [CHAT, otlp, [ASKED], [langchain], exchange(CHAT["messages"], reply("a") | {"timestamp": 1})]
    outcomes = set()
    for mutated in (mutated for sample in samples for mutated in mutations(sample)):
        try:
            outcomes.add(all(len(found.digests()[0]) == 32 for found in read(mutated)))
        except InputError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}


@pytest.mark.parametrize("written", [int, str, hex, "{:032x}".format])
def test_a_trace_id_is_the_same_however_it_is_written(read, written):
    span = {"trace_id": written(2**127 + 1), "span_id": 1, "attributes": {"gen_ai.tool.name": "find"}}
    assert read({"spans": [span]})[0].id == "80000000000000000000000000000001"
