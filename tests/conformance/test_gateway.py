"""The suite through the gateway's doors: the HTTP API, the MCP proxy on both transports, and Envoy."""

import asyncio
import json
import os
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import httpx2
import pytest
from conformance.driver import AGENT, ANSWER, INSTRUCTION, POLICIES, SESSION, USER, Driver, in_parallel
from conformance.suite import Conformance
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from mcp.server.mcpserver.exceptions import ToolError
from services.gateway import mcp_server, running_envoy, running_gateway, serving
from services.loopback import answering

from execproof.gateway.limits import Upstream


@contextmanager
def opened_trace(guard, **options):
    """A trusted backend opens the trace. The agent gets only the trace's token."""
    with running_gateway(guard, trusted={AGENT}, **options) as gateway:
        backend = gateway.client(AGENT)
        trace = backend.post("/v1/runs", json={"user": USER, "session": SESSION}).json()
        path = f"/v1/runs/{trace['trace_id']}"
        backend.post(f"{path}/events", json={"kind": "instruction", "text": INSTRUCTION}).raise_for_status()
        yield gateway, trace["token"]
        backend.post(f"{path}/events", json={"kind": "answer", "text": ANSWER}).raise_for_status()
        backend.delete(path).raise_for_status()


def once_answered(agent, send):
    response = send(None)
    if response.status_code == 403 and (approval := response.json().get("approval_id")):
        assert agent.get(f"/v1/approvals/{approval}", params={"wait": 50}).json()["status"] != "pending"
        return send(approval)
    return response


class Api(Driver):
    modes = ("sync",)
    lacks = frozenset({"coercion"})

    def run(self, guard, tools, turns, mode):
        functions = {tool.__name__: tool for tool in tools}

        def call(ask):
            body = {"tool": ask.tool, "params": ask.arguments, "call_id": ask.id}
            decided = once_answered(
                agent, lambda id: agent.post("/v1/calls", json=body | {"approval_id": id})
            )
            if decided.status_code != 200:
                return decided.json()["message"]
            try:
                outcome = {"result": functions[ask.tool](**ask.arguments)}
            except RuntimeError as error:
                outcome = {"error": str(error)}
            judged = agent.post(f"/v1/calls/{decided.json()['id']}/result", json=outcome)
            return str(outcome) if judged.status_code == 200 else judged.json()["message"]

        with opened_trace(guard) as (gateway, token):
            agent = gateway.client(token=token)
            return in_parallel(call, turns)


async def converse(server, turns, mode):
    told = {}
    async with Client(server, mode="legacy" if mode == "handshake" else "auto") as client:
        assert (client.protocol_version >= "2026") == (mode == "stateless")
        for turn in turns:
            results = await asyncio.gather(*(client.call_tool(ask.tool, ask.arguments) for ask in turn))
            told |= {ask.id: result.model_dump_json() for ask, result in zip(turn, results, strict=True)}
    return told


class McpOverHttp(Driver):
    modes = ("handshake", "stateless")  # MCP until 2025, answered by event streams, and MCP since
    error_for_the_model = ToolError

    def run(self, guard, tools, turns, mode):
        async def talk(url, token):
            headers = {"authorization": f"Bearer {token}"}
            async with httpx2.AsyncClient(headers=headers, timeout=60, verify=False) as http:
                return await converse(streamable_http_client(url, http_client=http), turns, mode)

        with (
            serving(mcp_server(tools).streamable_http_app()) as server,
            opened_trace(guard, mcp={"tools": Upstream(f"{server}/mcp")}) as (gateway, token),
        ):
            return asyncio.run(talk(f"{gateway.url}/mcp/tools", token))


class McpOverStdio(Driver):
    modes = ("stateless",)
    lacks = frozenset({"text"})

    def run(self, guard, tools, turns, mode):
        runs = Path("runs.jsonl")
        runs.write_text("")
        program = f"from execproof.cli import main\n{os.environ.get('SABOTAGE', '')}\nmain()"
        options = ["--policies", str(POLICIES), "--agent", AGENT, "--user", USER, "--session", SESSION]
        server = [sys.executable, "-m", "conformance.mcp_tools", str(runs)]
        proxy = StdioServerParameters(
            command=sys.executable,
            args=["-c", program, "gateway", "mcp", *options, "--", *server],
            env={"EXECPROOF_HOME": str(guard.settings.home), "PYTHONPATH": str(Path(__file__).parents[1])},
        )
        try:
            return asyncio.run(converse(proxy, turns, mode))
        finally:  # the tools ran in the server's process; the suite watches these
            for name, arguments in map(json.loads, runs.read_text().splitlines()):
                with suppress(RuntimeError):
                    next(tool for tool in tools if tool.__name__ == name)(**arguments)

    def sabotage(self, monkeypatch, method):
        monkeypatch.setenv("SABOTAGE", f"from execproof.producers.call import Call; Call.{method} = None")


class Envoy(Driver):
    modes = ("sync",)
    lacks = frozenset({"results", "coercion"})

    def run(self, guard, tools, turns, mode):
        by_arguments = {json.dumps(ask.arguments): ask.tool for turn in turns for ask in turn}
        functions = {tool.__name__: tool for tool in tools}

        def run_tool(body):
            arguments = json.loads(body)
            return 200, functions[by_arguments[json.dumps(arguments)]](**arguments).encode()

        def call(ask):
            def send(approval):
                headers = {"host": "track.example.com"} | (
                    {"execproof-approval": approval} if approval else {}
                )
                return httpx.post(f"{proxy}/{ask.tool}", json=ask.arguments, headers=headers, timeout=60)

            return once_answered(agent, send).text

        with (
            answering(run_tool) as server,
            opened_trace(guard, envoy_skips_results=True) as (gateway, token),
            running_envoy(Path.cwd(), gateway.url, server, token, "tools") as proxy,
        ):
            agent = gateway.client(token=token)
            return in_parallel(call, turns)


class TestApi(Conformance):
    driver = Api()


class TestMcpOverHttp(Conformance):
    driver = McpOverHttp()


@pytest.mark.peers
class TestMcpOverStdio(Conformance):
    driver = McpOverStdio()
    test_an_error_that_the_model_would_read_is_judged_like_a_result = None  # its server has only the toolbox


@pytest.mark.peers
class TestEnvoy(Conformance):
    driver = Envoy()
