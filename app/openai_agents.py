"""execproof for the OpenAI Agents SDK."""

from execproof.producers.adapters import needing

with needing("openai-agents", "agents"):
    from execproof.producers.adapters.openai_agents import protect

__all__ = ["protect"]
