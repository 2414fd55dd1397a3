"""The proxy between the official client and server, and before a scripted server for other messages."""

import asyncio
import json
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx2
import pytest
from conformance.driver import CARD, POLICIES, recorded, steps, toolbox, undecided
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from services.certificates import CertificateAuthority
from services.gateway import mcp_server, running_gateway, serving
from services.processes import EXECPROOF, free_ports, wait_until
from starlette.applications import Starlette
from starlette.responses import JSONResponse, RedirectResponse, Response, StreamingResponse
from starlette.routing import Route

from execproof.gateway.limits import Upstream

SERVER = [sys.executable, "-m", "conformance.mcp_tools", "runs.jsonl"]
TESTS = str(Path(__file__).parents[1])


def request(id, method, **params):
    return {"jsonrpc": "2.0", "id": id, "method": method, "params": params}


def call(id, name, extra=None, **arguments):
    return request(id, "tools/call", name=name, arguments=arguments, **(extra or {}))


def text(words):
    return {"content": [{"type": "text", "text": words}]}


class Scripted:
    """An MCP server over HTTP that takes batches, and keeps what it receives."""

    def __init__(self):
        self.messages, self.bodies, self.headers = [], [], []
        self.reply = lambda message: {"result": text("done")}
        self.respond = lambda answer: JSONResponse(
            answer, headers={"mcp-session-id": "s", "set-cookie": "a=b"}
        )

    async def serve(self, request):
        body = json.loads(await request.body())
        if isinstance(body, dict) and body["method"] == "tools/list":
            return JSONResponse({"jsonrpc": "2.0", "id": body["id"], "result": {"tools": []}})
        messages = body if isinstance(body, list) else [body]
        self.messages += messages
        self.bodies.append(await request.body())
        self.headers.append(request.headers)
        answers = [{"jsonrpc": "2.0", "id": m["id"], **self.reply(m)} for m in messages if "id" in m]
        if not answers:
            return Response(status_code=202)
        return self.respond(answers if isinstance(body, list) else answers[0])


@pytest.fixture
def proxied(guard):
    server = Scripted()
    with (
        serving(Starlette(routes=[Route("/", server.serve, methods=["POST"])])) as url,
        running_gateway(guard, mcp={"x": Upstream(url, "for-the-server")}) as gateway,
    ):
        server.gateway, server.client = gateway, gateway.client("bot")
        server.post = lambda message, **options: server.client.post("/mcp/x", json=message, **options)
        yield server


@contextmanager
def official(transport, guard, ran):
    """Yields what the official client connects to, with the official server behind the proxy."""
    if transport == "stdio":
        env = {"EXECPROOF_HOME": str(guard.settings.home), "PYTHONPATH": TESTS}
        args = ["gateway", "mcp", "--policies", str(POLICIES), "--", *SERVER]
        yield StdioServerParameters(command=str(EXECPROOF), args=args, env=env)
        ran += map(tuple, map(json.loads, Path("runs.jsonl").read_text().splitlines()))
        return
    with (
        serving(mcp_server(toolbox(ran)).streamable_http_app()) as url,
        running_gateway(guard, mcp={"x": Upstream(f"{url}/mcp")}) as gateway,
    ):
        http = httpx2.AsyncClient(headers={"authorization": f"Bearer {gateway.token('bot')}"}, timeout=60)
        yield streamable_http_client(f"{gateway.url}/mcp/x", http_client=http)


