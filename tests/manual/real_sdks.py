"""Agent frameworks against a server. `real_software` runs this with their own Python.

Usage: real_sdks.py FRAMEWORK BASE_URL. It prints the answers to two turns: one in which a tool
returns an image, and one that sends a file.
"""

import base64
import json
import os
import sys

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
)
PDF = b"%PDF-1.4\n%%EOF\n"
CALL = "/call photograph {}"


def data_url(mime, data):
    return f"data:{mime};base64,{base64.b64encode(data).decode()}"


def openai_agents(url):
    import agents
    import openai

    agents.set_tracing_disabled(True)

    @agents.function_tool
    def photograph() -> agents.ToolOutputImage:
        """Take a picture."""
        return agents.ToolOutputImage(image_url=data_url("image/png", PNG))

    client = openai.AsyncOpenAI(base_url=url, api_key=os.environ["JAC_API_KEY"], max_retries=0)
    model = agents.OpenAIResponsesModel("local-model", client)
    agent = agents.Agent(name="guide", model=model, tools=[photograph])
    file = {
        "type": "input_file",
        "filename": "a.pdf",
        "file_data": data_url("application/pdf", PDF),
    }
    turns = [CALL, [{"role": "user", "content": [file]}]]
    return [agents.Runner.run_sync(agent, turn).final_output for turn in turns]


def pydantic_ai(url):
    from pydantic_ai import Agent, BinaryContent
    from pydantic_ai.models.openai import OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    def photograph() -> BinaryContent:
        """Take a picture."""
        return BinaryContent(PNG, media_type="image/png")

    provider = OpenAIProvider(base_url=url, api_key=os.environ["JAC_API_KEY"])
    agent = Agent(OpenAIResponsesModel("local-model", provider=provider), tools=[photograph])
    turns = [CALL, ["Read this.", BinaryContent(PDF, media_type="application/pdf")]]
    return [agent.run_sync(turn).output for turn in turns]


if __name__ == "__main__":
    framework = {"openai-agents": openai_agents, "pydantic-ai": pydantic_ai}[sys.argv[1]]
    print(json.dumps(framework(sys.argv[2])))
