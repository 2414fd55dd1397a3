"""ClickHouse for tests: the server named by EXECPROOF_TEST_CLICKHOUSE, else an HTTP front over chDB."""

import os
import secrets
import sys
from contextlib import AbstractContextManager
from pathlib import Path
from urllib.parse import quote

from services.certificates import CertificateAuthority
from services.processes import Process, free_ports

SERVER_VARIABLE = "EXECPROOF_TEST_CLICKHOUSE"


class Front:
    """`url` is plain HTTP and `secure_url` is HTTPS; both carry the password."""

    real = False

    def __init__(self, folder):
        self.port, tls_port = free_ports(2)
        root = CertificateAuthority(folder)
        self.ca, password = root.certificate, secrets.token_hex(8)
        self.url = f"http://default:{password}@127.0.0.1:{self.port}"
        self.secure_url = f"https://default:{password}@127.0.0.1:{tls_port}?ca_cert={quote(str(self.ca))}"
        program = [sys.executable, "-P", Path(__file__).with_name("chdb_front.py")]
        self.process = Process(
            [*program, folder / "data", self.port, tls_port, *root.issue("clickhouse")],
            folder / "front.log",
            os.environ | {"CHDB_PASSWORD": password},
        )

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.kill()
            raise
        return self

    def start(self):
        self.process.start().wait_for_port(self.port)

    def kill(self):
        self.process.kill()

    def __exit__(self, *_):
        self.kill()


class Server(AbstractContextManager):
    real = True

    def __init__(self, url):
        self.url = url

    def __exit__(self, *_):
        pass


def best_clickhouse(folder, url=None):
    url = url or os.environ.get(SERVER_VARIABLE)
    return Server(url) if url else Front(folder)
