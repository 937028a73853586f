"""Both clients through a proxy. Loopback is never proxied, so the server goes by another name."""

import base64
import socket
import ssl

import pytest

from jac_bindings.models import echo
from jac_proto.errors import HandshakeError
from tests.bindings.scripted import Proxy

HOST, KEY = "fossil.test", "the-api-key"


@pytest.fixture(autouse=True)
def every_name_is_loopback(monkeypatch):
    look_up = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *a, **k: look_up("127.0.0.1", *a, **k))


@pytest.fixture(scope="module")
def certificate(authority):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(HOST).configure_cert(context)
    return context


async def over_responses(rt, where, **options):
    async with rt.Responses(f"http{where}", api_key=KEY, **options) as client:
        return (await client.stream(input="hello").result()).text


async def over_websocket_mode(rt, where, **options):
    return await over_responses(rt, where, websocket=True, **options)


async def over_jac(rt, where, **options):
    async with rt.connect(f"ws{where}", api_key=KEY, **options) as session:
        return (await session.ask("hello").result()).text


@pytest.fixture(params=[over_responses, over_websocket_mode, over_jac])
def ask(request):
    return request.param


async def test_https_proxy_carries_tls_and_never_sees_the_key(
    rt, ask, certificate, tls, monkeypatch
):
    with Proxy() as proxy:
        monkeypatch.setenv("HTTPS_PROXY", f"http://me:p%40ss@127.0.0.1:{proxy.port}")
        async with rt.serve(echo, keys=KEY, ssl=certificate) as server:
            assert await ask(rt, f"s://{HOST}:{server.port}", ssl=tls[1]) == "hello"
    [(line, headers)] = proxy.heads
    assert line == f"CONNECT {HOST}:{server.port} HTTP/1.1"
    assert headers["proxy-authorization"] == f"Basic {base64.b64encode(b'me:p@ss').decode()}"
    assert proxy.carried and KEY not in f"{headers} {proxy.carried}"


@pytest.mark.parametrize("name", ["http_proxy", "ALL_PROXY"])
async def test_a_proxy_carries_a_connection_without_tls(rt, ask, monkeypatch, name):
    with Proxy() as proxy:
        for other in ("http_proxy", "HTTP_PROXY", "all_proxy"):
            monkeypatch.delenv(other, raising=False)
        monkeypatch.setenv(name, f"127.0.0.1:{proxy.port}")
        async with rt.serve(echo, keys=KEY) as server:
            assert await ask(rt, f"://{HOST}:{server.port}", allow_cleartext=True) == "hello"
    assert b"hello" in proxy.carried


async def test_no_proxy_exempts_a_domain(rt, ask, certificate, tls, monkeypatch):
    with Proxy() as proxy:
        monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{proxy.port}")
        monkeypatch.setenv("NO_PROXY", "other.example, .test")
        async with rt.serve(echo, keys=KEY, ssl=certificate) as server:
            assert await ask(rt, f"s://{HOST}:{server.port}", ssl=tls[1]) == "hello"
    assert proxy.accepted == 0


async def test_a_proxys_refusal_is_named_without_its_password(rt, ask, tls, monkeypatch):
    with Proxy(b"HTTP/1.1 407 No\r\nContent-Length: 0\r\n\r\n") as proxy:
        monkeypatch.setenv("HTTPS_PROXY", f"http://me:hunter2@127.0.0.1:{proxy.port}")
        async with rt.serve(echo) as server:
            with pytest.raises(HandshakeError, match=r"the proxy .* HTTP 407") as caught:
                await ask(rt, f"s://{HOST}:{server.port}", ssl=tls[1])
    assert "hunter2" not in str(caught.value)
