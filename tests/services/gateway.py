"""The gateway, an MCP server and Envoy, running on loopback for a test."""

import os
import threading
from contextlib import contextmanager
from pathlib import Path

import httpx

from execproof.commands.listener import listen, make_server, url_of
from execproof.gateway.limits import Options
from execproof.gateway.server import make_app
from execproof.schemas.tokens import Tokens
from services.processes import Process, free_ports, wait_until

EXAMPLES = Path(__file__).resolve().parents[2] / "examples" / "gateway"


@contextmanager
def serving(app, certificate=None, key=None):
    """Run an ASGI app on a thread, and yield its URL."""
    server, listener = make_server(app, 1, certificate, key), listen("127.0.0.1", 0)
    url = url_of("127.0.0.1", listener, certificate)
    thread = threading.Thread(target=server.run, args=([listener],))
    thread.start()
    try:
        wait_until(lambda: server.started, "the server to start", interval=0.005)
        yield url
    finally:
        server.should_exit = True
        thread.join()


class Gateway:
    def __init__(self, guard, app, url):
        self.guard, self.url, self.state = guard, url, app.state
        self.tokens, self.clients = Tokens(guard.settings.home), []

    def token(self, agent):
        if any(token.name == agent for token in self.tokens.all()):
            self.tokens.revoke(agent)
        return self.tokens.create(agent, ["agent"])

    def client(self, agent=None, token=None):
        headers = {"authorization": f"Bearer {token or self.token(agent)}"}
        self.clients.append(httpx.Client(base_url=self.url, headers=headers, timeout=60, verify=False))
        return self.clients[-1]


@contextmanager
def running_gateway(guard, **options):
    app = make_app(guard, Options(**options))
    with serving(app) as url:
        gateway = Gateway(guard, app, url)
        try:
            yield gateway
        finally:
            for client in gateway.clients:
                client.close()


def mcp_server(tools):
    from mcp.server import MCPServer

    server = MCPServer("tools", log_level="CRITICAL")
    for tool in tools:
        server.add_tool(tool)
    return server


@contextmanager
def running_envoy(folder, gateway_url, upstream_url, token, mode="http"):
    """Real Envoy on the example's configuration, with other ports. Yields the proxy's URL."""
    (port,) = free_ports(1)
    text = (EXAMPLES / "envoy.yaml").read_text().replace("/v1/envoy/http", f"/v1/envoy/{mode}")
    for old, new in ("10000", str(port)), ("8788", gateway_url), ("9000", upstream_url):
        text = text.replace(f"port_value: {old}}}", f"port_value: {new.rpartition(':')[2]}}}")
    (folder / "envoy.yaml").write_text(text)
    command = ["envoy", "-c", folder / "envoy.yaml", "--disable-hot-restart", "--concurrency", "1"]
    envoy = Process(command, folder / "envoy.log", os.environ | {"EXECPROOF_TOKEN": token}).start()
    try:
        envoy.wait_for_port(port)
        yield f"http://127.0.0.1:{port}"
    finally:
        envoy.kill()
