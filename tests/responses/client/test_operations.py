"""Headers, files, the routes of stored responses, and resuming a background stream."""

import json

import pytest

from jac_proto.errors import LocalProtocolError
from jac_proto.limits import Limits
from jac_proto.model import StoredFile, ToolCall, ToolResult
from jac_proto.responses import (
    BadResponse,
    Image,
    Operation,
    Response,
    ResponseFailed,
    ResponsesConnection,
    RetryPolicy,
    TextDelta,
    build_request,
    file_bytes,
    message,
)
from jac_proto.responses.client.operation import ItemPages
from jac_proto.responses.client.retry import Attempts
from tests.responses.support import (
    SSE_HEAD,
    chunk,
    completed,
    delta,
    event,
    joined,
    plain,
    said,
    streamed,
)


def exchange(operation, *replies, url="http://127.0.0.1", **options):
    """The head that was sent, and the connection once the server has hung up."""
    connection = ResponsesConnection(url, 0, **options)
    connection.send_request(operation, 0)
    head = connection.data_to_send().decode().partition("\r\n\r\n")[0]
    for data in replies:
        connection.receive_data(data, 0)
    connection.receive_eof(0)
    assert connection.finished
    return head, connection


def test_a_users_headers_replace_ours_and_stay_out_of_errors():
    headers = {"api-key": "azure-secret-1", "User-Agent": "mine", "X-Token": "Token t0ken"}
    quoted = {"message": "bad azure-secret-1 or t0ken", "seen": [{"key": "azure-secret-1"}]}
    head, connection = exchange(b"{}", plain(401, {"error": quoted}), headers=headers)
    assert "api-key: azure-secret-1" in head and "jac-proto" not in head
    error = connection.events()[-1].error
    assert str(error) == "HTTP 401: bad [key] or [key]" and "secret" not in repr(vars(error))


def test_a_header_that_is_no_key_is_hidden_only_where_it_is_quoted_whole():
    said = {"message": "no responses=v1 in item 12", "code": "previous_response_not_found"}
    headers = {"OpenAI-Beta": "responses=v1", "X-Version": "1"}
    error = exchange(b"{}", plain(400, {"error": said}), headers=headers)[1].events()[-1].error
    assert (str(error), error.code) == ("HTTP 400: no [key] in item 12", said["code"])


@pytest.mark.parametrize(
    ("headers", "words"),
    [
        ({"a": "s3cret\r\nb: c"}, "printable"),
        ({"a": "s3cret 好"}, "printable"),
        ({"a": b"s3cret"}, "a str"),
        ({"a: s3cret": ""}, "one word"),
        ({"Content-Length": "1"}, "client's own"),
        ([("a", "s3cret")], "mapping"),
        ({"a": "s3cret"}, "allow_cleartext"),
    ],
)
def test_a_header_that_cannot_be_sent_is_refused_and_not_quoted(headers, words):
    with pytest.raises(LocalProtocolError, match=words) as caught:
        ResponsesConnection("http://host.test", 0, headers=headers)
    assert "s3cret" not in str(caught.value)


def test_files_and_a_tools_attachments_travel_as_parts():
    pdf, gif = file_bytes(b"%PDF-1", "a.pdf"), file_bytes(b"GIF89a", "b")
    as_pdf = {"type": "input_file", "filename": "a.pdf"}
    as_pdf["file_data"] = "data:application/pdf;base64,JVBERi0x"
    as_gif = {
        "type": "input_image",
        "image_url": "data:image/gif;base64,R0lGODlh",
        "detail": "auto",
    }
    result = ToolResult("c", "see", attachments=(pdf, gif, Image(as_gif["image_url"])))
    asked, answered = build_request(input=["see", pdf, result])["input"]
    assert asked["content"] == [{"type": "input_text", "text": "see"}, as_pdf]
    assert answered["output"] == [*asked["content"], as_gif, as_gif]


@pytest.mark.parametrize(
    "build",
    [
        lambda: build_request(input=b"bytes"),
        lambda: build_request(input=7),
        lambda: build_request(input=[StoredFile("on disk", 1, "")]),
        lambda: build_request(input=[ToolCall("f", {"a": float("nan")})]),
        lambda: build_request(input=[ToolResult("c", object())]),
        lambda: build_request(tools=[7]),
        lambda: message("user", "a", 7),
        lambda: Operation.retrieve(".."),
        lambda: Operation.delete(None),
        lambda: Operation.resume("r", "1&a=b"),
        lambda: ResponsesConnection("http://127.0.0.1", 0, api_key=b"key"),
        lambda: exchange(Operation.create({}, websocket=True)),
    ],
)
def test_what_cannot_go_on_the_wire_is_refused(build):
    with pytest.raises(LocalProtocolError):
        build()


