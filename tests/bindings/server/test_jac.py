"""The JAC side of a server, whichever way it is served."""

import json
import os

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

from jac_bindings.models import echo
from jac_proto import (
    FileDone,
    HandshakeError,
    Limits,
    MemoryInbox,
    ModelError,
    Module,
    SendFile,
    TransferError,
    TurnError,
)
from tests.bindings.support import KEY, Endless, RawClient, answer, settled

KEYS = {"ann": "key-ann", "bob": "key-bob"}


def add(a: int, b: int) -> int:
    return a + b


async def test_chat_tools_and_files_in_one_session(rt, served, tmp_path):
    data = os.urandom(3_000_000)
    async with (
        served(echo, keys=KEY, files=tmp_path / "server") as server,
        rt.connect(server.ws_url, api_key=KEY, tools=[add], files=tmp_path / "in") as session,
    ):
        assert await answer(session, "你好,  world 🦕") == "你好,  world 🦕"
        assert await answer(session, '/call add {"a": 2, "b": 3}') == "5"
        await session.send_file(data, "化石.bin")
        [file] = (await session.ask("/send 化石.bin").result()).files
    assert file.path == tmp_path / "in" / "化石.bin"
    assert file.path.read_bytes() == data


async def test_the_model_gets_the_user_context_and_attachments(rt, served, tmp_path):
    seen = []

    def model(request):
        seen.append(request)
        yield request.attachments[0].path.read_text()

    context = {"model": "m", "environment": {"os": "x"}, "modules": [Module("a", "b")], "depth": 3}
    async with (
        served(model, keys=KEYS, files=tmp_path) as server,
        rt.connect(server.ws_url, api_key="key-bob", **context) as session,
    ):
        upload = await session.send_file(b"notes", "notes.txt")
        assert await answer(session, "read", attachments=[upload]) == "notes"
    [request] = seen
    assert (request.user, request.model, request.depth) == ("bob", "m", 3)
    assert (request.environment, request.modules) == ({"os": "x"}, (Module("a", "b"),))
    assert request.attachments[0].path.parent == request.folder


@pytest.mark.parametrize("key", [None, "another-key", "key-an"])
async def test_a_bad_key_gets_401_before_the_upgrade(rt, served, key):
    async with served(echo, keys=KEYS) as server:
        with pytest.raises(HandshakeError, match="401: the API key is missing or wrong") as caught:
            await rt.connect(server.ws_url, api_key=key).open()
    assert caught.value.status == 401


async def test_a_missing_subprotocol_gets_400_with_a_json_error(rt, served):
    def client(server):
        with pytest.raises(InvalidStatus) as caught, RawClient(server, subprotocols=None):
            pass
        assert caught.value.response.status_code == 400
        assert "jac.v1" in json.loads(caught.value.response.body)["error"]["message"]

    async with served(echo, keys=KEY) as server:
        await rt.in_thread(client, server)


@pytest.mark.parametrize("declares, code", [(0, 4901), (2, 4002)])
async def test_no_declare_or_a_second_one_closes_with_its_code(rt, served, declares, code):
    def client(server):
        with RawClient(server) as raw:
            for _ in range(declares):
                raw.send("session.declare")
            assert raw.until("error")["code"] == code
            with pytest.raises(ConnectionClosed) as caught:
                raw.receive()
        assert caught.value.rcvd.code == code

    limits = Limits(declare_timeout=5 if declares else 0.05)
    async with served(echo, keys=KEY, limits=limits) as server:
        await rt.in_thread(client, server)


async def test_the_ninth_round_gets_4302_and_the_session_goes_on(rt, served):
    async with (
        served(echo, keys=KEY) as server,
        rt.connect(server.ws_url, api_key=KEY, tools=[add]) as session,
    ):
        assert await answer(session, '/loop 8 add {"a": 1, "b": 1}') == "2"
        with pytest.raises(TurnError) as caught:
            await answer(session, '/loop 9 add {"a": 1, "b": 1}')
        assert (caught.value.code, len(caught.value.partial.tool_calls)) == (4302, 8)
        assert await answer(session, "next") == "next"


