"""A worker's HTTP endpoints: /health, /ready and /metrics.

They tell nothing of what agents did. Even so, /metrics needs a token from anywhere but this host.
"""

import errno
import hmac
import logging
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address
from urllib.parse import urlsplit

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from execproof.anchoring.anchors.registry import Registry
from execproof.schemas.errors import InputError
from execproof.schemas.files import write_whole
from execproof.schemas.keys import Keyring
from execproof.schemas.settings import Settings
from execproof.spool.reader import SpoolReader
from execproof.streams import metrics

DEFAULT_PORT = 9464
STUCK_SECONDS = 600  # twice the longest wait for ClickHouse

log = logging.getLogger("execproof")


class Health:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._trouble: str | None = "starting"
        self._heard = time.monotonic()

    def report(self, trouble: str | None) -> None:
        """Call regularly, with the reason why no work gets done, or None."""
        if trouble != self._trouble:
            log.log(logging.WARNING if trouble else logging.INFO, "%s", trouble or "ready")
        self._trouble, self._heard = trouble, time.monotonic()

    def answer(self, path: str, client: str, authorization: str) -> tuple[HTTPStatus, bytes]:
        alive = time.monotonic() - self._heard < STUCK_SECONDS
        if path in ("/health", "/ready"):
            fine = alive and (path == "/health" or not self._trouble)
            return (HTTPStatus.OK, b"ok\n") if fine else (HTTPStatus.SERVICE_UNAVAILABLE, b"see the log\n")
        if path != "/metrics":
            return HTTPStatus.NOT_FOUND, b"try /health, /ready or /metrics\n"
        if not ip_address(client).is_loopback and not hmac.compare_digest(
            authorization.encode(), b"Bearer " + self.token()
        ):
            return HTTPStatus.UNAUTHORIZED, b"send the home's metrics.token as a bearer token\n"
        self._read_home()
        return HTTPStatus.OK, generate_latest()

    def token(self) -> bytes:
        path = self._settings.home / "metrics.token"
        if not path.exists() or not path.read_bytes().strip():
            write_whole(path, secrets.token_urlsafe().encode(), replace=path.exists())
        return path.read_bytes().strip()

    def _read_home(self) -> None:
        home = self._settings.home
        metrics.SPOOL.set(SpoolReader(home / "spool", Keyring(home).writer_key()).backlog())
        registry = Registry(home)
        for name in registry.names():
            status = registry.status(name)
            metrics.ANCHOR_SUCCESS.labels(name).set(status.succeeded or 0)
            metrics.ANCHOR_FAILURES.labels(name).set(status.failures)

    @contextmanager
    def serving(self, listen: str | None) -> Iterator[None]:
        """By default on loopback, at the first free port from DEFAULT_PORT on."""
        health = self

        class Handler(BaseHTTPRequestHandler):
            timeout = 10

            def do_GET(self) -> None:
                path, client = self.path.partition("?")[0], self.client_address[0]
                status, body = health.answer(path, client, self.headers.get("Authorization", ""))
                self.send_response(status)
                self.send_header("Content-Type", CONTENT_TYPE_PLAIN_0_0_4)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_: object) -> None:
                """Probes would fill the log."""

        with _bind(listen, Handler) as server:
            host, port = server.socket.getsockname()[:2]
            if not ip_address(host).is_loopback:
                self.token()
            threading.Thread(target=server.serve_forever, name="health", daemon=True).start()
            log.info("health and metrics at http://%s:%d", f"[{host}]" if ":" in host else host, port)
            try:
                yield
            finally:
                server.shutdown()


class _Server6(ThreadingHTTPServer):
    address_family = socket.AF_INET6


def _bind(listen: str | None, handler: type[BaseHTTPRequestHandler]) -> ThreadingHTTPServer:
    if listen is None:
        for port in range(DEFAULT_PORT, DEFAULT_PORT + 100):
            try:
                return ThreadingHTTPServer(("127.0.0.1", port), handler)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
    try:
        address = urlsplit(f"//{listen or '127.0.0.1:0'}")
        if not address.hostname or address.port is None:
            raise ValueError("expected HOST:PORT")
        server = _Server6 if ":" in address.hostname else ThreadingHTTPServer
        return server((address.hostname, address.port), handler)
    except (ValueError, OSError) as error:
        raise InputError(f"--listen {listen}: {error}") from None
