import h11
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jac_proto._transport.http.client import BadHTTP, Head, HTTPClient, ResponseEnd
from jac_proto.errors import ConnectionLost, LocalProtocolError
from jac_proto.limits import DEFAULT_LIMITS, Limits
from tests.fuzz.chunked import check_against_h11
from tests.responses.support import LAST_CHUNK, SSE_HEAD, chunk, plain, streamed
from tests.sse.reference import cut_at, in_reads

HOST = [(b"Host", b"h")]
ODDITIES = [
    *(
        b"\r",
        b"\n",
        b"\r\n",
        b"0",
        b"1",
        b"A",
        b"-1",
        b"0x1",
        b"1_0",
        b" ",
        b";x=y",
        b"g",
        b"0" * 9,
    ),
    *(b"1;x\r\na\r\n", b"01 \r\na\r\n", b"F" * 9 + b"\r\n", b"0\r\nTrailer: x\r\n\r\n", LAST_CHUNK),
]
chunks = st.lists(st.sampled_from([b"x", b"\r\n", b"1\r\n", b"0" * 17]), min_size=1, max_size=4)
good = chunks.map(b"".join).map(chunk)
bodies = st.lists(good | good | st.sampled_from(ODDITIES), max_size=8).map(b"".join)


def waiting(limits=DEFAULT_LIMITS):
    client = HTTPClient(limits)
    client.send_request("POST", "/", HOST, b"{}")
    client.data_to_send(1000)
    return client


def parts_of(client, pieces):
    parts = []
    for piece in pieces:
        if not (parts and isinstance(parts[-1], ResponseEnd)):
            parts += client.receive_data(piece)
    return parts


@settings(max_examples=400)
@given(bodies, st.lists(st.integers(0, 200), max_size=6))
def test_the_chunk_lane_agrees_with_h11_on_any_body_split_anywhere(body, places):
    wire = SSE_HEAD + body + LAST_CHUNK
    check_against_h11(cut_at(wire, places))
    check_against_h11(in_reads(wire, 1))


def test_a_request_is_sent_in_pieces_of_the_size_asked_for():
    client, server = HTTPClient(DEFAULT_LIMITS), h11.Connection(h11.SERVER)
    client.send_request("POST", "/path", HOST, b"x" * 50)
    while data := client.data_to_send(7):
        assert len(data) <= 7
        server.receive_data(data)
    assert server.next_event().target == b"/path"
    assert server.next_event().data == b"x" * 50


def test_a_malformed_header_is_refused_without_quoting_it():
    client = HTTPClient(DEFAULT_LIMITS)
    with pytest.raises(LocalProtocolError) as caught:
        client.send_request("POST", "/", [*HOST, (b"Authorization", b"secret\n")], b"")
    assert "secret" not in str(caught.value) and client.idle


@pytest.mark.parametrize("size", [1, 5, 1000])
@pytest.mark.parametrize("wire", [streamed(b"ab", b"c"), plain(200, b"abc")])
def test_a_connection_is_idle_again_after_a_whole_response(wire, size):
    client = waiting()
    for _ in range(2):
        head, *body, end = parts_of(client, in_reads(b"HTTP/1.1 103 Hints\r\n\r\n" + wire, size))
        assert (head.status, b"".join(body), end, client.idle) == (200, b"abc", ResponseEnd(), True)
        client.send_request("POST", "/", HOST, b"")
        client.data_to_send(1000)


@pytest.mark.parametrize(
    "wire",
    [
        plain(200, b"a", "Connection: close"),
        plain(200, b"a") + b"stray",
        plain(204, b"") + b"stray",
        streamed(b"a") + b"stray",
    ],
)
def test_a_connection_that_is_closing_or_has_stray_bytes_is_not_used_again(wire):
    client = waiting()
    assert client.receive_data(wire)[-1] == ResponseEnd() and not client.idle


def test_an_answer_before_the_request_has_gone_stops_it():
    client = HTTPClient(DEFAULT_LIMITS)
    client.send_request("POST", "/", HOST, b"x" * 5000)
    client.data_to_send(1000)
    assert client.receive_data(plain(413, b""))[-1] == ResponseEnd()
    assert not client.idle and client.data_to_send(1000) == b""


def test_only_a_body_with_no_length_may_end_with_the_connection():
    client = waiting()
    assert client.receive_data(b"HTTP/1.0 200 OK\n\nabc") == [Head(200, []), b"abc"]
    assert client.receive_eof() == ResponseEnd()
    for wire in (b"", b"HTTP/1.1 2", plain(200, b"abc")[:-1], streamed(b"a")[:-5]):
        client = waiting()
        client.receive_data(wire)
        assert type(client.receive_eof().error) is ConnectionLost


@pytest.mark.parametrize(
    "wire", [b"SSH-2.0-OpenSSH\r\n\r\n", b"\x15\x03\x01", SSE_HEAD + b"zz\r\n"]
)
def test_what_is_not_http_is_refused(wire):
    assert type(waiting().receive_data(wire)[-1].error) is BadHTTP


@pytest.mark.parametrize("size", [1, 1000])
def test_a_head_at_the_limit_passes_and_one_byte_more_is_refused(size):
    wire = plain(200, b"", "X: " + "x" * 100)
    assert (
        parts_of(waiting(Limits(max_head_size=len(wire))), in_reads(wire, size))[-1]
        == ResponseEnd()
    )
    [end] = parts_of(waiting(Limits(max_head_size=len(wire) - 1)), in_reads(wire, size))
    assert end.error.limit == "max_head_size"


@pytest.mark.parametrize(
    "wire", [b"HTTP/1.1 100 Continue\r\n\r\n" * 50, SSE_HEAD + b"1;" + b"x" * 999]
)
def test_endless_interim_heads_and_an_endless_chunk_line_are_refused(wire):
    parts = parts_of(waiting(Limits(max_head_size=200)), in_reads(wire, 50))
    assert parts[-1].error.limit == "max_head_size"


def test_chunks_in_an_http_1_0_response_are_faulty_framing():
    client = waiting()
    (end,) = client.receive_data(SSE_HEAD.replace(b"1.1", b"1.0") + chunk(b"x") + LAST_CHUNK)
    assert isinstance(end.error, BadHTTP)
    assert not client.idle
