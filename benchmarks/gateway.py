"""What each of the gateway's doors adds to a call, one client at a time on loopback.

Each call is decided by a policy and recorded. CPU is that of the gateway's process alone.
"""

import http.client
import json
import os
import re
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import TracerProvider
from workload import report, scratch_home

from execproof.schemas.tokens import Tokens

CALLS = 1000
POLICIES = Path(__file__).resolve().parents[1] / "examples" / "gateway" / "policies.yaml"
GATEWAY = [sys.executable, "-m", "execproof", "gateway"]
ARGUMENTS = {"order": "123", "amount": 80}
MCP_CALL = {
    "jsonrpc": "2.0",
    "id": 1,
    "method": "tools/call",
    "params": {"name": "refund", "arguments": ARGUMENTS},
}

# An MCP server that does no work, so that the proxy's share shows.
SERVER = """
import json, sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

schema = {"type": "object", "properties": {"order": {"type": "string"}, "amount": {"type": "number"}}}
results = {
    "tools/list": {"tools": [{"name": "refund", "inputSchema": schema}]},
    "tools/call": {"content": [{"type": "text", "text": "paid"}]},
}

def answer(data):
    asked = json.loads(data)
    return json.dumps({"jsonrpc": "2.0", "id": asked["id"], "result": results[asked["method"]]})

class Handler(BaseHTTPRequestHandler):
    protocol_version, wbufsize, log_message = "HTTP/1.1", -1, lambda *_: None

    def do_POST(self):
        body = answer(self.rfile.read(int(self.headers["Content-Length"]))).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

if sys.argv[1] == "http":
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    print(f"http://127.0.0.1:{server.server_port}", flush=True)
    server.serve_forever()
for line in sys.stdin:
    print(answer(line), flush=True)
"""


@contextmanager
def started(*command):
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.terminate()


def cpu_seconds(process):
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def timed(call, process):
    """The median time of a call and the process's CPU for each, in microseconds."""
    for _ in range(50):
        call()
    times, before = [], cpu_seconds(process)
    for _ in range(CALLS):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6, (cpu_seconds(process) - before) / CALLS * 1e6


def poster(url, token=""):
    connection = http.client.HTTPConnection(url.removeprefix("http://"))

    def post(path, body, kind="application/json"):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        connection.request("POST", path, data, {"Execproof-Token": token, "Content-Type": kind})
        response = connection.getresponse()
        answer = response.read()
        assert response.status == 200 and b"isError" not in answer, answer
        return answer

    return post


def over_pipes(process):
    def call():
        process.stdin.write(json.dumps(MCP_CALL).encode() + b"\n")
        process.stdin.flush()
        assert b"paid" in process.stdout.readline()

    return call


def span_batches():
    """Traces of ten calls, a hundred calls to a request."""
    tracer, spans = TracerProvider().get_tracer("benchmark"), []
    attributes = {"gen_ai.tool.name": "refund", "gen_ai.tool.call.arguments": json.dumps(ARGUMENTS)}
    for _ in range(CALLS // 10):
        with tracer.start_as_current_span("run") as root:
            for _ in range(10):
                spans.append(tracer.start_span("tool", attributes=attributes))
                spans[-1].end()
        spans.append(root)
    return [encode_spans(spans[at : at + 110]).SerializeToString() for at in range(0, len(spans), 110)]


def spans_cpu(post, gateway, home):
    def actions():
        return sum(len(re.findall(rb'"amount"', file.read_bytes())) for file in (home / "spool").iterdir())

    batches, goal, before = span_batches(), actions() + CALLS, cpu_seconds(gateway)
    for batch in batches:
        post("/v1/traces", batch, "application/x-protobuf")
    while actions() < goal:
        time.sleep(0.2)
    return (cpu_seconds(gateway) - before) / CALLS * 1e6


def main():
    found, server = {}, [sys.executable, "-c", SERVER]
    with scratch_home() as home, started(*server, "http") as upstream:
        token, direct = Tokens(home).create("bench", ["agent"]), upstream.stdout.readline().decode().strip()
        options = ["--policies", POLICIES, "--port", "0", "--rate", "1e6", "--mcp", f"shop={direct}"]
        with started(*GATEWAY, *options) as gateway:
            post, bare = poster(gateway.stdout.readline().decode().strip(), token), poster(direct)

            def decide_and_report():
                call = json.loads(post("/v1/calls", {"tool": "refund", "params": ARGUMENTS}))
                post(f"/v1/calls/{call['id']}/result", {"result": "paid"})

            found["HTTP API: decide and report"] = timed(decide_and_report, gateway)
            found["Envoy's check"] = timed(lambda: post("/v1/envoy/tools/refund", ARGUMENTS), gateway)
            latency, cpu = timed(lambda: post("/mcp/shop", MCP_CALL), gateway)
            found["MCP over HTTP"] = latency - timed(lambda: bare("/", MCP_CALL), upstream)[0], cpu
            otlp = spans_cpu(post, gateway, home)
        with (
            started(*server, "stdio") as alone,
            started(*GATEWAY, "mcp", "--policies", POLICIES, *server, "stdio") as proxy,
        ):
            latency, cpu = timed(over_pipes(proxy), proxy)
            found["MCP over stdio"] = latency - timed(over_pipes(alone), alone)[0], cpu
    report("Time added to a call (median)", {name: each[0] for name, each in found.items()}, "µs")
    cpus = {name: each[1] for name, each in found.items()} | {
        "OTLP: a tool's span, received and recorded": otlp
    }
    report("CPU of the gateway for a call", cpus, "µs")


if __name__ == "__main__":
    main()
