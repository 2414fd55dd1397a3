"""Starts `execproof gateway` for the length of an example. In a deployment it is already running."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

HERE = Path(__file__).parent
EXECPROOF = [sys.executable, "-m", "execproof"]


@contextmanager
def local_gateway(*options):
    """Yields the gateway's URL, and a token for the agent `example`."""
    create = [*EXECPROOF, "tokens", "create", "example", "--role", "agent"]
    token = subprocess.run(create, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()
    serve = [*EXECPROOF, "gateway", "--policies", HERE / "policies.yaml", "--port", "0", *options]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as gateway:
        try:
            yield gateway.stdout.readline().strip(), token
        finally:
            gateway.terminate()
            subprocess.run([*EXECPROOF, "tokens", "revoke", "example"], capture_output=True, check=True)
