import pytest

from jac_proto._transport.http.credentials import Keys, bearer_headers, bearer_key
from jac_proto._transport.http.url import parse_url
from jac_proto.errors import LocalProtocolError

HEADER = [(b"Authorization", b"Bearer s3cret")]


@pytest.mark.parametrize("url", ["https://example.test", "wss://example.test", "ws://127.0.0.1"])
def test_a_key_goes_over_tls_or_to_loopback(url):
    assert bearer_headers(parse_url(url), "s3cret", False) == HEADER


def test_a_key_goes_in_the_clear_only_when_allowed():
    url = parse_url("http://example.test")
    with pytest.raises(LocalProtocolError, match="--allow-cleartext") as caught:
        bearer_headers(url, "s3cret", False)
    assert "s3cret" not in str(caught.value)
    assert bearer_headers(url, "s3cret", True) == HEADER
    assert bearer_headers(url, None, False) == []


@pytest.mark.parametrize("key", ["s3cret\n", "s3cret\r\nX: y", "s3cret 2", "\ufeffs3cret"])
def test_a_key_that_cannot_be_a_header_is_refused_and_not_quoted(key):
    for use in lambda: bearer_headers(parse_url("wss://h"), key, False), lambda: Keys({"a": key}):
        with pytest.raises(LocalProtocolError, match="printable ASCII") as caught:
            use()
        assert "s3cret" not in str(caught.value)


@pytest.mark.parametrize(
    ("values", "key"),
    [
        ([b"Bearer k"], "k"),
        ([b"bearer  k"], "k"),
        ([], None),
        ([b"Bearer"], None),
        ([b"Basic k"], None),
        ([b"Bearer k l"], None),
        ([b"Bearer k", b"Bearer l"], None),
    ],
)
def test_the_key_of_a_request(values, key):
    assert bearer_key(values) == key


def test_keys_name_their_user():
    keys = Keys({"ann": "s3cret", "bo": "other"})
    offered = ["s3cret", "other", "s3cre", "", None, "\udcff"]
    assert [keys(key) for key in offered] == ["ann", "bo", None, None, None, None]
    assert "s3cret" not in repr(keys) + repr(vars(keys))


@pytest.mark.parametrize("keys", [{"ann": ""}, {"ann": "k", "bo": "k"}])
def test_an_empty_or_shared_key_is_refused(keys):
    with pytest.raises(LocalProtocolError):
        Keys(keys)