@pytest.mark.parametrize(
    ("operation", "line"),
    [
        (Operation.retrieve("a/../b?c"), "GET /v1/responses/a%2F..%2Fb%3Fc "),
        (Operation.delete("r"), "DELETE /v1/responses/r "),
        (Operation.cancel("r"), "POST /v1/responses/r/cancel "),
        (Operation.compact({}), "POST /v1/responses/compact "),
        (
            Operation.input_items("r", "i"),
            "GET /v1/responses/r/input_items?order=asc&limit=100&after=i ",
        ),
        (Operation.resume("r", 0), "GET /v1/responses/r?stream=true&starting_after=0 "),
    ],
)
def test_each_operation_has_its_route(operation, line):
    assert exchange(operation)[0].startswith(line)


def test_a_failed_response_is_retrieved_as_it_is_but_awaited_as_an_error():
    reply = plain(200, {"status": "failed", "error": {"message": "no"}})
    assert exchange(Operation.retrieve("r"), reply)[1].events()[-1].response.status == "failed"
    error = exchange(Operation.retrieve("r", judged=True), reply)[1].events()[-1].error
    assert type(error) is ResponseFailed


@pytest.mark.parametrize(
    ("page", "words"),
    [
        ({"output": []}, "not a list"),
        ({"data": [], "has_more": True}, "no way"),
        ({"data": [{"id": "x" * 100}]}, "max_output_size"),
    ],
)
def test_pages_that_never_end_are_refused(page, words):
    with pytest.raises(BadResponse, match=words):
        ItemPages("r", Limits(max_output_size=100)).receive(Response(data=page))


def numbered(*texts, start):
    return [delta(text, sequence_number=start + n) for n, text in enumerate(texts)]


def test_a_cut_background_stream_resumes_for_as_long_as_it_moves_and_doubles_nothing():
    first = Operation.create({"stream": True, "background": True})
    attempts, events = Attempts(first, RetryPolicy(retries=2)), []
    replies = [
        SSE_HEAD + chunk(event("created", response={"id": "r"}, sequence_number=0)),
        streamed(*numbered("a", start=1)),
        plain(503, b""),
        streamed(*numbered("a", "b", start=1)),  # This server ignores `starting_after`.
        streamed(*numbered("c", start=3), event("error", sequence_number=4, message="no")),
    ]
    asked, waits = [], []
    for reply in replies:
        head, connection = exchange(attempts.operation, reply)
        asked.append(head.split()[1].partition("starting_after=")[2])
        *some, last = connection.events()
        events += some
        waits.append(attempts.wait(last.error, connection.reader, "events"))
    assert asked == ["", "0", "1", "1", "2"]
    assert [wait is not None for wait in waits] == [True] * 4 + [False]
    assert joined(events, TextDelta) == last.error.partial.text == "abc"


def test_a_stream_that_is_resumed_after_its_text_does_not_give_it_again():
    _, connection = exchange(Operation.resume("r", 9), streamed(completed(said("hi"))))
    [finished] = connection.events()
    assert finished.response.text == "hi" and json.loads(finished.raw) == finished.data


def test_a_resumed_streams_events_do_not_reach_the_next_user_of_its_old_connection():
    attempts = Attempts(Operation.create({"stream": True, "background": True}), RetryPolicy())
    created = event("created", response={"id": "r"}, sequence_number=0)
    old = ResponsesConnection("http://127.0.0.1", 0)
    old.send_request(attempts.operation, 0)
    old.data_to_send()
    old.receive_data(streamed(created), 0)
    assert attempts.wait(old.events()[-1].error, old.reader, "events")
    _, new = exchange(attempts.operation, SSE_HEAD + chunk(*numbered("Ann", start=1)))
    old.send_request(Operation.create({"stream": True}), 0)
    old.data_to_send()
    old.receive_data(streamed(delta("Bob"), completed()), 0)
    assert [joined(each.events(), TextDelta) for each in (old, new)] == ["Bob", "Ann"]
