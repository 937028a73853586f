"""Agent frameworks against a server. `real_software` runs this with their own Python.

Usage: real_sdks.py FRAMEWORK BASE_URL.

openai-agents and pydantic-ai print the answers to two turns: one in which a tool returns an image,
and one that sends a file. openai and agent-framework use stored and background responses. They
print a line for each check, with what was got and what was expected. After the line `restart` they
wait until a line on stdin says that the server has been killed and started again.
"""

import asyncio
import base64
import json
import os
import sys
import time

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
)
PDF = b"%PDF-1.4\n%%EOF\n"
CALL = "/call photograph {}"
COUNT = "Count slowly."
COUNTED = "".join(f"{number} " for number in range(20))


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


def report(what, got, expected):
    print(json.dumps([what, got, expected]), flush=True)


def restart_server():
    print("restart", flush=True)
    input()


def openai_package(url):
    import openai

    responses = openai.OpenAI(base_url=url, api_key=os.environ["JAC_API_KEY"]).responses
    request = {"model": "scripted", "input": COUNT, "background": True}

    response = responses.create(**request)
    statuses = [response.status]
    while response.status in ("queued", "in_progress"):
        time.sleep(0.2)
        statuses.append((response := responses.retrieve(response.id)).status)
    got = [*dict.fromkeys(statuses), response.output_text]
    report("Background: create and retrieve", got, ["queued", "in_progress", "completed", COUNTED])

    doomed = responses.create(**request).id
    calls = (responses.cancel, responses.cancel, responses.retrieve)
    report("Background: cancel", [call(doomed).status for call in calls], ["cancelled"] * 3)

    with responses.stream(**request) as stream:
        report("Background: the stream helper", stream.get_final_response().output_text, COUNTED)

    with responses.create(**request, stream=True) as stream:
        first = [next(stream) for _ in range(8)]
    made, after = first[0].response.id, first[-1].sequence_number

    def check_resuming(what):
        events = [*first, *responses.retrieve(made, stream=True, starting_after=after)]
        text = "".join(each.delta for each in events if each.type == "response.output_text.delta")
        got = [text, events[-1].type, [event.sequence_number for event in events]]
        report(what, got, [COUNTED, "response.completed", [*range(len(events))]])

    check_resuming("Background: a stream resumes with `starting_after`")
    restart_server()
    check_resuming("The same after a restart")
    with responses.stream(response_id=made, starting_after=after) as stream:
        report("The stream helper resumes too", stream.get_final_response().output_text, COUNTED)


async def agent_framework(url):
    from agent_framework import Agent
    from agent_framework.openai import OpenAIChatClient

    def photograph() -> str:
        """Take a picture."""
        return "a fossil"

    client = OpenAIChatClient(model="scripted", base_url=url, api_key=os.environ["JAC_API_KEY"])
    agent = Agent(client=client, tools=[photograph])

    session = agent.create_session()
    await agent.run("I am Ann.", session=session)
    await agent.run(CALL, session=session)
    restart_server()
    answer = await agent.run("Who am I?", session=session)
    got = [str(session.service_session_id)[:5], answer.text]
    expected = ["resp_", f"I am Ann. | {CALL} | a fossil | Who am I?"]
    report("The default session goes on after a restart", got, expected)

    async def in_background(question, session):
        answer, polls = await agent.run(question, session=session, options={"background": True}), 0
        while token := answer.continuation_token:
            await asyncio.sleep(0.2)
            answer = await agent.run(session=session, options={"continuation_token": token})
            polls += 1
        return [polls > 0, answer.text]

    session = agent.create_session()
    report("Background: polling", await in_background(COUNT, session), [True, COUNTED])
    got = await in_background(CALL, session)
    report("Background: a tool call", got, [True, f"{COUNT} | {CALL} | a fossil"])

    session, token = agent.create_session(), None
    stream = agent.run(COUNT, session=session, stream=True, options={"background": True})
    async with stream:
        async for update in stream:
            token = update.continuation_token or token
            if update.text:
                break
    stream = agent.run(session=session, stream=True, options={"continuation_token": token})
    answer = await stream.get_final_response()
    report("Background: a stream resumes from its token", answer.text, COUNTED)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["openai", url]:
            openai_package(url)
        case ["agent-framework", url]:
            asyncio.run(agent_framework(url))
        case [name, url]:
            framework = {"openai-agents": openai_agents, "pydantic-ai": pydantic_ai}[name]
            print(json.dumps(framework(url)))
