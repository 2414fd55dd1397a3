"""Stop an AI agent's forbidden tool calls, record every step, and prove the record."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from execproof.producers.call import Call, ToolOptions
    from execproof.producers.guard import Guard
    from execproof.producers.refusals import ApprovalPending, Denied
    from execproof.producers.trace import Trace
    from execproof.schemas.errors import EvidenceError, ExecproofError, InputError, Unavailable
    from execproof.schemas.findings import Violation
    from execproof.streams.subscriber import Subscription, violations

__all__ = [
    "ApprovalPending",
    "Call",
    "Denied",
    "EvidenceError",
    "ExecproofError",
    "Guard",
    "InputError",
    "Subscription",
    "ToolOptions",
    "Trace",
    "Unavailable",
    "Violation",
    "violations",
]

# Loaded on first use, so that a command or a verifier does not pay for the Guard.
_MODULES = {
    "producers.call": ("Call", "ToolOptions"),
    "producers.guard": ("Guard",),
    "producers.refusals": ("ApprovalPending", "Denied"),
    "producers.trace": ("Trace",),
    "schemas.errors": ("EvidenceError", "ExecproofError", "InputError", "Unavailable"),
    "schemas.findings": ("Violation",),
    "streams.subscriber": ("Subscription", "violations"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(import_module(f"execproof.{module}"), name)
        raise AttributeError(f"module 'execproof' has no attribute {name!r}")