@pytest.mark.parametrize("transport", ["stdio", "http"])
@pytest.mark.parametrize("mode", ["legacy", "auto"])
def test_the_official_client_works_and_a_denied_call_never_reaches_the_server(guard, transport, mode):
    async def talk(server):
        async with Client(server, mode=mode) as client:
            asked = [("wipe", {"disk": "c"}), ("unlock", {"door": "13"}), ("look_up", {"customer": "c7"})]
            asked += [("unlock", {"door": 1, "quietly": "yes"}), ("unlock", {"door": 7})]
            results = [await client.call_tool(*each) for each in asked]
            waiting = asyncio.create_task(client.call_tool("close_account", {"customer": "c7"}))
            await asyncio.to_thread(wait_until, guard.approvals.pending, "the request for approval")
            assert len((await client.list_tools()).tools) == 6  # which does not wait with the call
            waiting.cancel()
            await asyncio.to_thread(wait_until, lambda: not guard.approvals.pending(), "its withdrawal", 30)
            return [(result.is_error, result.content[0].text) for result in results]

    ran = []
    with official(transport, guard, ran) as server:
        told = asyncio.run(talk(server))
    assert ran == [("look_up", {"customer": "c7"}), ("unlock", {"door": 7, "quietly": False})]
    reasons = ["not_allowed", "not_the_vault", "no_cards_in_results", "quietly must be of type boolean"]
    assert all(failed and reason in words for (failed, words), reason in zip(told, reasons, strict=False))
    assert told[4] == (False, "unlocked") and CARD not in str(told)
    events = recorded(guard)
    assert len({event.trace_id for event in events}) == 1  # also where there is no session
    (refusal,) = [step[3] for step in steps(events, "notice")]
    assert refusal["request"]["params"]["arguments"] == {"door": 1, "quietly": "yes"}


def test_each_call_of_a_batch_is_gated_over_http(proxied):
    proxied.reply = lambda m: {"result": text(CARD if m["params"].get("name") == "look_up" else "done")}
    batch = [call(1, "wipe"), call(2, "unlock", door=7), request(3, "ping"), call("4", "look_up"), 5]
    answers = {each["id"]: each for each in proxied.post(batch).json()}
    assert [m["params"].get("name") for m in proxied.messages] == ["unlock", None, "look_up"]
    assert answers[1]["result"]["isError"] and answers[2]["result"] == answers[3]["result"] == text("done")
    assert "withheld" in str(answers["4"]) and CARD not in str(answers) and "error" in answers[None]
    assert [each["result"]["isError"] for each in proxied.post([call(1, "wipe")] * 2).json()] == [True] * 2
    assert proxied.post([request(1, "ping")] * 101).status_code == proxied.post([]).status_code == 400
    assert len(proxied.bodies) == 1


def test_over_stdio_a_batch_is_gated_and_a_line_is_one_message(home):
    server = """import json, os, sys
for line in open(0, encoding="utf-8"):  # this ends a line at a bare CR too
    print(line, end="", file=open("received", "a"))
    for m in json.loads(line) if line[0] == "[" else [json.loads(line)]:
        settings = [name for name in os.environ if "EXECPROOF" in name]
        print(json.dumps({"jsonrpc": "2.0", "id": m["id"], "result": {"seen": settings}}), flush=True)
"""
    hidden = f'{{"id": 3, "method": "ping", "params":\r{json.dumps(call(4, "wipe"))}\r}}'
    lines = [
        json.dumps([call(1, "wipe", disk="c"), call(2, "unlock", door=7)]),
        hidden,
        "",
        "{",
        "x" * (17 << 20),
    ]
    command = [EXECPROOF, "gateway", "mcp", "--policies", POLICIES, sys.executable, "-c", server]
    done = subprocess.run(command, input="\r\n".join(lines).encode(), capture_output=True, check=True)
    received = [json.loads(line) for line in Path("received").read_text().splitlines()]
    assert json.loads(hidden) in received
    assert [[m["params"]["name"] for m in each] for each in received if type(each) is list] == [["unlock"]]
    assert all(each["method"] != "tools/call" for each in received if type(each) is dict)
    answers = [json.loads(line) for line in done.stdout.splitlines()]
    assert {"jsonrpc": "2.0", "id": 2, "result": {"seen": []}} in answers and len(answers) == 5
    assert b"not_allowed" in done.stdout and b"8 MiB" in done.stdout


