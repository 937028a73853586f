"""What an agent needs of a session: compaction, options, attachments and news of its tools."""

import threading

import pytest

from jac_bindings.models import echo
from jac_proto import (
    Image,
    Limits,
    LocalProtocolError,
    ModelError,
    SendFile,
    ToolCall,
    ToolRan,
    TurnError,
    Usage,
)
from tests.bindings.support import KEY, answer, talk

PICTURE = Image("data:image/png;base64,iVBORw0KGgo=")


def forgetful(request):
    """Says what it was told before, and overflows beyond four items."""
    if request.compact:
        yield "the gist"
    elif len(request.conversation) > 4:
        raise ModelError("too long", status=400, code="context_length_exceeded")
    else:
        yield "|".join(item.text for item in request.conversation[:-1]) or "nothing"


async def test_compact_mends_an_overflow_on_both_sides(rt, served):
    async with served(forgetful, keys=KEY) as server:
        async with rt.connect(server.ws_url, api_key=KEY) as session:
            for text in "one", "two":
                await answer(session, text)
            with pytest.raises(TurnError, match="compact") as caught:
                await answer(session, "three")
            assert caught.value.status == 400
            assert (await session.compact()).text == "the gist"
            history, seen = session.history, await answer(session, "four")
        assert "the gist" in seen and "one" not in seen
        async with rt.connect(server.ws_url, api_key=KEY, history=history) as session:
            assert await answer(session, "four") == seen


async def test_a_compaction_that_runs_out_of_time_changes_nothing(rt):
    release = threading.Event()

    def model(request):
        if request.compact:
            release.wait(20)
        yield from forgetful(request)

    async with talk(rt, model) as session:
        await answer(session, "one")
        with pytest.raises(TurnError) as caught:
            await session.compact(timeout=0.05)
        assert (caught.value.code, await answer(session, "two")) == ("timeout", "one|nothing")
        release.set()


async def test_a_tool_cannot_wait_for_a_compaction_of_its_own_session(rt):
    async def tidy():
        with pytest.raises(LocalProtocolError, match="cannot wait"):
            await session.compact()
        return "refused"

    def tidy_blocking():
        with pytest.raises(LocalProtocolError, match="cannot wait"):
            session.compact()
        return "refused"

    tool = tidy_blocking if rt.blocking else tidy
    async with talk(rt, tools=[tool]) as session:
        assert await answer(session, f"/call {tool.__name__}") == "refused"


async def test_a_history_larger_than_a_message_is_taken_whole(rt, served):
    def count(request):
        yield str(sum(len(item.text) for item in request.conversation))

    limits = Limits(max_message_size=20_000)
    async with served(count, keys=KEY, limits=limits) as server:
        async with rt.connect(server.ws_url, api_key=KEY, limits=limits) as session:
            for _ in range(5):
                last = await answer(session, "x" * 10_000)
        options = {"api_key": KEY, "limits": limits, "history": session.history}
        async with rt.connect(server.ws_url, **options) as session:
            assert int(await answer(session, "!")) == int(last) + len(last) + 1


async def test_a_turns_options_go_on_top_of_the_sessions_for_that_turn(rt):
    def model(request):
        yield repr(sorted(request.options.items()))

    async with talk(rt, model, options={"temperature": 0.2, "top_p": 1}) as session:
        changed = await answer(session, "a", options={"temperature": 0.9})
        assert changed == "[('temperature', 0.9), ('top_p', 1)]"
        assert await answer(session, "b") == "[('temperature', 0.2), ('top_p', 1)]"
        with pytest.raises(LocalProtocolError, match="stream"):
            session.ask("c", options={"stream": False})


async def test_an_image_and_what_upload_returned_can_be_attached(rt, served, tmp_path):
    def model(request):
        image, file = request.attachments
        yield f"{image.url} {file.path.read_text()}"

    async with served(model, keys={"ann": KEY, "bob": "bob's"}, files=tmp_path) as server:
        [file] = await rt.upload(server.ws_url, [SendFile(b"notes", "a.txt")], api_key=KEY)
        async with rt.connect(server.ws_url, api_key=KEY) as session:
            seen = await answer(session, "look", attachments=[PICTURE, file])
        assert seen == f"{PICTURE.url} notes"
        async with rt.connect(server.ws_url, api_key="bob's") as session:
            with pytest.raises(TurnError, match="not among this user's uploads"):
                await answer(session, "look", attachments=[PICTURE, file])


async def test_a_loop_hears_that_a_tool_ran_before_the_model_says_more(rt):
    heard, events = threading.Event(), []

    def model(request):
        if len(request.conversation) > 1:
            assert heard.wait(10)
        yield from echo(request)

    def pay():
        return "paid"

    async with talk(rt, model, tools=[pay]) as session:
        async for event in session.ask("/call pay"):
            events.append(event)
            if isinstance(event, ToolRan):
                heard.set()
    _, usage, call, ran, chunk, _ = events
    assert isinstance(usage, Usage) and isinstance(call, ToolCall)
    assert (ran.call, ran.result.output, chunk.content) == (call, "paid", "paid")
