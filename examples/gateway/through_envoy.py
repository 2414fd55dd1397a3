"""An agent whose HTTP goes through Envoy, with `envoy.yaml`. It needs the `envoy` command."""

import os
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
from local_gateway import HERE, local_gateway
from tenacity import retry, stop_after_delay, wait_fixed


class Carrier(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"the carrier served {self.path}".encode())


@retry(stop=stop_after_delay(60), wait=wait_fixed(0.1), reraise=True)
def wait_for(port):
    socket.create_connection(("127.0.0.1", port)).close()


carrier = HTTPServer(("127.0.0.1", 0), Carrier)
threading.Thread(target=carrier.serve_forever, daemon=True).start()
with socket.create_server(("127.0.0.1", 0)) as probe:
    port = probe.getsockname()[1]

with local_gateway() as (url, token):
    config = (HERE / "envoy.yaml").read_text()
    for written, free in {10000: port, 8788: httpx.URL(url).port, 9000: carrier.server_port}.items():
        config = config.replace(f"port_value: {written}}}", f"port_value: {free}}}")
    command = ["envoy", "--config-yaml", config, "--log-level", "error", "--disable-hot-restart"]
    with subprocess.Popen(command, env=os.environ | {"EXECPROOF_TOKEN": token}) as envoy:
        try:
            wait_for(port)
            with httpx.Client(proxy=f"http://127.0.0.1:{port}", timeout=60) as agent:
                print(agent.get("http://track.example.com/admin").json()["message"])
                print(agent.get("http://track.example.com/parcels/123").text)
        finally:
            envoy.terminate()
