"""Opening a connection: one deadline for all of it, and TLS in memory."""

import contextlib
import socket
import sys
import threading
import time

import anyio
import pytest

from jac_bindings._driver.client import dial
from jac_bindings._driver.tls import Tls
from jac_bindings.models import echo
from jac_proto.errors import ConnectionLost
from jac_proto.limits import Limits
from jac_proto.responses import RetryPolicy
from tests.bindings.scripted import Scripted
from tests.bindings.support import KEY
from tests.responses.support import answer

ONCE = RetryPolicy(retries=0)


@contextlib.contextmanager
def port_that_never_answers():
    """A listener whose queue is full, so that a further connect waits."""
    listener = socket.create_server(("127.0.0.1", 0), backlog=0)
    with listener, socket.create_connection(listener.getsockname()):
        yield listener.getsockname()[1]


def addresses(*ports):
    return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", ("127.0.0.1", port)) for port in ports]


async def test_an_address_that_never_answers_leaves_time_for_the_next(rt, tls, monkeypatch):
    options = {"ssl": tls[1], "retry": ONCE, "limits": Limits(connect_timeout=1.5)}
    with port_that_never_answers() as dead, Scripted(answer("hi"), tls=tls[0]) as server:
        monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: addresses(dead, server.port))
        async with rt.Responses("https://localhost", **options) as client:
            assert (await client.create(input="q")).text == "hi"


async def test_a_name_lookup_that_hangs_hits_the_connect_deadline(rt, monkeypatch):
    given_up = threading.Event()

    def hang(*args, **options):
        given_up.wait(5)
        return []

    monkeypatch.setattr(socket, "getaddrinfo", hang)
    limits = Limits(connect_timeout=0.05)
    async with rt.Responses("http://localhost", retry=ONCE, limits=limits) as client:
        with pytest.raises(ConnectionLost, match=r"localhost:80: .*connect_timeout"):
            await client.create(input="q")
    given_up.set()


def converse(client, server):
    """What the server reads, once both have nothing more to say."""
    read = b""
    for _ in range(4):
        read += server.decrypt(client.encrypt(b""))
        client.decrypt(server.encrypt(b""))
    return read


def test_a_host_with_a_final_dot_matches_its_certificate(tls):
    client = Tls(tls[1], "localhost.")
    converse(client, Tls(tls[0], None))
    assert (client.ready, client.error) == (True, None)


def test_a_write_that_must_wait_for_a_handshake_is_not_lost(tls):
    """A TLS 1.2 server can start a handshake at any time. `ssl` cannot, so we use the first."""
    client, server = Tls(tls[1], "localhost"), Tls(tls[0], None)
    server.decrypt(client.encrypt(b"early"))
    client.decrypt(server.encrypt(b""))
    assert converse(client, server) == b"early"
    assert client.ready


@pytest.mark.parametrize("rt", ["asyncio", "trio"], indirect=True)
async def test_the_default_tls_context_is_made_once_and_then_needs_no_thread(rt, tls, monkeypatch):
    def make():
        made.append(True)
        time.sleep(0.05)  # The other connections want it meanwhile.
        return tls[1]

    async def ask():
        async with rt.Responses(server.url, api_key=server.key) as client:
            assert (await client.create(input="hi")).text == "hi"

    made = []
    monkeypatch.setattr(dial, "_default_tls", dial._DefaultTls())
    monkeypatch.setattr("ssl.create_default_context", make)
    async with rt.serve(echo, ssl=tls[0]) as server:
        async with anyio.create_task_group() as group:
            for _ in range(5):
                group.start_soon(ask)
        monkeypatch.delattr(dial._DefaultTls, "load")
        await ask()
    assert made == [True]


async def test_a_dial_function_may_give_a_tcp_socket(rt):
    def dial(host, port):
        return socket.create_connection(("127.0.0.1", server.port))

    options = {"dial": dial, "api_key": KEY, "allow_cleartext": True}
    async with rt.serve(echo, keys=KEY) as server:
        async with rt.connect("ws://jac.test", **options) as session:
            assert (await session.ask("one").result()).text == "one"
        async with rt.Responses("http://jac.test", **options) as client:
            assert (await client.create(input="two")).text == "two"


@pytest.mark.skipif(sys.platform != "win32", reason="only Windows lacks Unix sockets")
async def test_a_unix_socket_is_refused_on_windows(rt):
    with pytest.raises(OSError, match="no Unix sockets on Windows"):
        await rt.serve(echo, unix="jac.sock").open()
