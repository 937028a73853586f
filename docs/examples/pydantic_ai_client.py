"""Uses a JAC server as the model of a pydantic-ai agent, which runs the tools.

The session holds the conversation, so use one model for one conversation.

JAC_API_KEY=secret python pydantic_ai_client.py ws://127.0.0.1:8765 '/call age {"era": "Triassic"}'
"""

import asyncio
import json
import os
import sys

import pydantic_ai as ai
from pydantic_ai.models.function import AgentInfo, DeltaToolCall, FunctionModel

from jac_bindings.asyncio import Session, connect
from jac_proto import AssistantChunk, ToolCall, ToolSpec


def jac_model(session: Session) -> FunctionModel:
    turn, declared = None, set()

    async def stream(messages: list[ai.ModelMessage], info: AgentInfo):
        nonlocal turn, declared
        tools = [*info.function_tools, *info.output_tools]
        specs = [ToolSpec(t.name, t.description or "", t.parameters_json_schema) for t in tools]
        names = {spec.name for spec in specs}
        session.update_tools(specs, remove=declared - names)
        declared, parts = names, messages[-1].parts
        if prompts := [part.content for part in parts if isinstance(part, ai.UserPromptPart)]:
            turn = session.ask("\n".join(prompts))
        for part in () if prompts else parts:
            if isinstance(part, ai.ToolReturnPart):
                output, failed = part.model_response_str(), part.outcome != "success"
                session.send_tool_output(part.tool_call_id, output, is_error=failed)
            elif isinstance(part, ai.RetryFeedbackPart):
                turn = session.ask(part.model_response())
        async for event in turn:
            if isinstance(event, AssistantChunk) and event.content:
                yield event.content
            elif isinstance(event, ToolCall):
                arguments = json.dumps(event.arguments)
                yield {0: DeltaToolCall(event.name, arguments, tool_call_id=event.call_id)}
                return  # The agent runs the tool, and its next request goes on with this turn.

    return FunctionModel(stream_function=stream, model_name="jac")


def age(era: str) -> str:
    """Say how long ago an era began."""
    return {"Triassic": "252 million years"}.get(era, "unknown")


async def main(url: str, question: str) -> None:
    async with connect(url, api_key=os.environ["JAC_API_KEY"]) as session:
        agent = ai.Agent(jac_model(session), tools=[age])
        async with agent.run_stream_events(question) as events:
            async for event in events:
                if isinstance(event, ai.AgentRunResultEvent):
                    print(event.result.output)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
