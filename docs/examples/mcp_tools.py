"""Gives a model the tools of an MCP server, which this program starts. It needs `mcp`.

JAC_API_KEY=secret python mcp_tools.py ws://127.0.0.1:8765 "What is new?" python my_mcp_server.py
"""

import asyncio
import os
import sys

import mcp

from jac_bindings.asyncio import connect
from jac_proto import Image, Tool, ToolError


async def tools_of(server: mcp.Client) -> list[Tool]:
    page = await server.list_tools()
    listed = list(page.tools)
    while page.next_cursor:
        page = await server.list_tools(cursor=page.next_cursor)
        listed += page.tools
    return [as_tool(server, each) for each in listed]


def as_tool(server: mcp.Client, listed) -> Tool:
    async def call(**arguments):
        # Cancelling the turn cancels this call, and the MCP client then tells its server.
        result = await server.call_tool(listed.name, arguments)
        text = "\n".join(part.text for part in result.content if part.type == "text")
        if result.is_error:
            raise ToolError(text)
        parts = [part for part in result.content if part.type == "image"]
        images = [Image(f"data:{part.mime_type};base64,{part.data}") for part in parts]
        return [text, *images] if images else text

    description = listed.description or ""
    return Tool(call, name=listed.name, description=description, parameters=listed.input_schema)


async def main(url: str, question: str, command: str, *args: str) -> None:
    async with mcp.Client(mcp.StdioServerParameters(command=command, args=list(args))) as server:
        tools = await tools_of(server)
        async with connect(url, api_key=os.environ["JAC_API_KEY"], tools=tools) as session:
            print((await session.ask(question).result()).text)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
