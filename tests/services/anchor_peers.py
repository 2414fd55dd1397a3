"""litewitness, Kubo and SeaweedFS, each offline on loopback."""

import json
import os
import re
import subprocess
import tempfile
from base64 import b64decode, b64encode
from contextlib import ExitStack, contextmanager
from hashlib import sha256
from pathlib import Path
from types import SimpleNamespace

from services.processes import Process, free_ports

S3_ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "anchor-test",
    "AWS_SECRET_ACCESS_KEY": "anchor-test-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}


def run(*command, **variables):
    subprocess.run(list(map(str, command)), check=True, capture_output=True, env=os.environ | variables)


@contextmanager
def running(command, log, **variables):
    process = Process(command, log, os.environ | variables).start()
    try:
        yield process
    finally:
        process.kill()


@contextmanager
def litewitness(folder):
    """Yields `url`, `key`, and `enroll(verifier_key)`, which makes it accept a log."""
    [port], database, key_file = free_ports(1), folder / "witness.db", folder / "witness.key"
    run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key_file)
    public = b64decode(key_file.with_suffix(".key.pub").read_text().split()[1])
    fingerprint = "SHA256:" + b64encode(sha256(public).digest()).decode().rstrip("=")

    def enroll(verifier_key):
        origin = verifier_key.partition("+")[0]
        run("witnessctl", "add-log", "-db", database, "-origin", origin)
        run("witnessctl", "add-key", "-db", database, "-origin", origin, "-key", verifier_key)

    with ExitStack() as stack:
        socket = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "agent"  # its path must be short
        agent = stack.enter_context(running(["ssh-agent", "-D", "-a", socket], folder / "agent.log"))
        agent.wait_until(lambda: "Agent pid" in agent.output(), "the agent listened")
        run("ssh-add", key_file, SSH_AUTH_SOCK=str(socket))
        command = ["litewitness", "-db", database, "-name", "witness.test", "-ssh-agent", socket]
        command += ["-key", fingerprint, "-listen", f"127.0.0.1:{port}"]
        witness = stack.enter_context(running(command, folder / "witness.log"))
        witness.wait_for_port(port)
        key = re.search(r'vkey="?([^\s"]+)', witness.output())[1]
        yield SimpleNamespace(url=f"http://127.0.0.1:{port}", key=key, enroll=enroll)


@contextmanager
def kubo(folder):
    """Yields the URL of the RPC."""
    [port] = free_ports(1)
    variables = {"IPFS_PATH": str(folder / "ipfs"), "IPFS_TELEMETRY": "off"}
    run("ipfs", "init", "--profile", "test", **variables)
    config_file = folder / "ipfs/config"
    config = json.loads(config_file.read_text())
    config["Addresses"] |= {"API": f"/ip4/127.0.0.1/tcp/{port}", "Gateway": [], "Swarm": []}
    config["AutoConf"] = {"Enabled": False}
    config_file.write_text(json.dumps(config))
    with running(["ipfs", "daemon", "--offline"], folder / "ipfs.log", **variables) as daemon:
        daemon.wait_until(lambda: "Daemon is ready" in daemon.output(), "it was ready")
        yield f"http://127.0.0.1:{port}"


@contextmanager
def seaweedfs(folder):
    """Yields `url` and a boto3 `client`. The credentials are those of S3_ENVIRONMENT."""
    import boto3

    access, secret = S3_ENVIRONMENT["AWS_ACCESS_KEY_ID"], S3_ENVIRONMENT["AWS_SECRET_ACCESS_KEY"]
    identity = {
        "name": "test",
        "credentials": [{"accessKey": access, "secretKey": secret}],
        "actions": ["Admin"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    flags = [f"-{part}.port{grpc}" for part in ("s3", "master", "volume", "filer") for grpc in ("", ".grpc")]
    ports = free_ports(len(flags))
    command = ["weed", "server", "-s3", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
    command += ["-master.telemetry=false", "-master.peers=none", "-s3.port.iceberg=0"]
    command += [f"-s3.config={folder / 's3.json'}", "-master.volumeSizeLimitMB=8", "-volume.max=200"]
    command += [f"-{part}.localSocket={folder / part}.sock" for part in ("s3", "filer")]
    command += [f"{flag}={port}" for flag, port in zip(flags, ports, strict=True)]
    with running(command, folder / "weed.log") as server:
        server.wait_for_port(ports[0])
        url = f"http://127.0.0.1:{ports[0]}"
        session = boto3.Session(access, secret, region_name="us-east-1")
        yield SimpleNamespace(url=url, client=session.client("s3", endpoint_url=url))
