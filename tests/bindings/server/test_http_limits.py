"""The HTTP server's limits over real sockets, just under and just over."""

import json
import threading
import time

import pytest

from jac_proto.errors import ModelError
from jac_proto.limits import DEFAULT_LIMITS, Limits
from tests.bindings.http_support import (
    dial,
    every_server,
    on_servers,
    own_server,
    post,
    read_until,
    request_bytes,
)


def outcome(port, *pieces, pause=0):
    """The status and the error code that a request gets."""
    with dial(port, pieces[0]) as sock:
        for piece in pieces[1:]:
            time.sleep(pause)
            sock.sendall(piece)
        data = read_until(sock, b"}}")
    body = json.loads(data.partition(b"\r\n\r\n")[2])
    return int(data.split()[1]), body["error"] and body["error"]["code"]


@every_server
def test_the_size_of_a_body(visit):
    def client(port):
        assert outcome(port, request_bytes(input="a" * 987)) == (200, None)
        assert outcome(port, request_bytes(input="a" * 988)) == (413, "max_body_size")

    visit(client, limits=Limits(max_body_size=1000))


@every_server
@pytest.mark.parametrize("chunked", [False, True])
def test_the_refusal_of_a_huge_body_reaches_a_client_that_sends_it_all_first(visit, chunked):
    def client(port):
        body = [b" " * 100_000] * 100
        response = post(port, iter(body) if chunked else b"".join(body))
        assert (response.status_code, response.json()["error"]["code"]) == (413, "max_body_size")

    visit(client, limits=Limits(max_body_size=1000))


@every_server
def test_the_depth_of_a_body(visit):
    def client(port):
        def ask(depth):
            return post(port, b'{"input":"a","x":%b%b}' % (b"[" * depth, b"]" * depth))

        most = DEFAULT_LIMITS.max_json_depth - 1
        assert ask(most).status_code == 200
        for depth in (most + 1, 200_000):
            assert ask(depth).json()["error"]["code"] == "max_json_depth"

    visit(client)


@own_server
def test_the_size_of_a_head(visit):
    def client(port):
        request = request_bytes(input="hi")
        room = DEFAULT_LIMITS.max_head_size - request.index(b"{")
        assert outcome(port, request.replace(b"Host: ", b"Host: " + b"h" * room)) == (200, None)
        over = request.replace(b"Host: ", b"Host: h" + b"h" * room)
        assert outcome(port, over) == (431, "max_head_size")

    visit(client)


@own_server
def test_a_slow_head_is_refused_by_name_and_closed(visit):
    def client(port):
        with dial(port, b"POST /v1/res") as sock:
            assert read_until(sock, b'head_timeout"}}').startswith(b"HTTP/1.1 408")
            assert sock.recv(1) == b""

    visit(client, limits=Limits(head_timeout=0.2))


@every_server
def test_a_slow_body_is_refused_by_name(visit):
    def client(port):
        assert outcome(port, request_bytes(input="hi")[:-1]) == (408, "body_timeout")

    visit(client, limits=Limits(body_timeout=0.05))


@every_server
def test_a_slow_request_within_its_time_is_answered(visit):
    def client(port):
        request = request_bytes(input="hi")
        assert outcome(port, request[:9], request[9:-1], request[-1:], pause=0.02) == (200, None)

    visit(client)


@every_server
def test_a_client_that_does_not_read_holds_the_model_back(visit):
    yielded = 0

    def model(request):
        nonlocal yielded
        for yielded in range(1, 301):  # noqa: B007
            yield "x" * 100_000
        raise ModelError("the end")

    def client(port):
        with dial(port, request_bytes(input="hi", stream=True)) as sock:
            before = 0
            while not before or before < yielded:
                before = yielded
                time.sleep(0.1)
            assert yielded < 200
            while yielded < 300:
                assert sock.recv(1 << 20)

    visit(client, model)


@every_server
def test_the_model_of_a_client_that_never_reads_is_stopped(visit):
    stopped = threading.Event()
    yielded = 0

    def model(request):
        nonlocal yielded
        try:
            while True:
                yielded += 1
                yield "x" * 100_000
        finally:
            stopped.set()

    def client(port):
        with dial(port, request_bytes(input="hi", stream=True)):
            assert stopped.wait(20)
        assert yielded < 200  # So it was not max_output_size that stopped it.

    visit(client, model, limits=Limits(stall_timeout=0.1, ping_interval=0.05))


@on_servers("threads", "uvicorn")
def test_stored_responses_give_way_to_newer_ones_and_their_loss_is_named(visit):
    def model(request):
        yield "ok"

    def client(port):
        def follow(response):
            return post(port, input="and?", store=False, previous_response_id=response["id"]).json()

        first, second = (post(port, input="a" * 45_000).json() for _ in range(2))
        assert follow(first)["status"] == "completed"
        assert post(port, input="a" * 100_000).json()["store"] is False
        assert post(port, input="a" * 45_000).json()["store"] is True
        assert follow(first)["error"]["code"] == "previous_response_not_found"
        assert follow(second)["status"] == "completed"

    visit(client, model, limits=Limits(max_stored_size=100_000))
