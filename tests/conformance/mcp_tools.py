"""The suite's tools as an MCP server on stdio. It notes each run in the file that its argument names."""

import json
import sys
from pathlib import Path

from conformance.driver import toolbox
from services.gateway import mcp_server


class Runs:
    def append(self, run):
        with Path(sys.argv[1]).open("a") as file:
            file.write(json.dumps(run) + "\n")


if __name__ == "__main__":
    mcp_server(toolbox(Runs())).run()
