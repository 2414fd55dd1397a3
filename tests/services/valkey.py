import secrets
import shutil

import pytest

from services.processes import Process, free_ports


def start_valkey(folder):
    program = shutil.which("valkey-server") or shutil.which("redis-server")
    if not program:
        pytest.skip("needs valkey-server or redis-server; see .ci/install.d/conda-forge.sh")
    (port,), password = free_ports(1), secrets.token_hex(8)
    options = ["--bind", "127.0.0.1", "--port", port, "--requirepass", password, "--dir", folder]
    server = Process([program, *options, "--appendonly", "yes"], folder / "valkey.log").start()
    server.port, server.url = port, f"redis://:{password}@127.0.0.1:{port}/0"
    server.wait_until(lambda: "Ready to accept" in server.output(), "Valkey started")
    return server
