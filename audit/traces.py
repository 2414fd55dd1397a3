"""Finding one trace."""

import re

from execproof.schemas.errors import InputError
from execproof.schemas.stored import TraceSummary
from execproof.sinks.store import Store


def find_trace(store: Store, wanted: str) -> TraceSummary:
    """By its id, or by the first six or more digits of it."""
    prefix = wanted.strip().lower()
    if not re.fullmatch(r"[0-9a-f]{6,32}", prefix):
        raise InputError(f"{wanted!r} is not a trace id: 32 hex digits, or at least the first 6")
    found = store.traces("startsWith(trace_id, {prefix:String}) AND events > 0", 2, prefix=prefix)
    if not found:
        raise InputError(
            f"the store has no trace {prefix}; list them with: execproof query 'SELECT * FROM traces'"
        )
    if len(found) > 1:
        raise InputError(f"more than one trace starts with {prefix}; give more digits")
    return found[0]
