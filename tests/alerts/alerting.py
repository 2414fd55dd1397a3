"""Violations to subscribe to, made by a real Guard or put straight into the store or the topic."""

import itertools
from contextlib import closing, suppress
from datetime import UTC, datetime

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