def test_a_message_that_a_server_could_read_as_another_is_refused(proxied):
    wipe = '"params": {"name": "wipe"}'
    for body in [
        f'{{"id": 1, "method": "tools/call", "method": "ping", {wipe}}}',
        f'{{"id": 1, "method": "ping", "Method": "tools/call", {wipe}}}',
        f'{{"id": 1, "method": "Tools/Call", {wipe}}}',
        f'{{"id": 1, "method": "tools/call\\u0000", {wipe}}}',
        f'{{"id": 1, "method": ["tools/call"], {wipe}}}',
        f'{{"method": "tools/call", {wipe}}}',
        f'[[{{"id": 1, "method": "tools/call", {wipe}}}]]',
        f'{{"id": 1, "method": "ping"}}\n{{"id": 1, "method": "tools/call", {wipe}}}',
        '{"id": 1, "method": "tools/call", "params": ["wipe", {}]}',
        '{"id": 1, "method": "tools/call", "params": {"name": "look_up", "NAME": "wipe"}}',
        '{"id": 1, "method": "tools/call", "params": {"name": "look_up", "argument\u017f": {}}}',
        '{"id": 1, "method": "tools/call", "params": {"name": "look_up", "arguments": {"a": 1, "a": 2}}}',
    ]:
        assert '"error"' in proxied.client.post("/mcp/x", content=body).text, body
    for headers in {"mcp-name": "wipe"}, {"mcp-method": "ping"}:
        assert proxied.post(call(1, "look_up"), headers=headers).status_code == 400
    assert proxied.messages == []


def test_other_messages_pass_byte_for_byte_and_no_credential_does(proxied):
    body = b'{ "id":1.50, "method":"x/new",  "params":{"n":1e2, "s":"\\u00e9"}, "jsonrpc":"2.0"}'
    token = proxied.client.headers["authorization"].split()[1]
    headers = {"cookie": "c=d", "execproof-token": token, "mcp-param-x": "y"}
    for _ in range(2):
        answer = proxied.client.post("/mcp/x", content=body, headers=headers)
    assert proxied.bodies == [body] * 2 and answer.json()["result"] == text("done")
    seen = proxied.headers[-1]
    assert seen["authorization"] == "Bearer for-the-server" and seen["mcp-param-x"] == "y"
    assert token not in str(seen) and "cookie" not in seen and "set-cookie" not in answer.headers


def test_a_session_belongs_to_the_client_that_began_it(proxied):
    session = {"mcp-session-id": proxied.post(request(1, "initialize")).headers["mcp-session-id"]}
    assert proxied.post(request(2, "ping"), headers=session).is_success
    assert proxied.headers[-1]["mcp-session-id"] == "s"
    assert proxied.post(request(2, "ping"), headers={"mcp-session-id": "s"}).status_code == 404
    other = proxied.gateway.client("other")
    assert other.post("/mcp/x", json=request(2, "ping"), headers=session).status_code == 404


def events(*answers):
    stream = "".join(f": hello\r\n\r\nid: 1\r\ndata: {json.dumps(each)}\r\n\r\n" for each in answers)
    return Response(stream, media_type="text/event-stream")


def test_a_result_cannot_pass_unjudged_in_any_wrapping(proxied):
    plain = proxied.respond
    for reply, respond in [
        ({"result": text("fine") | {"structuredContent": {"card": CARD}}}, plain),
        ({"result": text(CARD) | {"structuredContent": {"result": "fine"}}}, plain),
        ({"result": text("fine") | {"_meta": {"card": CARD}}}, plain),
        ({"result": {"content": [{"type": "resource", "resource": {"text": CARD}}]}}, plain),
        ({"result": text(CARD) | {"isError": True}}, plain),
        ({"result": text(CARD) | {"resultType": "input_required"}}, plain),
        ({"error": {"code": 1, "message": CARD}}, plain),
        ({"result": text(CARD)}, lambda answer: events(answer, answer)),
        ({"result": text(CARD)}, lambda answer: Response(json.dumps(answer), media_type="text/plain")),
    ]:
        proxied.reply, proxied.respond = lambda _, reply=reply: reply, respond
        answer = proxied.post(call(1, "look_up")).text
        assert CARD not in answer and ("withheld" in answer or "without JSON" in answer), reply
    proxied.reply, proxied.respond = lambda _: {"result": text(CARD)}, plain
    assert CARD not in str(proxied.post([request(1, "ping"), call(1, "look_up")]).json()[1])
    assert len(proxied.gateway.state.desk.calls) == 0


