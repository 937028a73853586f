"""How a request ends when its server cannot wait for it."""

import json

import pytest

from tests.responses.server.support import make_site, validate
from tests.responses.server.test_socket import CREATE, Peer

HEAD = b"POST /v1/responses HTTP/1.1\r\nHost: h\r\nAuthorization: Bearer key-ann\r\n"


def posted(missing=0, **fields):
    body, http = json.dumps({"input": "hi"} | fields).encode(), make_site().connection(0)
    data = b"%bContent-Length: %d\r\n\r\n%b" % (HEAD, len(body), body)
    http.receive_data(data[: len(data) - missing], 0)
    return http


def test_a_stream_ends_with_an_error_and_a_failed_response(cluster, shared_data):
    worker = cluster.worker()
    request = worker.post(stream=True).add("so far")
    for _ in range(2):
        request.exchange.shut_down(0)
    *_, error, failed = request.events
    assert (error["error"]["code"], failed["response"]["error"]["code"]) == ("shutdown",) * 2
    for event in request.events:
        validate(shared_data, event)
    assert (request.ended, request.reply.active, worker.site.budget.held()) == (True, False, 0)
    assert [record.outcome for record in worker.records] == ["shutdown"]


@pytest.mark.parametrize("fields", [{}, {"stream": True}, {"missing": 3}])
def test_a_request_whose_answer_has_not_begun_gets_503_and_its_connection_closes(fields):
    http = posted(**fields)
    assert http.next_job() is None
    http.shut_down(0)
    http.shut_down(0)
    head, body = http.data_to_send().split(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 503 ")
    assert {b"retry-after: 1", b"connection: close"} <= set(head.split(b"\r\n"))
    assert (json.loads(body)["error"]["code"], http.finished) == ("shutdown", True)


def test_an_answer_that_is_written_is_still_sent():
    http = posted()
    http.events()[0].finish(0)
    http.shut_down(0)
    assert (http.data_to_send()[:12], http.finished) == (b"HTTP/1.1 200", True)


def test_a_connection_without_a_request_just_closes():
    (http := make_site().connection(0)).shut_down(0)
    assert (http.data_to_send(), http.finished) == (b"", True)


@pytest.mark.parametrize(("outputs", "last"), [([], "error"), (["so far"], "response.failed")])
def test_a_websocket_fails_its_response_and_closes_with_1001(outputs, last):
    peer = Peer()
    peer.send(CREATE)
    peer.send(CREATE)
    (reply,) = peer.server.events()
    for output in outputs:
        reply.add(output, 0)
    assert peer.server.next_job() is None
    peer.server.shut_down(0)
    *messages, close = peer.read()
    event = json.loads(messages[-1].data)
    assert (event["type"], event.get("response", event)["error"]["code"]) == (last, "shutdown")
    assert (close.code, reply.active, peer.server.events()) == (1001, False, [])


def test_an_idle_websocket_closes_with_1001():
    (peer := Peer()).server.shut_down(0)
    assert [event.code for event in peer.read()] == [1001]


@pytest.mark.parametrize("waits_for", ["read", "write"])
def test_a_websocket_gives_up_a_read_of_the_store_and_waits_for_a_write(cluster, waits_for):
    worker = cluster.worker()
    previous = worker.turn() if waits_for == "read" else None
    session, worker.stalled = worker.session(), True
    request = {"type": "response.create", "input": "hi", "previous_response_id": previous}
    session.receive_message(json.dumps(request), 0)
    for reply in session.events():
        reply.finish(0)
    session.shut_down(0)
    assert session.close_code == (1001 if waits_for == "read" else None)
    worker.stalled = False
    cluster.settle()
    last = json.loads(session.messages_to_send()[-1])
    assert last["status"] == 503 if waits_for == "read" else last["response"]["store"] is True
    assert session.close_code == 1001
