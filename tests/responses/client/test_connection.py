import inspect

import h11
import pytest

from jac_proto import ClientConnection
from jac_proto.errors import LocalProtocolError
from jac_proto.limits import Limits
from jac_proto.responses import (
    BadResponse,
    Operation,
    ResponseCut,
    ResponsesConnection,
    ResponsesWebSocket,
    RetryPolicy,
    StatusError,
)
from tests.responses.support import (
    DONE,
    LAST_CHUNK,
    SSE_HEAD,
    answer,
    chunk,
    completed,
    delta,
    plain,
)

LIMITS = Limits(silence_timeout=30, close_timeout=5, keepalive_timeout=70, event_queue_size=500)
KEY = "sk-0123456789"


def asking(*replies, limits=LIMITS, stream=True):
    connection = ResponsesConnection("http://127.0.0.1", 0, api_key=KEY, limits=limits)
    connection.send_request(Operation.create({"stream": stream}), 0)
    connection.data_to_send()
    for data in replies:
        connection.receive_data(memoryview(data), 0)
    return connection


@pytest.mark.parametrize("ending", ["", "/", "/v1", "/v1/", "/v1/responses"])
def test_the_request_has_the_key_and_forbids_compression(ending):
    connection = ResponsesConnection(f"https://host.test/api{ending}", 0, api_key=KEY)
    connection.send_request(b"{}", 0)
    server = h11.Connection(h11.SERVER)
    server.receive_data(connection.data_to_send())
    request, headers = (head := server.next_event()), dict(head.headers)
    assert (request.method, request.target) == (b"POST", b"/api/v1/responses")
    assert (headers[b"host"], headers[b"authorization"]) == (b"host.test", f"Bearer {KEY}".encode())
    assert headers[b"accept-encoding"] == b"identity"
    assert server.next_event().data == b"{}"


@pytest.mark.parametrize(
    ("url", "words"), [("ws://127.0.0.1", "http://"), ("http://host.test", "allow-cleartext")]
)
def test_a_url_that_must_not_be_used_is_refused(url, words):
    with pytest.raises(LocalProtocolError, match=words):
        ResponsesConnection(url, 0, api_key=KEY)


def test_a_second_request_during_the_first_is_refused_and_changes_nothing():
    connection = asking()
    with pytest.raises(LocalProtocolError, match="waiting"):
        connection.send_request(b"{}", 1)
    assert connection.data_to_send() == b""
    connection.receive_data(answer("hi"), 1)
    assert connection.events()[-1].response.text == "hi"


def test_the_body_is_read_past_done_so_the_connection_can_be_used_again():
    connection = asking(SSE_HEAD, chunk(completed()))
    assert connection.events()[-1].type == "response.completed"
    connection.receive_data(chunk(DONE), 1)
    assert (connection.state, connection.next_deadline()) == ("draining", 5)
    connection.receive_data(LAST_CHUNK, 1)
    assert (connection.state, connection.events()) == ("idle", [])
    connection.send_request(b"{}", 2)
    connection.data_to_send()
    connection.receive_data(answer("again"), 3)
    assert connection.events()[-1].response.text == "again"


@pytest.mark.parametrize(("replies", "status"), [([], None), ([SSE_HEAD, chunk(delta("a"))], 200)])
def test_a_silent_server_fails_the_request_at_the_deadline(replies, status):
    connection = asking(*replies)
    connection.handle_timer(29.9)
    assert connection.state != "closed"
    connection.handle_timer(30)
    error = connection.events()[-1].error
    assert (type(error), error.code, error.status) == (ResponseCut, "silence_timeout", status)
    assert error.partial.text == ("a" if status else "")
    connection.handle_timer(99)
    assert (connection.state, connection.next_deadline(), connection.events()) == (
        "closed",
        None,
        [],
    )


@pytest.mark.parametrize(("silence", "wait"), [(30, 600), (300, 600), (900, 900)])
def test_an_unstreamed_request_waits_ten_minutes_or_more_and_is_not_sent_again(silence, wait):
    connection = asking(limits=Limits(silence_timeout=silence), stream=False)
    assert connection.next_deadline() == wait
    connection.handle_timer(wait)
    assert RetryPolicy().wait(connection.events()[-1].error, 0) is None


def test_a_heartbeat_is_not_silence():
    connection = asking(SSE_HEAD)
    connection.receive_data(chunk(b": ping\n\n"), 25)
    assert connection.next_deadline() == 55


