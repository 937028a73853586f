"""`history`, `instructions` and `timeout` on every runtime and under ASGI."""

import json
import threading

import pytest

from jac_proto import (
    ConnectionLost,
    Image,
    Limits,
    MemoryInbox,
    SessionError,
    ToolCall,
    ToolResult,
    TurnError,
)
from jac_proto.responses import BadResponse
from tests.bindings.support import KEY, Endless, answer, talk

PICTURE = Image("data:image/png;base64,AAAA", "low")
KEYS = {"ann": KEY, "bob": "the-key-of-bob"}


def dig() -> str:
    """Digs."""
    return "a bone"


class Digger:
    def __call__(self, request):
        self.request = request
        yield ToolCall("dig") if request.conversation[-1] is request.message else "found it"


async def test_a_conversation_moves_to_another_server_with_its_files(rt, served, tmp_path):
    model, options = Digger(), {"api_key": KEY, "tools": [dig], "instructions": "Dig."}
    async with served(model, keys=KEYS, files=tmp_path) as server:
        async with rt.connect(server.ws_url, **options) as session:
            sent = [await session.send_file(b"abc", name) for name in ("a.txt", "b.txt", "c.txt")]
            await answer(session, "look", attachments=sent)
        before, history = model.request.conversation, json.loads(json.dumps(session.history))
    (tmp_path / "ann/b.txt").unlink()
    (tmp_path / "ann/c.txt").write_bytes(b"xyz")
    async with served(model, keys=KEYS, files=tmp_path) as server:
        async with rt.connect(server.ws_url, history=history, **options) as session:
            assert await answer(session, "again") == "found it"
            assert len(session.history["items"]) == 8
        with pytest.raises(SessionError, match=r"another user's file, 'a\.txt'"):
            await rt.connect(server.ws_url, api_key=KEYS["bob"], history=history).open()
    first, *rest = model.request.conversation
    notes = [f"\n[The attachment {name}.txt is no longer on the server.]" for name in "bc"]
    assert first.content == (*before[0].content[:2], *notes)
    assert first.content[1].path.read_bytes() == b"abc"
    assert rest[:2] == list(before[1:]) and rest[-1] == ToolResult("call_2", "a bone")
    assert model.request.instructions == "Dig."


async def test_an_inbox_of_your_own_is_searched_off_the_event_loop(rt):
    class Inbox(MemoryInbox):
        def find(self, user, name):
            self.thread = threading.current_thread()
            return super().find(user, name)

    model, server = Digger(), {"files": Inbox()}
    async with talk(rt, model, server) as session:
        await answer(session, "look", attachments=[await session.send_file(b"abc", "a")])
    async with talk(rt, model, server, history=session.history) as session:
        await answer(session, "again")
    assert model.request.conversation[0].content[1].data == b"abc"
    assert server["files"].thread is not threading.current_thread()


async def test_a_lost_connection_leaves_what_had_come(rt):
    async with talk(rt, Endless()) as session:
        with pytest.raises(ConnectionLost):
            async for _ in session.ask("go"):
                session.abort()
    assert [item["role"] for item in session.history["items"]] == ["user", "assistant"]


async def test_a_timeout_stops_the_model_and_fails_that_turn_alone(rt, served):
    release, stopped = threading.Event(), threading.Event()

    def model(request):
        try:
            yield request.message.text
            while request.message.text == "slow" and not release.wait(0.01):
                yield "."
        finally:
            stopped.set()

    async with served(model, keys=KEY) as server, rt.connect(server.ws_url, api_key=KEY) as session:
        with pytest.raises(TurnError, match="timeout"):
            async for _ in session.ask("slow", timeout=0.1):
                pass
        await rt.until(stopped.is_set)
        first, queued = session.ask("slow"), session.ask("queued", timeout=0.05)
        with pytest.raises(TurnError, match="timeout"):
            await queued.result()
        release.set()
        assert (await first.result()).finish_reason == "stop"
        assert await answer(session, "next", timeout=30) == "next"


async def test_a_responses_history_is_plain_json_that_carries_on_even_from_mid_round(rt):
    model, taken = Digger(), []

    def dig():
        """Digs."""
        taken.append(json.dumps(run.history))
        return ["a bone", PICTURE]

    async with rt.serve(model, keys=KEY) as server, rt.Responses(server.url, api_key=KEY) as client:
        run = client.run(input="look", tools=[dig], instructions="Dig.", store=False)
        await run.result()
        before = model.request.conversation
    async with rt.serve(model, keys=KEY) as server, rt.Responses(server.url, api_key=KEY) as client:
        await client.create(input=[*json.loads(json.dumps(run.history)), "again"])
        assert model.request.conversation[:3] == before and before[2].attachments == (PICTURE,)
        await client.create(input=[*json.loads(taken[0]), "again"])
        assert model.request.conversation[2].call_id == before[1].call_id


async def test_a_responses_history_answers_the_calls_that_went_past_the_limit(rt):
    async with (
        rt.serve(lambda request: iter([ToolCall("dig")]), keys=KEY) as server,
        rt.Responses(server.url, api_key=KEY, limits=Limits(max_tool_rounds=1)) as client,
    ):
        run = client.run(input="look", tools=[dig])
        with pytest.raises(BadResponse, match="max_tool_rounds"):
            await run.result()
    kinds = [item["type"] for item in run.history[1:]]
    assert kinds == ["function_call", "function_call_output"] * 2
