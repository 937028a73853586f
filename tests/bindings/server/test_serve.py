"""What `serve` does beyond a session: listening, admitting and shutting down."""

import threading

import pytest

from jac_bindings.models import echo
from jac_proto import (
    ConnectionLost,
    FileProgress,
    FixedWindow,
    HandshakeError,
    Limits,
    LocalProtocolError,
    TransferError,
    TurnError,
)
from tests.bindings.support import KEY, Endless, answer


async def test_a_server_binds_loopback_and_makes_a_key_if_given_none(rt):
    async with rt.serve(echo) as server, rt.serve(echo) as other:
        assert server.url == f"http://127.0.0.1:{server.port}"
        assert len(server.key) >= 32 and server.key != other.key
        with pytest.raises(HandshakeError, match="401"):
            await rt.connect(server.ws_url).open()
        async with rt.connect(server.ws_url, api_key=server.key) as session:
            assert await answer(session, "hi") == "hi"
            for thing in (server, session):
                assert server.key not in repr(getattr(thing, "_value", thing))


async def test_a_port_in_use_is_named(rt):
    async with rt.serve(echo) as server:
        with pytest.raises(OSError, match=f"cannot listen on 127.0.0.1:{server.port}: ."):
            await rt.serve(echo, port=server.port).open()
        with pytest.raises(LocalProtocolError, match="only once"):
            await server.open()


async def test_unusable_models_and_options_are_refused_at_set_up(rt):
    async def generator(request):
        yield "hi"

    async def coroutine(request):
        return "hi"

    for model in (coroutine, "echo", *[generator] * rt.blocking):
        with pytest.raises(LocalProtocolError, match="model"):
            rt.serve(model)
    with pytest.raises(TypeError, match="unknown option key"):
        rt.serve(echo, key="k")


async def test_a_full_server_answers_503_and_then_serves_again(rt):
    async with rt.serve(echo, keys=KEY, limits=Limits(max_connections=1)) as server:
        async with rt.connect(server.ws_url, api_key=KEY):
            with pytest.raises(HandshakeError, match=r"503.*max_connections"):
                await rt.connect(server.ws_url, api_key=KEY).open()
        await rt.until(lambda: not server._lobby.clients)
        async with rt.connect(server.ws_url, api_key=KEY) as session:
            assert await answer(session, "hi") == "hi"


async def test_closing_lets_a_turn_finish_and_refuses_new_clients(rt):
    go_on = threading.Event()

    def model(request):
        yield "first "
        go_on.wait(10)
        yield "last"

    server = rt.serve(model, keys=KEY)
    await server.open()

    async def close():
        await rt.until(started.is_set)
        await server.close()

    async def client():
        async with rt.connect(server.ws_url, api_key=KEY, reconnect=False) as session:
            turn = session.ask("hi")
            async for _ in turn:
                started.set()
                await rt.until(lambda: server._listener.fileno() == -1)
                with pytest.raises(ConnectionLost, match="cannot connect"):
                    await rt.connect(server.ws_url, api_key=KEY).open()
                go_on.set()
            assert (await turn.result()).text == "first last"
            await rt.until(lambda: session.closed)
            with pytest.raises(ConnectionLost, match="the server is shutting down"):
                session.ask("again")

    async def wait():
        await server.wait()

    started = threading.Event()
    await rt.gather(close, client, wait)


async def test_closing_interrupts_what_outlasts_the_deadline_and_keeps_partials(rt, tmp_path):
    model, moved = Endless(), threading.Event()
    options = {"limits": Limits(close_timeout=0.3), "window": lambda: FixedWindow(16)}

    def note(event):
        if isinstance(event, FileProgress):
            moved.set()

    async def upload():
        with pytest.raises(TransferError, match="interrupted"):
            await session.send_file(bytes(5_000_000), "slow.bin")

    async def close():
        await rt.until(moved.is_set)
        await server.close()

    async with (
        rt.serve(model, keys=KEY, files=tmp_path, **options) as server,
        rt.connect(server.ws_url, api_key=KEY, on_transfer=note, reconnect=False) as session,
    ):
        await rt.gather(upload, close)
    [partial] = tmp_path.rglob("*.jacpart")
    assert partial.stat().st_size > 0
    assert not list(tmp_path.rglob("slow.bin"))


@pytest.mark.parametrize(
    ("reconnect", "error", "text"),
    [
        (False, ConnectionLost, "mid-turn: the server is shutting down"),
        (True, TurnError, "session_lost"),
    ],
)
async def test_a_blocked_model_is_abandoned_at_close(rt, reconnect, error, text):
    entered, release = threading.Event(), threading.Event()

    def model(request):
        entered.set()
        release.wait(30)
        yield "late"

    async with (
        rt.serve(model, keys=KEY, limits=Limits(close_timeout=0.2)) as server,
        rt.connect(server.ws_url, api_key=KEY, reconnect=reconnect) as session,
    ):
        turn = session.ask("hi")
        await rt.until(entered.is_set)
        await server.close()
        with pytest.raises(error, match=text):
            await turn.result()
    release.set()