def test_a_slow_caller_is_not_the_servers_silence():
    connection = asking(SSE_HEAD, chunk(delta("a")))
    assert connection.queue and not connection.apply_backpressure(0)
    connection.receive_data(chunk(delta("a") * 9), 0)
    assert connection.apply_backpressure(0)
    connection.handle_timer(1000)
    assert len(connection.events()) == 10 and not connection.apply_backpressure(1000)
    assert connection.next_deadline() == 1030


@pytest.mark.parametrize(
    "end",
    [
        lambda connection: connection.handle_timer(70),
        lambda connection: connection.end(1),
        lambda connection: connection.receive_eof(1),
        lambda connection: connection.receive_data(plain(408, b""), 1),
    ],
)
def test_an_idle_connection_closes_quietly(end):
    connection = asking(answer("hi"), b"")
    connection.events()
    assert (connection.state, connection.next_deadline()) == ("idle", 70)
    end(connection)
    assert (connection.state, connection.events()) == ("closed", [])


def test_a_stream_may_end_with_the_connection():
    connection = asking(b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n" + delta("a"))
    connection.receive_data(completed(), 0)
    connection.receive_eof(0)
    assert connection.events()[-1].response.text == "a"


@pytest.mark.parametrize(
    ("wire", "kind", "words"),
    [
        (b"", ResponseCut, "closed before"),
        (SSE_HEAD + chunk(delta("a")), ResponseCut, "closed before"),
        (SSE_HEAD + chunk(delta("a")) + LAST_CHUNK, ResponseCut, "stream ended"),
        (plain(200, {"output": []})[:-1], ResponseCut, "closed before"),
        (plain(503, b"busy now")[:-4], StatusError, "HTTP 503: busy"),
        (plain(307, b"", "Location: http://127.0.0.1:1/"), StatusError, "HTTP 307"),
        (plain(200, b"\x1f\x8b", "Content-Encoding: gzip"), BadResponse, "compressed"),
        (f"Bearer {KEY}\r\n\r\n".encode(), BadResponse, "not valid HTTP"),
        (plain(200, b"", "X: " + "x" * 70_000), BadResponse, "max_head_size"),
    ],
    ids=range(9),
)
def test_a_reply_that_is_no_answer_fails_with_its_cause(wire, kind, words):
    connection = asking(wire)
    connection.receive_eof(0)
    error = connection.events()[-1].error
    assert type(error) is kind and words in str(error) and KEY not in str(error)
    assert (connection.state, connection.data_to_send()) == ("closed", b"")


def test_an_operations_own_headers_go_with_that_request_alone():
    connection = ResponsesConnection("http://127.0.0.1", 0)
    for headers in ({"session-id": "s1"}, {}):
        operation = Operation(b"{}", headers=headers)
        assert connection.suits(operation)
        connection.send_request(operation, 0)
        assert (b"session-id: s1" in connection.data_to_send()) == bool(headers)
        connection.receive_data(answer("ok"), 0)
        connection.events()


@pytest.mark.parametrize("kind", [ResponsesConnection, ResponsesWebSocket])
def test_a_connection_is_built_and_driven_as_a_jac_connection_is(kind):
    def parameters(function):
        return [(p.name, p.kind) for p in inspect.signature(function).parameters.values()]

    assert parameters(kind)[:5] == parameters(ClientConnection)[:5]
    ours, jac = (each("http://127.0.0.1:81", 0) for each in (kind, ClientConnection))
    assert (ours.url, ours.finished, ours.run_jobs(0)) == (jac.url, False, None)
    names = "receive_data receive_eof handle_timer run_jobs events data_to_send next_deadline"
    for name in [*names.split(), "hold", "end"]:
        assert parameters(getattr(ours, name)) == parameters(getattr(jac, name)), name


def test_end_lets_the_reply_finish_first():
    connection = asking(SSE_HEAD, chunk(delta("a")))
    connection.end(0)
    assert not connection.finished
    connection.receive_data(chunk(completed()) + LAST_CHUNK, 0)
    assert connection.finished and connection.events()[-1].response.text == "a"


def test_end_without_waiting_fails_the_request_with_the_reason():
    connection = asking(SSE_HEAD, chunk(delta("a")))
    connection.end(0, "the user left", wait=False)
    error = connection.events()[-1].error
    assert (type(error), str(error), error.partial.text) == (ResponseCut, "the user left", "a")
    assert connection.finished


def test_a_body_of_known_length_may_come_after_its_head_and_in_pieces():
    body = b'{"id": "r", "status": "completed", "output": []}'
    head = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
    connection = asking(head % len(body), body[:9], body[9:], stream=False)
    assert connection.events()[-1].response.id == "r"
