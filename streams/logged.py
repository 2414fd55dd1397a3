"""Logging a statement and waiting until the log holds it."""

import time
from collections.abc import Callable

from execproof.schemas.entries import Statement
from execproof.schemas.errors import Unavailable
from execproof.sinks.store import Store
from execproof.streams.access import StoreAccess

GRACE_SECONDS = 30.0  # for a worker to do what it does at once when all is well
_POLL_SECONDS = 0.1


def wait_until(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def log_and_wait(store: Store, statement: Statement) -> int:
    """Return the entry's index once a checkpoint covers it."""
    start = store.log_size()
    with StoreAccess.shared(store.settings) as access:
        signature = access.log(statement).signature.hex()
    query = (
        "SELECT idx FROM log_rows WHERE idx >= {start:UInt64} AND signature = unhex({signature:String})"
        " AND idx < (SELECT max(size) FROM checkpoint_rows) ORDER BY idx LIMIT 1"
    )
    if not wait_until(lambda: store.select(query, start=start, signature=signature), GRACE_SECONDS):
        raise Unavailable("Kafka has the log entry, but no worker has stored it; start one and try again")
    return int(store.value(query, start=start, signature=signature))
