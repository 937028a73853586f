"""Key functions, on every runtime and under ASGI, over both protocols."""

import asyncio

import httpx
import pytest
import sniffio
import trio

from jac_bindings.models import echo
from jac_bindings.threads import connect
from jac_proto import ConnectionLost, HandshakeError, Limits, LocalProtocolError
from tests.bindings.asgi_hosts import HOSTS, until
from tests.bindings.http_support import dial, every_server, on_servers, post, request_bytes
from tests.bindings.support import Endless, answer

async_servers = on_servers("asyncio", "trio", *HOSTS)


async def pause(seconds):
    await {"asyncio": asyncio, "trio": trio}[sniffio.current_async_library()].sleep(seconds)


def statuses(port, key):
    """How each protocol answers `key`."""
    url, headers = f"http://127.0.0.1:{port}/v1/responses", {"Authorization": f"Bearer {key}"}
    status = httpx.post(url, json={"input": "hi"}, headers=headers, timeout=30).status_code
    try:
        with connect(f"ws://127.0.0.1:{port}", api_key=key):
            return status, 101
    except HandshakeError as error:
        return status, error.status


@every_server
def test_a_function_that_answers_yes_or_no_lets_nobody_in_and_the_log_says_why(visit, caplog):
    def client(port):
        assert [statuses(port, key) for key in ("secret", "wrong")] == [(401, 401)] * 2

    visit(client, echo, keys=lambda key: key == "secret")
    assert caplog.text.count("returned a bool; it must return the user's name") == 4


@async_servers
@pytest.mark.parametrize("wrapped", [False, True])
def test_an_async_function_is_awaited(visit, wrapped):
    async def look_up(key):
        await pause(0.01)
        return {"key-ann": "ann", "yes": True}.get(key)

    def whose(request):
        yield f"{request.user} {len(request.message.text)}"

    def client(port):
        assert statuses(port, "key-ann") == (200, 101)
        assert statuses(port, "wrong") == statuses(port, "yes") == (401, 401)
        assert "ann 2000000" in post(port, input="a" * 2_000_000).text

    visit(client, whose, keys=(lambda key: look_up(key)) if wrapped else look_up)


@async_servers
def test_a_lookup_that_hangs_is_cancelled_at_the_heads_deadline(visit):
    stopped = []

    async def hang(key):
        try:
            await pause(60)
        finally:
            stopped.append(key)

    def client(port):
        assert httpx.get(f"http://127.0.0.1:{port}/health").status_code == 200
        assert statuses(port, "key") == (503, 503)
        until(lambda: stopped == ["key"] * 2)

    visit(client, echo, keys=hang, limits=Limits(head_timeout=0.4))


@every_server
def test_an_exception_that_quotes_the_key_is_logged_without_it(visit, caplog):
    secret = "sk-" + "0123456789"

    def client(port):
        assert statuses(port, secret) == (500, 500)

    visit(client, echo, keys={}.__getitem__)
    assert caplog.text.count("KeyError") == 2 and secret not in caplog.text


@on_servers("threads")
def test_threads_refuse_an_async_function_at_set_up_or_else_every_key(visit, caplog):
    async def anyone(key):
        return "ann"

    def client(port):
        assert statuses(port, "key") == (401, 401)

    with pytest.raises(LocalProtocolError, match="asyncio or trio"):
        visit(client, echo, keys=anyone)
    visit(client, echo, keys=lambda key: anyone(key))
    assert "cannot be awaited here" in caplog.text


async def test_keys_of_no_known_kind_are_refused_at_set_up(rt):
    for keys in (["a", "b"], b"key", True, ""):
        with pytest.raises(LocalProtocolError, match="key"):
            rt.serve(echo, keys=keys)


async def test_new_keys_end_the_connections_whose_key_has_gone_or_changed_hands(rt):
    keys = {"ann": ["kept", "gone"], "bob": "moved"}
    async with (
        rt.serve(model := Endless(), keys=keys) as server,
        rt.connect(server.ws_url, api_key="kept") as kept,
        rt.connect(server.ws_url, api_key="gone") as gone,
        rt.connect(server.ws_url, api_key="moved") as moved,
    ):
        with dial(server.port, request_bytes(input="go", stream=True).replace(b"key-ann", b"gone")):
            await rt.until(lambda: model.count)
            with pytest.raises(LocalProtocolError):
                server.replace_keys({"ann": ""})
            server.replace_keys({"ann": ["kept", "moved", "new"]})
            await rt.until(lambda: model.stopped.is_set() and gone.closed and moved.closed)
        with pytest.raises(ConnectionLost, match="the API key is no longer valid"):
            gone.ask("hi")
        assert await answer(kept, "hi") == "hi"
        assert await rt.in_thread(statuses, server.port, "gone") == (401, 401)
        assert await rt.in_thread(statuses, server.port, "new") == (200, 101)
