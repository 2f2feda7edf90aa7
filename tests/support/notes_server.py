"""An MCP server on the official package, which tests start over stdio."""

import os

import anyio
from mcp.server.mcpserver import MCPServer

server = MCPServer("notes", log_level="CRITICAL")
NOTES = []


@server.tool()
def note(text: str) -> str:
    """Keep a note,
    and list them all."""
    NOTES.append(text)
    return ", ".join(NOTES)


@server.tool()
def process() -> int:
    """The server's process id."""
    return os.getpid()


@server.tool()
def refuse() -> str:
    """Fail."""
    raise ValueError("not today")


@server.tool()
async def stall() -> str:
    """Never answer."""
    await anyio.sleep_forever()


@server.tool()
def crash() -> str:
    """End the server."""
    os._exit(1)


if __name__ == "__main__":
    server.run()
