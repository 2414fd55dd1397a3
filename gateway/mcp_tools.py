"""The input schemas of a server's tools. The proxy asks for them itself, since a client need not."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, Final

from cachetools import TTLCache

from execproof.gateway import mcp_messages as rpc
from execproof.gateway.limits import Refusal
from execproof.gateway.mcp_messages import Message

KEEP_SECONDS: Final = 60
LIST_SECONDS: Final = 30
_MAX_PAGES: Final = 100
_MAX_SESSIONS: Final = 256

Ask = Callable[[Message], Awaitable[Any]]


class ListingRefused(Exception):
    """The server's own error, such as for an unknown session, which is then the call's answer too."""

    def __init__(self, error: Any) -> None:
        self.error = error


class ToolSchemas:
    def __init__(self) -> None:
        self._known: TTLCache[Hashable, dict[str, Any]] = TTLCache(_MAX_SESSIONS, KEEP_SECONDS)

    def forget(self) -> None:
        self._known.clear()

    async def of(self, session: Hashable, tool: str, call: Message, ask: Ask) -> Any:
        """None if the server lists no such tool."""
        schemas = self._known.get(session, {})
        if tool not in schemas:
            try:
                async with asyncio.timeout(LIST_SECONDS):
                    schemas = self._known[session] = await self._listed(call.get("_meta"), ask)
            except TimeoutError:
                raise Refusal(504, "the MCP server did not list its tools in time") from None
        return schemas.get(tool)

    async def _listed(self, meta: Any, ask: Ask) -> dict[str, Any]:
        params: Message = {}
        if isinstance(meta, dict):  # without a session, each request states the protocol's version there
            params["_meta"] = {name: item for name, item in meta.items() if name.startswith(rpc.RESERVED)}
        schemas: dict[str, Any] = {}
        for _ in range(_MAX_PAGES):
            answer = await ask(
                {"jsonrpc": "2.0", "id": rpc.new_id(), "method": "tools/list", "params": params}
            )
            if (error := answer.get("error")) and rpc.id_of(error, "code") != rpc.NO_METHOD:
                raise ListingRefused(error)
            page = answer.get("result") or {}
            schemas |= {tool["name"]: tool.get("inputSchema") for tool in page.get("tools", ())}
            if not page.get("nextCursor"):
                return schemas
            params = params | {"cursor": page["nextCursor"]}
        raise Refusal(502, f"the MCP server lists over {_MAX_PAGES} pages of tools")
