import pytest

from jac_proto._transport.http.url import parse_url
from jac_proto.errors import LocalProtocolError


@pytest.mark.parametrize("prefix", ["", "/api", "/a/v1x", "/v1/proxy"])
@pytest.mark.parametrize("ending", ["", "/", "/v1", "/v1/", "/v1/responses", "/jac/v1/session/"])
@pytest.mark.parametrize("scheme", ["https", "wss"])
def test_a_base_url_works_however_much_of_the_path_it_has(scheme, prefix, ending):
    url = parse_url(f"{scheme}://example.test{prefix}{ending}")
    assert url.target("/v1/responses") == f"{prefix}/v1/responses"
    assert url.target("/jac/v1/session") == f"{prefix}/jac/v1/session"


def test_jac_v1_is_a_base_for_a_websocket_and_a_prefix_for_http():
    assert parse_url("ws://h/jac/v1").target("/jac/v1/session") == "/jac/v1/session"
    assert parse_url("http://h/jac/v1").target("/v1/responses") == "/jac/v1/responses"


@pytest.mark.parametrize(
    ("text", "host", "port", "origin", "secure"),
    [
        (" HTTP://Example.TEST:80/\n", "example.test", 80, "http://example.test", False),
        ("wss://example.test", "example.test", 443, "wss://example.test", True),
        ("https://example.test:80", "example.test", 80, "https://example.test:80", True),
        ("ws://[::1]:8080", "::1", 8080, "ws://[::1]:8080", False),
        ("ws://[::80]", "::80", 80, "ws://[::80]", False),
        ("http://faß.example", "xn--fa-hia.example", 80, "http://xn--fa-hia.example", False),
        ("http://a.ΟΔΟΣ:81", "a.xn--pxavbq", 81, "http://a.xn--pxavbq:81", False),
        ("http://Ａ。example", "a.example", 80, "http://a.example", False),
        ("http://my_host", "my_host", 80, "http://my_host", False),
        ("http://例子.test", "xn--fsqu00a.test", 80, "http://xn--fsqu00a.test", False),
    ],
)
def test_the_parts_of_a_url(text, host, port, origin, secure):
    url = parse_url(text)
    assert (url.host, url.port, url.origin, url.secure) == (host, port, origin, secure)


def test_a_target_is_escaped_once_and_its_query_is_not_shown():
    url = parse_url("http://h/好 a%20b/v1?key=s3cret x#part")
    assert url.target("/v1/responses") == "/%E5%A5%BD%20a%20b/v1/responses?key=s3cret%20x"
    assert "s3cret" not in repr(url)


@pytest.mark.parametrize(
    "host", ["localhost", "127.0.0.1", "127.9.9.9", "[::1]", "[::ffff:7f00:1]"]
)
def test_loopback(host):
    assert parse_url(f"ws://{host}").is_loopback


@pytest.mark.parametrize("host", ["localhost.test", "127.0.0.1.test", "192.0.2.1", "[2001:db8::1]"])
def test_not_loopback(host):
    assert not parse_url(f"ws://{host}").is_loopback


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("s3cret", "must start with"),
        ("localhost:8765", "must start with"),
        ("ftp://h", "must start with"),
        ("http://", "no host"),
        ("http://ann:s3cret@h", "password"),
        ("http://h:s3cret", "port"),
        ("http://h:0", "port"),
        ("http://h:65536", "port"),
        ("http://[::1", "host"),
        ("http://a b", "host"),
        ("http://a..b", "host"),
        ("http://a\u200db.example", "host"),
        ("http://[fe80::1%a\x1bb]", "host"),
    ],
)
def test_a_bad_url_is_named_but_not_quoted(text, words):
    with pytest.raises(LocalProtocolError, match=words) as caught:
        parse_url(text)
    assert "s3cret" not in str(caught.value)


def test_a_percent_sign_that_starts_no_escape_is_escaped():
    assert parse_url("http://h/5%/%41?a=%4").target("/x") == "/5%25/%41/x?a=%254"


def test_a_websocket_url_cannot_have_a_fragment():
    with pytest.raises(LocalProtocolError, match="%23"):
        parse_url("ws://h/a#b")


def test_an_ipv6_zone_stays_on_this_machine():
    url = parse_url("http://[fe80::1%eth0]:81")
    assert (url.host, url.authority) == ("fe80::1%eth0", "[fe80::1]:81")
    assert url.origin == "http://[fe80::1%eth0]:81"


@pytest.mark.parametrize(
    ("given", "target"),
    [
        ("", "/v1/responses"),
        ("/api/v1x", "/api/v1x/v1/responses"),
        ("/v1/", "/v1/responses"),
        ("/api/v3", "/api/v3/responses"),
        ("/v1beta", "/v1beta/responses"),
        ("/responses", "/responses"),
        ("/openai/responses?api-version=2025-04-01", "/openai/responses?api-version=2025-04-01"),
    ],
)
def test_the_responses_endpoint_gets_a_version_only_where_the_url_has_none(given, target):
    assert parse_url(f"https://h{given}").responses_target() == target


def test_a_path_below_the_endpoint_keeps_the_urls_query():
    url = parse_url("https://h/openai/responses?api-version=1")
    assert (
        url.responses_target("/r", "stream=true") == "/openai/responses/r?api-version=1&stream=true"
    )