async def test_users_do_not_see_each_others_files(rt, served, tmp_path):
    async with served(echo, keys=KEYS, files=tmp_path) as server:
        async with rt.connect(server.ws_url, api_key="key-ann") as ann:
            await ann.send_file(b"secret", "diary.txt")
        [folder] = [path.parent.name for path in tmp_path.glob("*/diary.txt")]
        async with rt.connect(server.ws_url, api_key="key-bob", files=MemoryInbox()) as bob:
            for name in ("diary.txt", f"../{folder}/diary.txt", f"{tmp_path}/{folder}/diary.txt"):
                with pytest.raises(TurnError, match="uploaded no file"):
                    await answer(bob, f"/send {name}")


async def test_neither_side_takes_files_without_a_place_for_them(rt, served):
    def model(request):
        yield SendFile(b"data", "gift.txt")

    async with served(model, keys=KEY) as server, rt.connect(server.ws_url, api_key=KEY) as session:
        with pytest.raises(TransferError, match=r"a\.txt: .*\(refused\)"):
            await session.send_file(b"data", "a.txt")
        result = await session.ask("hi").result()
    assert result.files == []
    assert [transfer.error.reason for transfer in result.transfers] == ["refused"]


async def test_the_server_decides_on_offers_and_hears_of_transfers(rt, served):
    inbox, events = MemoryInbox(), []
    options = {"accept_file": lambda offer: offer.name == "yes", "on_transfer": events.append}
    async with (
        served(echo, keys=KEYS, files=inbox, **options) as server,
        rt.connect(server.ws_url, api_key="key-ann") as session,
    ):
        with pytest.raises(TransferError, match="refused"):
            await session.send_files([SendFile(b"1", "no"), SendFile(b"2", "yes")])
        await rt.until(lambda: any(isinstance(event, FileDone) for event in events))
    assert [(file.name, file.data) for file in inbox.files] == [("yes", b"2")]
    assert {event.transfer.user for event in events} == {"ann"}


@pytest.mark.parametrize(
    "error, shown",
    [(ModelError("out of fossils"), "out of fossils"), (KeyError("secret"), "the model failed")],
)
async def test_a_failing_model_gives_4906_and_no_private_text(rt, served, error, shown):
    def model(request):
        yield "so far"
        raise error

    async with served(model, keys=KEY) as server, rt.connect(server.ws_url, api_key=KEY) as session:
        with pytest.raises(TurnError) as caught:
            await answer(session, "hi")
    failure = caught.value
    assert (failure.code, failure.message, failure.partial.text) == (4906, shown, "so far")


async def test_cancel_stops_the_model(rt, served):
    model = Endless()
    async with served(model, keys=KEY) as server, rt.connect(server.ws_url, api_key=KEY) as session:
        turn = session.ask("go")
        async for _ in turn:
            turn.cancel()
        assert (await turn.result()).finish_reason == "cancelled"
        await rt.until(model.stopped.is_set)
        assert await answer(session, "next") == "next"


@pytest.mark.parametrize("reconnect", [False, True])
async def test_a_client_that_does_not_read_holds_the_model_and_leaving_stops_it(
    rt, served, reconnect
):
    model = Endless("x" * 1000)
    async with (
        served(model, keys=KEY, limits=Limits(detached_lifetime=0.05)) as server,
        rt.connect(server.ws_url, api_key=KEY, reconnect=reconnect) as session,
    ):
        turn = session.ask("go")
        # Unheld, it would run into `max_conversation_size` at 32,000 pieces.
        assert await settled(rt, lambda: model.count) < 25_000
        assert not model.stopped.is_set()
        session.abort()
        await rt.until(model.stopped.is_set)
        del turn
