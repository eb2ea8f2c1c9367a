"""The tools of the MCP servers that the owner has named. Only they run anything: a model's call is only data."""

import json
import logging
import re
import shlex
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import wait
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import anyio
from anyio.from_thread import start_blocking_portal

from specgui.errors import InputError, SpecguiError, how_to_install
from specgui.shapes import MOST_TOOLS, Json, read_tools
from specgui.system.files import read_json_object
from specgui.text.messages import clean

log = logging.getLogger(__name__)

ANSWER_SECONDS = 120  # for a server to start, or a tool to run


@dataclass
class Server:
    name: str
    entry: Json  # as in an mcpServers file: `command`, `args`, `env` and `cwd`, or `url` and `headers`
    client: Any = None
    tools: list[Any] = field(default_factory=list)
    fault: str = "has not started yet"


def read_servers(entries: Sequence[str]) -> list[Server]:
    """A name says nothing of a command's arguments or a URL's path, which may hold a key."""
    servers: list[Server] = []
    for number, entry in enumerate(entries, 1):
        if entry.startswith(("http://", "https://")):
            servers.append(Server(f"server{number}", {"url": entry}))
        elif entry.lower().endswith(".json") and (Path(entry).expanduser().is_file() or len(entry.split()) == 1):
            servers += _read_file(Path(entry).expanduser())
        else:
            try:
                command, *words = (word.strip('"') if sys.platform == "win32" else word for word in _words(entry))
            except ValueError as error:
                raise SpecguiError(f"The command of MCP server {number} is empty, or has an open quote.") from error
            servers.append(Server(f"server{number}", {"command": command, "args": words}))
    return servers


def _words(command: str) -> list[str]:
    return shlex.split(command, posix=sys.platform != "win32")


def _read_file(path: Path) -> list[Server]:
    content = read_json_object(path)
    listed = content.get("mcpServers", content.get("servers"))
    if not (isinstance(listed, dict) and listed):
        raise SpecguiError(f"{path} is missing, or has no mcpServers. Name a file that lists some.")
    for name, entry in listed.items():
        if not (isinstance(entry, dict) and isinstance(entry.get("command", entry.get("url")), str)):
            raise SpecguiError(f"In {path}, {name} needs a command or a url.")
    return [Server(name, entry) for name, entry in listed.items() if not entry.get("disabled")]


class Toolbox:
    """Servers start in the background, and their tools appear as each is ready."""

    def __init__(self, entries: Sequence[str]) -> None:
        self._servers, self._running = read_servers(entries), ExitStack()
        if self._servers and not find_spec("mcp"):
            raise SpecguiError(f"--mcp needs the mcp package. {how_to_install('mcp')}")

    def __bool__(self) -> bool:
        return bool(self._servers)

    def start(self) -> None:
        """It imports on another thread, so call it once the page has been imported."""
        if self._servers:
            self._portal = self._running.enter_context(start_blocking_portal())
            for server in self._servers:
                self._running.callback(self._portal.start_task_soon(_connect, server).cancel)

    def close(self) -> None:
        self._running.close()

    @property
    def faults(self) -> list[str]:
        return [f"The MCP server {server.name} {server.fault}." for server in self._servers if server.fault]

    @property
    def tools(self) -> list[Json]:
        return [_described(tool, name) for name, (_, tool) in self._by_name().items()]

    def has(self, name: str) -> bool:
        return name in self._by_name()

    def require(self, name: str) -> tuple[Server, Any]:
        if not (found := self._by_name().get(name)):
            raise InputError(f"No MCP server that is running has the tool {name}. Deny the call.")
        return found

    def run(self, name: str, arguments: Json, cancel: threading.Event) -> str:
        """The result as text. A failure is a result too, from which the model may learn."""
        server, tool = self.require(name)
        result = self._portal.start_task_soon(server.client.call_tool, tool.name, arguments)
        while not wait([result], 0.1).done:
            if cancel.is_set() and result.cancel():
                return "The user stopped this call before it had answered."
        try:
            return clean(_as_text(result.result()))
        except Exception as error:  # the server, the transport and the protocol each have their own
            return f"Error: the call failed ({_cause(error)})."

    def _by_name(self) -> dict[str, tuple[Server, Any]]:
        """Where two servers have a tool of one name, neither keeps that name: an approval must mean one thing."""
        offered = [(server, tool) for server in self._servers for tool in server.tools]
        names = [tool.name for _, tool in offered]
        named = ((f"{s.name}_{t.name}" if names.count(t.name) > 1 else t.name, (s, t)) for s, t in offered)
        return {re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[:128]: found for name, found in named}


async def _connect(server: Server) -> None:
    try:
        async with AsyncExitStack() as connection:
            server.client = await _open(server.entry, connection)
            page = await server.client.list_tools()
            tools = list(page.tools)
            while page.next_cursor and len(tools) <= MOST_TOOLS:
                tools += (page := await server.client.list_tools(cursor=page.next_cursor)).tools
            read_tools([_described(tool, f"tool{index}") for index, tool in enumerate(tools)])
            server.tools, server.fault = tools, ""
            log.info("The MCP server %s has these tools: %s", server.name, ascii([tool.name for tool in tools]))
            await anyio.sleep_forever()
    except Exception as error:
        server.tools, server.fault = [], f"cannot be used ({_cause(error)}). Check it, and restart specgui"
        log.warning("The MCP server %s %s.", server.name, server.fault)


async def _open(entry: Json, connection: AsyncExitStack) -> Any:
    import httpx2
    from mcp import Client, StdioServerParameters
    from mcp.client.streamable_http import streamable_http_client

    transport: Any
    if "command" in entry:
        transport = StdioServerParameters(
            **{key: entry[key] for key in entry.keys() & {"command", "args", "env", "cwd"}}
        )
    else:
        http = httpx2.AsyncClient(headers=entry.get("headers"), timeout=ANSWER_SECONDS)
        transport = streamable_http_client(entry["url"], http_client=await connection.enter_async_context(http))
    return await connection.enter_async_context(Client(transport, read_timeout_seconds=ANSWER_SECONDS))


def _described(tool: Any, name: str) -> Json:
    return {"name": name, "description": tool.description, "parameters": tool.input_schema}


def _as_text(result: Any) -> str:
    parts = [getattr(getattr(part, "resource", part), "text", None) or f"[{part.type}]" for part in result.content]
    if not parts and result.structured_content is not None:
        parts = [json.dumps(result.structured_content, ensure_ascii=False)]
    return "Error: " * bool(result.is_error) + "\n".join(parts)


def _cause(error: BaseException) -> str:
    """With no URL, which may hold a key."""
    while inner := getattr(error, "exceptions", None):  # anyio's task groups wrap it
        error = inner[0]
    return re.sub(r"https?://\S+", "its URL", str(error).partition("\n")[0])[:200] or type(error).__name__
