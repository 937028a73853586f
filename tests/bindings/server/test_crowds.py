"""Many connections at once, with keys and without."""

import contextlib
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from jac_bindings.models import echo
from jac_proto import Limits
from tests.bindings.support import KEY, answer

REQUEST = f"GET /v1/models HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {KEY}\r\n\r\n".encode()


async def test_a_burst_of_busy_clients_all_get_in_over_tls(rt, tls, caplog):
    def ask(sock):
        with tls[1].wrap_socket(sock, server_hostname="127.0.0.1") as secure:
            secure.sendall(REQUEST)
            return secure.recv(12)

    def burst(port):
        socks = [socket.create_connection(("127.0.0.1", port), 10) for _ in range(24)]
        time.sleep(1.2)  # A program that opens a thousand connections is this slow to speak.
        with ThreadPoolExecutor(len(socks)) as pool:
            return list(pool.map(ask, socks))

    async with rt.serve(echo, keys=KEY, ssl=tls[0], limits=Limits(max_newcomers=24)) as server:
        assert await rt.in_thread(burst, server.port) == [b"HTTP/1.1 200"] * 24
    assert "showed no key" not in caplog.text


@pytest.mark.parametrize("limits", [Limits(max_newcomers=3), Limits(max_connections=4)])
@pytest.mark.parametrize("sent", [b"", b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n"])
async def test_strangers_lose_their_place_and_sessions_do_not(
    rt, limits, sent, monkeypatch, caplog
):
    monkeypatch.setattr("jac_proto._transport.http.lobby._SHORTEST_GRACE", 0.3)
    async with (
        rt.serve(echo, keys=KEY, limits=limits) as server,
        rt.connect(server.ws_url, api_key=KEY) as first,
    ):
        with contextlib.ExitStack() as stack:
            address = ("127.0.0.1", server.port)
            flood = [stack.enter_context(socket.create_connection(address, 5)) for _ in range(5)]
            for sock in flood:
                sock.sendall(sent)
            async with rt.connect(server.ws_url, api_key=KEY) as second:
                assert [await answer(each, "hi") for each in (first, second)] == ["hi", "hi"]
            with flood[0].makefile("rb") as file:
                assert (await rt.in_thread(file.read))[:4] == (b"HTTP" if sent else b"")
    assert caplog.text.count("showed no key") == 1
