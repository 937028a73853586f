import pytest

from jac_proto._transport.http.proxy import Proxy, Tunnel, choose_proxy
from jac_proto._transport.http.url import parse_url
from jac_proto.errors import ConnectionLost, HandshakeError, LocalProtocolError
from jac_proto.limits import Limits

URL = parse_url("wss://api.example.test")
PROXY = Proxy("proxy.test", 3128)
ENVIRON = {"HTTPS_PROXY": "http://proxy.test:3128"}
OK = b"HTTP/1.1 200 Connection established\r\n\r\n"


def test_each_scheme_has_its_variable_and_lower_case_wins():
    assert choose_proxy(URL, ENVIRON) == PROXY
    assert choose_proxy(URL, {"HTTP_PROXY": "a"}) is None
    assert choose_proxy(parse_url("ws://h"), ENVIRON) is None
    assert choose_proxy(parse_url("ws://h"), {"HTTP_PROXY": "a/"}) == Proxy("a", 80)
    assert choose_proxy(URL, ENVIRON | {"https_proxy": "[::1]:1"}) == Proxy("::1", 1)
    assert choose_proxy(URL, ENVIRON | {"https_proxy": ""}) is None


@pytest.mark.parametrize("name", ["ALL_PROXY", "all_proxy"])
def test_all_proxy_applies_where_the_schemes_own_variable_does_not(name):
    assert choose_proxy(URL, {name: "a", "HTTP_PROXY": "b"}) == Proxy("a", 80)
    assert choose_proxy(parse_url("http://h"), ENVIRON | {name: "a"}) == Proxy("a", 80)
    assert choose_proxy(URL, ENVIRON | {name: "socks5://a"}) == PROXY
    assert choose_proxy(URL, {name: "socks5://a", "NO_PROXY": "example.test"}) is None
    with pytest.raises(LocalProtocolError, match=f"{name} names a socks5h:// proxy"):
        choose_proxy(URL, {name: "socks5h://a"})


def test_under_cgi_a_request_cannot_choose_the_proxy():
    assert choose_proxy(parse_url("ws://h"), {"HTTP_PROXY": "a", "REQUEST_METHOD": "GET"}) is None


@pytest.mark.parametrize(
    ("host", "no_proxy", "direct"),
    [
        ("localhost", "", True),
        ("api.example.test", "*", True),
        ("api.example.test", "other, EXAMPLE.test", True),
        ("api.example.test", ".example.test", True),
        ("api.example.test", "*.example.test", True),
        ("api.example.test", "api.example.test:443", True),
        ("api.example.test", "api.example.test:80", False),
        ("api.example.test", "ample.test,,.", False),
        ("faß.example", "faß.example", True),
        ("fass.example", "faß.example a..b", False),
        ("192.0.2.1", "*", True),
        ("192.0.2.1", "192.0.2.1", True),
        ("192.0.2.1", "192.0.2.0/24", True),
        ("192.0.2.1", "2.1 198.51.100.0/24 ::/0", False),
        ("[2001:db8::1]", "2001:db8::1", True),
        ("[2001:db8::1]", "[2001:db8::1]:443", True),
    ],
)
def test_no_proxy(host, no_proxy, direct):
    chosen = choose_proxy(parse_url(f"https://{host}"), ENVIRON | {"no_proxy": no_proxy})
    assert chosen == (None if direct else PROXY)


@pytest.mark.parametrize(
    "value", ["socks5://a:s3cret@h", "https://a:s3cret@h", "http://a:s3cret", "a:s3cret@"]
)
def test_an_unusable_proxy_is_named_by_its_variable(value):
    with pytest.raises(LocalProtocolError, match="HTTPS_PROXY") as caught:
        choose_proxy(URL, {"HTTPS_PROXY": value})
    assert "s3cret" not in str(caught.value)


def test_credentials_go_to_the_proxy_and_into_no_repr():
    proxy = choose_proxy(URL, {"HTTPS_PROXY": "http://Aladdin:open%20sesame@proxy.test:3128"})
    assert repr(proxy) == repr(PROXY) == "Proxy(host='proxy.test', port=3128)"
    tunnel = Tunnel(proxy, URL, 0)
    assert tunnel.data_to_send(7) == b"CONNECT"
    assert tunnel.data_to_send() == (
        b" api.example.test:443 HTTP/1.1\r\nHost: api.example.test:443\r\n"
        b"Proxy-Authorization: Basic QWxhZGRpbjpvcGVuIHNlc2FtZQ==\r\n\r\n"  # RFC 7617's example
    )


def test_a_tunnel_opens_at_the_last_byte_of_the_answer():
    tunnel = Tunnel(PROXY, URL, 0)
    for byte in b"HTTP/1.1 100 Continue\r\n\r\n" + OK:
        assert not tunnel.done
        tunnel.receive_data(b"", 0)
        tunnel.receive_data(bytes([byte]), 0)
    tunnel.receive_data(b"later", 0)
    tunnel.handle_timer(100)
    assert (tunnel.done, tunnel.cause, tunnel.next_deadline()) == (True, None, None)


@pytest.mark.parametrize(
    ("answer", "status", "words"),
    [
        (b"HTTP/1.1 407 No\r\n\r\ns3cret", 407, "Proxy Authentication Required"),
        (b"HTTP/1.1 302 Found\r\n\r\n", 302, "refused"),
        (OK + b"x", 200, "stray"),
        (b"\x05\xff", None, "HTTP"),
        (b"HTTP/1.1 200 " + b"x" * 100, None, "max_head_size"),
    ],
)
def test_any_other_answer_is_a_handshake_error(answer, status, words):
    tunnel = Tunnel(PROXY, URL, 0, Limits(max_head_size=100))
    tunnel.receive_data(answer, 0)
    assert tunnel.done and isinstance(tunnel.cause, HandshakeError)
    assert tunnel.cause.status == status
    assert words in str(tunnel.cause) and "proxy.test:3128" in str(tunnel.cause)
    assert "s3cret" not in str(tunnel.cause)


def test_a_proxy_that_hangs_up_or_stalls_is_lost():
    gone, silent = Tunnel(PROXY, URL, 0), Tunnel(PROXY, URL, 0)
    gone.receive_eof(0)
    silent.handle_timer(9.9)
    assert silent.next_deadline() == 10
    silent.handle_timer(10)
    assert isinstance(gone.cause, ConnectionLost) and isinstance(silent.cause, ConnectionLost)
    assert "connect_timeout" in str(silent.cause)
