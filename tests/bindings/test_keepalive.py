"""Both ends of every connection send TCP keepalive probes."""

import errno
import socket
import sys
from types import SimpleNamespace

import pytest

from jac_bindings._driver.link import SocketLink
from jac_bindings.models import echo
from tests.bindings.client.test_proxies import KEY, over_jac, over_responses, over_websocket_mode


@pytest.mark.skipif(sys.platform != "linux", reason="It reads Linux's options.")
@pytest.mark.parametrize("ask", [over_responses, over_websocket_mode, over_jac])
async def test_both_ends_probe_within_a_minute(rt, ask, monkeypatch):
    seen, open_link = [], SocketLink.open

    def spy(link, sock, *rest):
        on = sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        seen.append((on, sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE)))
        return open_link(link, sock, *rest)

    monkeypatch.setattr(SocketLink, "open", spy)
    async with rt.serve(echo, keys=KEY) as server:
        assert await ask(rt, f"://127.0.0.1:{server.port}") == "hello"
    assert seen == [(1, 30), (1, 30)]


@pytest.mark.parametrize(
    ("platform", "names", "expected"),
    [
        ("linux", "TCP_KEEPIDLE TCP_KEEPINTVL", {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 15}),
        ("darwin", "TCP_KEEPALIVE TCP_KEEPINTVL", {"TCP_KEEPALIVE": 30, "TCP_KEEPINTVL": 15}),
        ("win32", "SIO_KEEPALIVE_VALS", {"SIO_KEEPALIVE_VALS": (1, 30_000, 15_000)}),
        ("openbsd7", "", {}),
    ],
)
def test_each_system_gets_the_options_that_it_has(monkeypatch, platform, names, expected):
    from jac_bindings._driver import link as keepalive

    constants = {name: name for name in f"SOL_SOCKET SO_KEEPALIVE IPPROTO_TCP {names}".split()}
    monkeypatch.setattr(keepalive, "socket", SimpleNamespace(**constants))
    monkeypatch.setattr(keepalive, "sys", SimpleNamespace(platform=platform))
    options = {}
    sock = SimpleNamespace(
        setsockopt=lambda _, name, value: options.update({name: value}), ioctl=options.__setitem__
    )
    keepalive.enable_keepalive(sock)
    assert options == {"SO_KEEPALIVE": 1} | expected


async def test_a_system_that_refuses_keepalive_still_connects(rt, monkeypatch):
    refused, set_option = [], socket.socket.setsockopt

    def refuse(sock, level, name, value):
        if (level, name) == (socket.SOL_SOCKET, socket.SO_KEEPALIVE):
            refused.append(name)
            raise OSError(errno.ENOPROTOOPT, "no such option")
        set_option(sock, level, name, value)

    monkeypatch.setattr(socket.socket, "setsockopt", refuse)
    async with rt.serve(echo, keys=KEY) as server:
        assert await over_jac(rt, f"://127.0.0.1:{server.port}") == "hello"
    assert len(refused) == 2
