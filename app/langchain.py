"""execproof for LangChain and LangGraph."""

from execproof.producers.adapters import needing

with needing("langchain", "langchain", "langchain_core", "langgraph"):
    from execproof.producers.adapters.langchain_agents import GuardMiddleware
    from execproof.producers.adapters.langchain_callbacks import TraceHandler
    from execproof.producers.adapters.langchain_tools import VerifiedTool

__all__ = ["GuardMiddleware", "TraceHandler", "VerifiedTool"]
