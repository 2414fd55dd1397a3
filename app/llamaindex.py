"""execproof for LlamaIndex."""

from execproof.producers.adapters import needing

with needing("llamaindex", "llama_index"):
    from execproof.producers.adapters.llamaindex import protect

__all__ = ["protect"]
