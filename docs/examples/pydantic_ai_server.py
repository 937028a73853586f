"""Serves a pydantic-ai agent over JAC and the Responses API. The agent runs its own tools.

JAC_API_KEY=secret python pydantic_ai_server.py 8765 test
"""

import asyncio
import os
import sys

import pydantic_ai as ai

from jac_bindings.asyncio import serve
from jac_proto import Message, ModelRequest, Usage


def as_model(agent: ai.Agent):
    async def model(request: ModelRequest):
        history = [
            ai.ModelResponse([ai.TextPart(item.text)])
            if item.role == "assistant"
            else ai.ModelRequest([ai.UserPromptPart(item.text)])
            for item in request.conversation
            if isinstance(item, Message) and item is not request.message
        ]
        options = {"message_history": history, "instructions": request.instructions}
        async with agent.run_stream_events(request.message.text, **options) as events:
            async for event in events:
                match event:
                    case ai.PartStartEvent(part=ai.TextPart(content=text)):
                        yield text
                    case ai.PartDeltaEvent(delta=ai.TextPartDelta(content_delta=text)):
                        yield text
                    case ai.AgentRunResultEvent(result=result):
                        yield Usage(result.usage.input_tokens, result.usage.output_tokens)

    return model


async def main(port: str, model_name: str) -> None:
    model = as_model(ai.Agent(model_name))
    async with serve(model, port=int(port), keys=os.environ["JAC_API_KEY"]) as server:
        print("listening on", server.url, flush=True)
        await server.wait()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
