"""A real MCP server, on standard input and output, or on a loopback port. It notes each call in a file."""

import sys
from pathlib import Path

import anyio
from mcp.server import MCPServer

server = MCPServer("test", log_level="CRITICAL")


@server.tool()
async def weather(city: str, days: int = 1) -> str:
    """The forecast"""
    with Path(sys.argv[1]).open("a", encoding="utf-8") as log:
        print(city, file=log)
    if city == "Slow":
        await anyio.sleep(60)
    if city == "Nowhere":
        raise ValueError(city)
    return f"<b>Rain</b> in {city} for {days}"


if __name__ == "__main__":
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[2])) if sys.argv[2:] else server.run()
