"""An ordinary MCP server, which knows nothing of execproof."""

from mcp.server import MCPServer

server = MCPServer("shop", log_level="ERROR")


@server.tool()
def refund(order: str, amount: float) -> str:
    """Refund an order."""
    return f"paid {amount:g} for order {order}"


server.run()
