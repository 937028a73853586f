"""`dial=` on each client, and a server on a Unix socket."""

import os
import socket
import stat
import sys
import tempfile
import time

import pytest

from jac_bindings.models import Upstream, echo
from jac_proto import ConnectionLost, HandshakeError, Limits, LocalProtocolError
from jac_proto.responses import RetryPolicy, StatusError
from tests.bindings.support import KEY, answer

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs Unix sockets")


@pytest.fixture
def path():
    with tempfile.TemporaryDirectory() as folder:  # pytest's own paths can be too long.
        yield os.path.join(folder, "jac.sock")


class UnixDial:
    def __init__(self, path):
        self.path, self.calls, self.sockets = path, [], []

    def __call__(self, host, port):
        self.calls.append((host, port))
        sock = socket.socket(socket.AF_UNIX)
        try:
            sock.connect(self.path)
        except OSError:
            sock.close()
            raise
        self.sockets.append(sock)
        return sock


async def test_both_clients_reach_a_private_socket_and_no_proxy_is_used(rt, path, monkeypatch):
    monkeypatch.setenv("all_proxy", "http://127.0.0.1:1")
    dial, options = UnixDial(path), {"api_key": KEY, "allow_cleartext": True}
    async with rt.serve(echo, unix=path, keys=KEY):
        assert stat.S_IMODE(os.stat(path).st_mode) == 0o600
        async with rt.connect("ws://jac.test:81", dial=dial, **options) as session:
            assert await answer(session, "one") == "one"
        for websocket in (False, True):
            url = "http://jac.test"
            async with rt.Responses(url, dial=dial, websocket=websocket, **options) as client:
                assert (await client.create(input="two")).text == "two"
    assert dial.calls == [("jac.test", 81), ("jac.test", 80), ("jac.test", 80)]
    assert not os.path.exists(path)


async def test_a_session_dials_again_with_the_function(rt, path):
    dial = UnixDial(path)
    async with (
        rt.serve(echo, unix=path, keys=KEY) as server,
        rt.connect(server.ws_url, dial=dial, api_key=KEY) as session,
    ):
        dial.sockets[0].shutdown(socket.SHUT_RDWR)
        assert (await answer(session, "again"), len(dial.calls)) == ("again", 2)


async def test_tls_is_verified_on_top_of_the_socket(rt, path, tls):
    async with rt.serve(echo, unix=path, keys=KEY, ssl=tls[0]) as server:
        options = {"dial": UnixDial(path), "api_key": KEY, "ssl": tls[1]}
        async with rt.connect(server.ws_url, **options) as session:
            assert await answer(session, "safe") == "safe"
        with pytest.raises(HandshakeError, match="certificate"):
            await rt.connect("wss://other.test", **options).open()


async def test_a_gateway_dials_its_upstream_and_takes_it_for_private(rt, path):
    upstream = Upstream("http://upstream.test", "m", KEY, True, dial=UnixDial(path))
    image = {"type": "input_image", "image_url": "http://127.0.0.1/a.png"}
    async with (
        rt.serve(echo, unix=path, keys=KEY),
        rt.serve(upstream, keys=KEY) as gateway,
        rt.Responses(gateway.url, api_key=KEY) as client,
    ):
        assert (await client.create(input="through")).text == "through"
        with pytest.raises(StatusError, match="inside its own network"):
            await client.create(input=[{"role": "user", "content": [image]}])


async def test_an_async_function_needs_a_loop(rt, path):
    async def dial(host, port):
        return UnixDial(path)(host, port)

    async with rt.serve(echo, unix=path, keys=KEY) as server:
        if rt.blocking:
            with pytest.raises(LocalProtocolError, match="an async dial function needs"):
                rt.connect(server.ws_url, dial=dial)
        else:
            async with rt.connect(server.ws_url, dial=dial, api_key=KEY) as session:
                assert await answer(session, "async") == "async"


async def test_a_function_that_fails_is_late_or_gives_no_socket(rt, path):
    with pytest.raises(ConnectionLost, match="No such file"):
        await rt.connect("ws://localhost", dial=UnixDial(path)).open()
    with pytest.raises(LocalProtocolError, match="must return a plain socket, not str"):
        await rt.connect("ws://localhost", dial=lambda host, port: path).open()
    slow = {"dial": lambda host, port: time.sleep(0.2), "limits": Limits(connect_timeout=0.02)}
    async with rt.Responses("http://localhost", retry=RetryPolicy(retries=0), **slow) as client:
        with pytest.raises(ConnectionLost, match="connect_timeout"):
            await client.create(input="late")


async def test_only_the_socket_of_a_dead_server_is_replaced(rt, path):
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(path)
    async with rt.serve(echo, unix=path):
        with pytest.raises(OSError, match="already in use"):
            await rt.serve(echo, unix=path).open()
        assert os.path.exists(path)
    with open(path, "w") as file:
        file.write("mine")
    with pytest.raises(OSError, match="cannot listen on"):
        await rt.serve(echo, unix=path).open()
    assert os.path.getsize(path) == 4
