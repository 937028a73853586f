"""Both clients through a proxy. Loopback is never proxied, so the server goes by another name."""

import base64
import socket
import ssl

import pytest

from jac_bindings.models import echo
from jac_proto.errors import HandshakeError
from jac_proto.gateway.machine import as_model_error
from jac_proto.responses import StatusError
from tests.bindings.scripted import Proxy, Scripted
from tests.responses.support import answer, plain

HOST, KEY = "fossil.test", "the-api-key"
TOKEN = base64.b64encode(b"me:hunter2").decode()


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
@pytest.mark.parametrize("ask", [over_websocket_mode, over_jac])
async def test_a_websocket_without_tls_is_tunnelled(rt, ask, monkeypatch, name):
    with Proxy() as proxy:
        for other in ("http_proxy", "HTTP_PROXY", "all_proxy"):
            monkeypatch.delenv(other, raising=False)
        monkeypatch.setenv(name, f"127.0.0.1:{proxy.port}")
        async with rt.serve(echo, keys=KEY) as server:
            assert await ask(rt, f"://{HOST}:{server.port}", allow_cleartext=True) == "hello"
    assert proxy.heads[0][0] == f"CONNECT {HOST}:{server.port} HTTP/1.1"
    assert b"hello" in proxy.carried


@pytest.mark.parametrize("name", ["http_proxy", "ALL_PROXY"])
async def test_plain_http_goes_to_the_proxy_with_the_whole_url(rt, monkeypatch, name):
    with Scripted(answer("hello")) as proxy:
        monkeypatch.setenv(name, f"http://me:hunter2@127.0.0.1:{proxy.port}")
        url = f"http://{HOST}:8080/v1?a=b"
        async with rt.Responses(url, api_key=KEY, allow_cleartext=True) as client:
            for _ in range(2):
                assert (await client.stream(input="hi").result()).text == "hello"
    assert proxy.lines == [f"POST http://{HOST}:8080/v1/responses?a=b"] * 2
    assert proxy.accepted == 1
    for headers in proxy.headers:
        assert headers["host"] == f"{HOST}:8080"
        assert headers["authorization"] == f"Bearer {KEY}"
        assert headers["proxy-authorization"] == f"Basic {TOKEN}"


async def test_a_websocket_clients_http_requests_are_not_tunnelled(rt, monkeypatch):
    with Scripted(plain(200, {"id": "r", "status": "completed", "output": []})) as proxy:
        monkeypatch.setenv("HTTP_PROXY", f"127.0.0.1:{proxy.port}")
        async with rt.Responses(f"ws://{HOST}", websocket=True) as client:
            assert (await client.retrieve("r")).id == "r"
    assert proxy.lines == [f"GET http://{HOST}/v1/responses/r"]
    assert "proxy-authorization" not in proxy.headers[0]


async def test_the_server_behind_a_tunnel_gets_no_proxy_credentials(
    rt, certificate, tls, monkeypatch
):
    with Proxy() as proxy, Scripted(answer("hello"), tls=certificate) as server:
        monkeypatch.setenv("HTTPS_PROXY", f"http://me:hunter2@127.0.0.1:{proxy.port}")
        assert await over_responses(rt, f"s://{HOST}:{server.port}", ssl=tls[1]) == "hello"
    assert server.lines == ["POST /v1/responses"]
    assert "proxy-authorization" not in server.headers[0]


async def refused_with(status, rt, monkeypatch):
    body = {"error": {"message": f"no entry for Basic {TOKEN} with the password hunter2"}}
    with Scripted(plain(status, body)) as proxy:
        monkeypatch.setenv("HTTP_PROXY", f"http://me:hunter2@127.0.0.1:{proxy.port}")
        with pytest.raises(StatusError) as caught:
            await over_responses(rt, f"://{HOST}", allow_cleartext=True)
    shown = f"{caught.value} {caught.value.data}"
    assert "hunter2" not in shown and TOKEN not in shown
    assert caught.value.status == status and len(proxy.lines) == 1
    return caught.value, proxy.port


async def test_a_407_names_the_proxy_to_the_caller_but_not_to_a_gateways_client(rt, monkeypatch):
    error, port = await refused_with(407, rt, monkeypatch)
    assert str(error) == (
        f"the proxy 127.0.0.1:{port} refused the request: HTTP 407: Proxy Authentication Required"
        " (check the user and password in the proxy's URL)"
    )
    relayed = as_model_error(error)
    assert (relayed.status, str(relayed)) == (502, "upstream: HTTP 407")


async def test_any_other_error_is_quoted_without_the_proxys_credentials(rt, monkeypatch):
    error, _ = await refused_with(403, rt, monkeypatch)
    assert "no entry for" in str(error)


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
