"""The examples for MCP and pydantic-ai, against those packages."""

import asyncio
import base64
import runpy
import sys
from pathlib import Path

import mcp
import pydantic_ai as ai
import pytest
from mcp.server import mcpserver
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

from jac_bindings.asyncio import Responses, connect, serve
from jac_bindings.models import echo
from jac_proto import Image, ToolCall, ToolRan, ToolResult
from tests.commands import KEY

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("JAC_API_KEY", KEY)


def test_an_mcp_servers_tools_give_text_images_and_errors_and_are_cancelled():
    tools, started, stopped = mcpserver.MCPServer("test"), asyncio.Event(), asyncio.Event()

    @tools.tool()
    def add(a: int, b: int) -> int:
        return a + b

    @tools.tool()
    def draw():
        return ["a dot", mcpserver.Image(data=b"dot", format="png")]

    @tools.tool()
    async def wait():
        started.set()
        try:
            await asyncio.sleep(60)
        finally:
            stopped.set()

    async def result_of(session, call):
        turn = session.ask(f"/call {call}")
        (result,) = [event.result async for event in turn if isinstance(event, ToolRan)]
        return result

    async def main():
        async with mcp.Client(tools) as client, serve(echo, port=0, keys=KEY) as server:
            found = await example("mcp_tools")["tools_of"](client)
            async with connect(server.url, api_key=KEY, tools=found) as session:
                assert (await result_of(session, 'add {"a": 1, "b": 2}')).output == "3"
                drawn = await result_of(session, "draw")
                url = f"data:image/png;base64,{base64.b64encode(b'dot').decode()}"
                assert (drawn.output, drawn.attachments) == ("a dot", (Image(url),))
                failed = await result_of(session, 'add {"a": "x"}')
                assert failed.is_error and "add" in failed.output
                turn = session.ask("/call wait")
                await asyncio.wait_for(started.wait(), 10)
                turn.cancel()
                await asyncio.wait_for(stopped.wait(), 10)

    asyncio.run(main())


def test_the_mcp_example_starts_its_server(tmp_path, capfd):
    (script := tmp_path / "server.py").write_text(
        "from mcp.server import MCPServer\n"
        "server = MCPServer('test')\n"
        "server.tool(name='greet')(lambda: 'hello')\n"
        "server.run()\n"
    )

    async def main():
        async with serve(echo, port=0, keys=KEY) as server:
            await example("mcp_tools")["main"](
                server.url, "/call greet", sys.executable, str(script)
            )

    asyncio.run(main())
    assert capfd.readouterr().out == "hello\n"


def test_a_pydantic_ai_agent_is_served_over_both_protocols():
    async def think(messages, info):
        if isinstance(last := messages[-1].parts[-1], ai.ToolReturnPart):
            yield f"{last.content}, "
            yield f"after {len(messages)} messages"
        else:
            yield {0: DeltaToolCall("shout", f'{{"text": "{last.content}"}}')}

    def shout(text: str) -> str:
        return text.upper()

    agent = ai.Agent(FunctionModel(stream_function=think), tools=[shout])

    async def main():
        model = example("pydantic_ai_server")["as_model"](agent)
        async with serve(model, port=0, keys=KEY) as server:
            async with connect(server.url, api_key=KEY) as session:
                assert (await session.ask("a").result()).text == "A, after 3 messages"
                second = await session.ask("b").result()
                assert second.text == "B, after 5 messages" and second.usage.output_tokens
            async with Responses(server.url, api_key=KEY) as client:
                first = await client.create(input="c")
                response = await client.create(input="d", previous_response_id=first.id)
                assert response.text == "D, after 5 messages"

    asyncio.run(main())


def test_jac_is_a_model_for_pydantic_ai(capsys):
    client = example("pydantic_ai_client")

    def model(request):
        if not isinstance(request.conversation[-1], ToolResult):
            yield ToolCall("age", {"era": "Triassic"})
            yield ToolCall("age", {})
        else:
            good, bad = request.conversation[-2:]
            yield f"{request.message.text}: {good.output}, {bad.is_error}"

    async def main():
        async with serve(echo, port=0, keys=KEY) as server:
            await client["main"](server.url, '/call age {"era": "Triassic"}')
        async with (
            serve(model, port=0, keys=KEY) as server,
            connect(server.url, api_key=KEY) as session,
        ):
            agent, history = ai.Agent(client["jac_model"](session), tools=[client["age"]]), []
            for question in ("one", "two"):
                async with agent.run_stream_events(question, message_history=history) as events:
                    *_, last = [event async for event in events]
                assert last.result.output == f"{question}: 252 million years, True"
                history = last.result.all_messages()

    asyncio.run(main())
    assert capsys.readouterr().out.endswith("252 million years\n")
