"""The tools of a Model Context Protocol server, as tools for a trainer."""

import asyncio
import atexit
import base64
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from io import BytesIO
from typing import Any, Self

from PIL import Image

from burnish.rollout.tool_calls import Tool
from burnish.utils import InputError, first_line, require_package
from burnish.utils.threads import run_coroutine

_SECONDS_TO_CLOSE = 10
_CONNECTION_CLOSED = -32000  # the protocol's code


class MCPTools:
    """Connects to a server, and iterates over its tools: `GRPOTrainer(tools=MCPTools("python server.py"))`.

    `server` is the command that starts one on stdio, or the URL of one on streamable HTTP. No shell reads the command.
    `names` selects some of the tools, and `env` adds environment variables. All episodes share the server.
    """

    def __init__(
        self, server: str | Sequence[str], names: Sequence[str] | None = None, env: Mapping[str, str] | None = None,
        timeout: float = 60.0,
    ) -> None:  # fmt: skip
        mcp = require_package("mcp", "An MCP server", "'burnish[mcp]'")
        label = server if isinstance(server, str) else shlex.join(server)
        connected: Future[Any] = Future()
        self._mcp, self._is_closed = mcp, False
        self._is_up, self._must_end = asyncio.Event(), asyncio.Event()

        async def connect() -> None:
            target: object = server
            if not label.startswith(("http://", "https://")):
                command, *arguments = shlex.split(label) or [""]
                parameters = mcp.StdioServerParameters(command=command, args=arguments, env=env and dict(env))
                target = mcp.stdio_client(parameters, sys.__stderr__)
            async with mcp.Client(target) as self._client:
                pages = [await self._client.list_tools()]
                while pages[-1].next_cursor:
                    pages.append(await self._client.list_tools(cursor=pages[-1].next_cursor))
                if not connected.done():
                    connected.set_result([tool for page in pages for tool in page.tools])
                self._is_up.set()
                await self._must_end.wait()
                self._must_end.clear()

        async def serve() -> None:  # The task that opens a connection must also close it.
            try:
                while not self._is_closed:
                    await connect()
            finally:
                self._is_up.set()  # Calls then fail at once.

        self._serving: Future[Any] = run_coroutine(serve)
        atexit.register(self.close)
        wait([connected, self._serving], timeout, FIRST_COMPLETED)
        if not connected.done():
            error = self._serving.exception() if self._serving.done() else TimeoutError(f"no answer in {timeout:g} s")
            self._serving.cancel()
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            raise InputError(f"Cannot connect to the MCP server {label!r}: {first_line(error or OSError())}.")
        offered = {tool.name: tool for tool in connected.result()}
        names = list(offered) if names is None else names
        wanted = [names] if isinstance(names, str) else names
        if not wanted or set(wanted) - offered.keys():
            self.close()
            missing = next((f" {name!r}" for name in wanted if name not in offered), "")
            raise InputError(
                f"The MCP server {label!r} has no tool{missing}. It offers {', '.join(offered) or 'none'}."
            )
        self._tools = [self._as_function(offered[name]) for name in wanted]

    def __iter__(self) -> Iterator[Tool]:
        return iter(self._tools)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """End the connection, and a server that was started here. Python's exit does that too."""

        async def end() -> None:
            self._is_closed = True
            self._must_end.set()

        atexit.unregister(self.close)
        run_coroutine(end)
        wait([self._serving], _SECONDS_TO_CLOSE)

    async def _call(self, name: str, arguments: dict[str, object]) -> Any:
        """If the server dies, the calls that it had fail, and the next ones wait for it to start again."""
        await self._is_up.wait()
        client = self._client
        try:
            return await client.call_tool(name, arguments)
        except self._mcp.MCPError as error:
            is_first = client is self._client and self._is_up.is_set() and not self._serving.done()
            if error.code == _CONNECTION_CLOSED and is_first:
                self._is_up.clear()
                self._must_end.set()
            raise

    def _as_function(self, tool: Any) -> Tool:
        async def call(**arguments: object) -> object:
            result = await self._call(tool.name, arguments)
            parts = list(map(_as_content_part, result.content))
            text = "\n".join(str(part["text"]) for part in parts if "text" in part)
            if result.is_error:
                raise RuntimeError(text)
            if any("image" in part for part in parts):
                return parts
            return text if parts or result.structured_content is None else result.structured_content

        function = {"name": tool.name, "description": tool.description or "", "parameters": tool.input_schema}
        call.__name__ = tool.name
        vars(call)["json_schema"] = {"type": "function", "function": function}
        return call


def _as_content_part(block: Any) -> dict[str, object]:
    if block.type == "image":
        return {"type": "image", "image": Image.open(BytesIO(base64.b64decode(block.data)))}
    text = getattr(getattr(block, "resource", block), "text", None)
    return {"type": "text", "text": f"[{block.type} {getattr(block, 'uri', '')}]" if text is None else text}