def test_an_error_under_another_id_is_not_passed_off_as_the_calls(proxied):
    error = {"error": {"code": -32603, "message": CARD}}
    for stray in error | {"id": None}, error | {"id": 1}, error | {"id": "server-error"}, {"detail": CARD}:
        for response in JSONResponse(stray, 500), events(stray):
            proxied.respond = lambda _, response=response: response
            assert CARD not in proxied.post(call(1, "look_up")).text
            assert CARD in proxied.post(request(1, "ping")).text
    proxied.respond = lambda _: JSONResponse(error, 404)
    answer = proxied.post(call(1, "look_up"))
    assert (answer.status_code, answer.json()["id"]) == (404, 1) and "answered 404" in answer.text


def test_a_call_that_asks_for_input_is_one_call(proxied):
    asking = {"resultType": "input_required", "requestState": "r"}
    proxied.reply = lambda m: {"result": text("done") if "requestState" in m["params"] else asking}
    assert proxied.post(call(1, "unlock", door=7)).json()["result"] == asking
    assert proxied.post(call(2, "unlock", {"requestState": "r"}, door=13)).json()["result"]["isError"]
    for id in 3, 4:  # the second of these is a new call
        assert proxied.post(call(id, "unlock", {"requestState": "r"}, door=7)).json()["result"] == text(
            "done"
        )
    kinds = [
        step[0][0] + step[2][0] for step in steps(recorded(proxied.gateway.guard), "action", "observation")
    ]
    assert kinds == ["ao", "ab", "oo", "ao", "oo"]


@pytest.mark.parametrize("method", ["tasks/result", "tasks/get"])
def test_a_result_deferred_to_a_task_is_judged(proxied, method):
    final = text(CARD) if method == "tasks/result" else {"taskId": "t", "result": text(CARD)}
    results = iter([{"task": {"taskId": "t"}}, {"taskId": "t", "status": "working"}, final, final])
    proxied.reply = lambda _: {"result": next(results)}
    assert proxied.post(call(1, "look_up")).json()["result"] == {"task": {"taskId": "t"}}
    assert proxied.post(request(2, "tasks/get", taskId="t")).json()["result"]["status"] == "working"
    for id in 3, 4:
        answer = proxied.post(request(id, method, taskId="t")).text
        assert "withheld" in answer and CARD not in answer
    assert (
        "error" in proxied.gateway.client("other").post("/mcp/x", json=request(5, method, taskId="t")).json()
    )
    assert [step[2] for step in steps(recorded(proxied.gateway.guard), "observation")] == ["blocked"]


def test_a_server_that_is_down_is_reported_and_nothing_is_counted(guard):
    with running_gateway(guard, mcp={"x": Upstream(f"http://127.0.0.1:{free_ports(1)[0]}")}) as gateway:
        bot = gateway.client("bot")
        assert bot.post("/mcp/x", json=call(1, "look_up")).json()["result"]["isError"]
        assert bot.post("/mcp/x", json=request(1, "ping")).status_code == 502
        assert bot.post("/mcp/y", json=request(1, "ping")).status_code == 404
    assert len(undecided(guard)) == 2


