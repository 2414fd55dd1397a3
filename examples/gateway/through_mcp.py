"""The official MCP client (`pip install mcp`), with the proxy put before the server's command line."""

import asyncio
import os
import sys
from pathlib import Path

from mcp import Client, StdioServerParameters

HERE = Path(__file__).parent
PROXY = ["-m", "execproof", "gateway", "mcp", "--policies", str(HERE / "policies.yaml"), "--user", "u1"]
SERVER = [sys.executable, str(HERE / "shop_server.py")]


async def main():
    # An MCP client passes on few variables unless it is told to.
    settings = {name: value for name, value in os.environ.items() if name.startswith("EXECPROOF_")}
    proxy = StdioServerParameters(command=sys.executable, args=[*PROXY, "--", *SERVER], env=settings)
    async with Client(proxy) as client:
        for amount in 900, 80:
            result = await client.call_tool("refund", {"order": "123", "amount": amount})
            print(result.content[0].text)


asyncio.run(main())
