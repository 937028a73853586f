"""The lane for heads reads what h11 would, or leaves the head to h11."""

import h11
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jac_proto._transport.http.heads import plain_request, plain_response, write_head
from jac_proto.errors import LocalProtocolError

USUAL = [
    b"Host: a",
    b"content-length: 5",
    b"Transfer-Encoding: chunked",
    b"Connection: Keep-Alive",
    b"X-Note: a: b,  c",
]
ODD = [
    *(b"HOST: b", b"Content-Length: 5, 5", b"Content-Length: +5", b"Content-Length: 007"),
    *(b"Content-Length : 6", b"Transfer-Encoding: Chunked", b"Transfer-Encoding: gzip, chunked"),
    *(b"Connection: close", b"Connection: keep-alive, close", b"Expect: 100-continue"),
    *(b"Upgrade: websocket", b"X:", b"X: ", b"X:  a", b"X: a ", b"X: a\tb", b" folded", b"X: \xff"),
    *(b"X: a\nContent-Length: 9", b"X: a\rb", b"X: \0", b": a", b""),
]
LINES = st.builds(
    list.__add__,
    st.lists(st.sampled_from(USUAL), max_size=4, unique=True),
    st.lists(st.sampled_from(USUAL + ODD) | st.binary(max_size=6), max_size=2),
).flatmap(st.permutations)
SEEDED = settings(max_examples=400, derandomize=True, deadline=None)


def head(start, lines):
    return b"\r\n".join([start, *lines, b"\r\n"])


def body_of(connection, size):
    """Feed a body of that size, or one chunk, and return what h11 makes of it."""
    connection.receive_data(b"1\r\nx\r\n0\r\n\r\n" if size is None else b"x" * size + b"!")
    events = iter(connection.next_event, h11.EndOfMessage())
    return b"".join(event.data for event in events)


@SEEDED
@given(st.sampled_from([b"POST /a?b HTTP/1.1", b"GET / HTTP/1.0", b"GET /a b HTTP/1.1"]), LINES)
def test_a_request_that_the_lane_takes_means_the_same_to_h11(start, lines):
    data = head(start, lines)
    if plain := plain_request(data, 1000):
        ours, head_size, body_size = plain
        connection = h11.Connection(h11.SERVER)
        connection.receive_data(data[:head_size])
        theirs = connection.next_event()
        said = theirs.method.decode(), theirs.target.decode(), list(theirs.headers), b"1.1"
        assert ours == said and theirs.http_version == b"1.1"
        assert not connection.they_are_waiting_for_100_continue
        assert body_of(connection, body_size) == b"x" * body_size
        assert connection.their_state is h11.DONE


@SEEDED
@given(st.sampled_from([b"HTTP/1.1 200 OK", b"HTTP/1.0 200 OK", b"HTTP/1.1 204 "]), LINES)
def test_a_response_that_the_lane_takes_means_the_same_to_h11(start, lines):
    data = head(start, lines)
    if plain := plain_response(data, 1000):
        headers, head_size, body_size = plain
        connection = h11.Connection(h11.CLIENT)
        connection.send(h11.Request(method="GET", target="/", headers=[("Host", "a")]))
        connection.send(h11.EndOfMessage())
        connection.receive_data(data[:head_size])
        theirs = connection.next_event()
        assert (200, headers) == (theirs.status_code, list(theirs.headers))
        assert body_of(connection, body_size) == b"x" * (1 if body_size is None else body_size)
        assert connection.their_state is h11.DONE


def test_the_lane_takes_usual_heads_within_the_limit():
    request = head(b"POST /v1/responses HTTP/1.1", [b"Host: a", b"Content-Length: 2"])
    assert plain_request(request + b"{}", len(request))[1:] == (len(request), 2)
    assert plain_request(request, len(request) - 1) is None
    lines = [b"Set-Cookie: a", b"Set-Cookie: b", b"Transfer-Encoding: chunked"]
    response = head(b"HTTP/1.1 200 OK", lines)
    assert plain_response(response, 1000)[1:] == (len(response), None)


@pytest.mark.parametrize(
    ("start", "header"),
    [
        (b"GET /a b HTTP/1.1", (b"a", b"b")),
        (b"GET / HTTP/1.1\r\nX: y", (b"a", b"b")),
        (b"GET / HTTP/1.1", (b"a", b"secret\r\nX: y")),
        (b"GET / HTTP/1.1", (b"a", b"secret\rX")),
        (b"HTTP/1.1 200 OK", (b"a b", b"secret")),
        (b"HTTP/1.1 200 OK", (b"a", b"secret\0")),
    ],
)
def test_a_head_that_could_be_misread_is_not_written(start, header):
    with pytest.raises(LocalProtocolError, match="not valid HTTP") as caught:
        write_head(start, [header])
    assert "secret" not in str(caught.value)