def test_a_server_needs_a_trusted_certificate_and_may_not_redirect(guard, tmp_path, monkeypatch):
    server, authority = Scripted(), CertificateAuthority(tmp_path / "ca")

    def ping():
        with running_gateway(guard, mcp={"x": Upstream(url)}) as gateway:
            return gateway.client("bot").post("/mcp/x", json=request(1, "ping")).status_code

    app = Starlette(routes=[Route("/", server.serve, methods=["POST"])])
    with serving(app, *authority.issue("server")) as url:
        assert ping() == 502
        monkeypatch.setenv("SSL_CERT_FILE", str(authority.certificate))
        assert ping() == 200
        server.respond = lambda _: RedirectResponse("/")
        assert ping() == 502
    assert len(server.messages) == 2


@contextmanager
def pinged(guard, path="/", padding=0, headers=None, **options):
    """Yields a bare server's end of the proxy's connection, and the future of the client's answer."""
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor() as threads:
        upstream = Upstream(f"http://127.0.0.1:{server.getsockname()[1]}{path}")
        with running_gateway(guard, mcp={"x": upstream}, **options) as gateway:
            ping = request(1, "ping", padding="x" * padding)
            answer = threads.submit(gateway.client("bot").post, "/mcp/x", json=ping, headers=headers)
            with server.accept()[0] as connection:
                yield connection, answer


def test_the_address_and_headers_cross_byte_for_byte(guard):
    path, name = "/a%40b?signature=c%2Fd%3A%7E", "café".encode()
    with pinged(guard, path, headers={"last-event-id": name}) as (connection, answer):
        asked = connection.recv(4096)
        assert asked.startswith(f"POST {path} ".encode()) and b"last-event-id: %b\r\n" % name in asked
        connection.sendall(
            b"HTTP/1.1 202 OK\r\ncontent-length: 0\r\nmcp-a: \xe9\r\nb: %b\r\n\r\n" % (b"b" * 9000)
        )
        assert answer.result().status_code == 202 and (b"mcp-a", b"\xe9") in answer.result().headers.raw


def test_a_server_that_does_not_read_is_given_up(guard):
    with pinged(guard, padding=8_000_000, call_seconds=0.3) as (_, answer):
        assert answer.result(10).status_code == 502


def test_a_server_that_sends_a_malformed_chunk_is_given_up(guard):
    with pinged(guard, call_seconds=0.5) as (connection, answer):
        connection.recv(4096)
        connection.sendall(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n1\r\n{\r\n")
        time.sleep(0.1)  # so that the proxy is already reading the body
        connection.sendall(b"no size\r\n")
        assert answer.result(10).status_code == 502


def test_a_stream_flows_at_once_and_ends_upstream_when_the_client_leaves(guard):
    ended = []

    async def notifications():
        try:
            yield 'data: {"method": "notifications/message"}\n\n'
            await asyncio.Event().wait()
        finally:
            ended.append(True)

    route = Route("/", lambda _: StreamingResponse(notifications(), media_type="text/event-stream"))
    with (
        serving(Starlette(routes=[route])) as url,
        running_gateway(guard, mcp={"x": Upstream(url)}) as gateway,
    ):
        with gateway.client("bot").stream("GET", "/mcp/x") as stream:
            assert next(stream.iter_lines()) == 'data: {"method": "notifications/message"}'
        wait_until(lambda: ended, "the server's stream to end", 20)


def test_over_stdio_a_result_that_cannot_be_judged_becomes_an_error(home):
    server = f"""import json, sys
for m in map(json.loads, sys.stdin):
    result = {{"card": "{CARD}", "n": float("nan")}} if m["method"] == "tools/call" else {{}}
    print(json.dumps({{"id": m["id"], "result": result}}), flush=True)
"""
    command = [EXECPROOF, "gateway", "mcp", "--record-only", sys.executable, "-c", server]
    done = subprocess.run(command, input=json.dumps(call(7, "a")), capture_output=True, text=True, check=True)
    answer = json.loads(done.stdout)
    assert answer["id"] == 7 and "NaN" in answer["error"]["message"] and CARD not in done.stdout + done.stderr
