"""execproof for Pydantic AI."""

from execproof.producers.adapters import needing

with needing("pydantic-ai", "pydantic_ai"):
    from execproof.producers.adapters.pydantic_ai import GuardCapability

__all__ = ["GuardCapability"]
