"""Violations, made by a real Guard or put straight into the store or the topic, and a receiver for them."""

import itertools
import threading
import time
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from execproof import Denied, Guard
from execproof.schemas.findings import Violation
from execproof.schemas.publisher import Publisher
from execproof.streams.access import StoreAccess

POLICIES = """
policy_set: till
policies:
  - {policy_id: tools, effect: ALLOW}
  - policy_id: refund_limit
    description: At most 500 a refund.
    conditions: [action.params.amount <= 500]
    effect: DENY
    on_violation: alert_to_slack(#risk-channel)
"""
_numbers = itertools.count()


def refund(folder, amount, user="u1"):
    """Attempt one through a Guard, and return the trace's id."""
    (folder / "till.yaml").write_text(POLICIES)
    guard = Guard(folder / "till.yaml", "support")
    with guard.trace(user=user) as trace, suppress(Denied):
        guard.begin("refund", {"amount": amount}).finish("paid")
    guard.flush()
    return trace.id


def made_up(count=1, **fields):
    def one(number):
        usual = {
            "id": f"{number:032x}", "trace_id": f"{number + 1:032x}", "seq": 1, "time": datetime.now(UTC),
            "policy_id": "refund_limit", "effect": "DENY", "blocked": True, "reason": "too much",
            "notify": ("alert_to_slack(#risk-channel)",), "tool": "refund", "agent": "support",
            "session": "s1", "user_id": "u1", "source": "",
        }  # fmt: skip
        return Violation(**usual | fields)

    return [one(next(_numbers)) for _ in range(count)]


def publish(settings, violations):
    """As a worker would."""
    if settings.kafka:
        with closing(Publisher(settings)) as publisher:
            publisher.violations(violations)
    else:
        with StoreAccess.shared(settings) as access, access.use() as store:
            store.add_violations(violations)
        (settings.home / "violations.changed").touch()
    return violations


class Receiver(ThreadingHTTPServer):
    """Stands for Slack, a webhook's owner or a log store. `answers` are used up before it answers 200."""

    def __init__(self, *answers):
        self.answers, self.requests = list(answers), []
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/T0/secret-path"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def accepted(self):
        return [request for request in self.requests if request.status == 200]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        status = self.server.answers.pop(0) if self.server.answers else 200
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.server.requests.append(
            SimpleNamespace(path=self.path, headers=headers, body=body, status=status, time=time.monotonic())
        )
        self.send_response(status)
        if status == 429:
            self.send_header("Retry-After", "1")
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def running(service):
    service.start()
    try:
        yield
    finally:
        service.stop()
