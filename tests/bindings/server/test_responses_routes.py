"""WebSocket mode, stored responses and compaction, as the `openai` package sees them."""

import contextlib
import json
import threading

import openai
import pytest
from openai.lib.responses_websocket import (
    ResponsesWebSocketError,
    ResponsesWebSocketLimits,
    ResponsesWebSocketSession,
)
from openai.types.responses import ResponsesServerEvent
from pydantic import TypeAdapter
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from jac_bindings import threads
from jac_bindings.threads import Responses, serve
from jac_proto import JacError, ModelError
from jac_proto.limits import Limits
from tests.bindings.http_support import ANN, every_server, post

LOOK = {"type": "function", "name": "look", "parameters": {"type": "object"}, "strict": False}
EVENT = TypeAdapter(ResponsesServerEvent)


def sdk(port, key="key-ann"):
    return openai.OpenAI(
        base_url=f"http://127.0.0.1:{port}/v1",
        api_key=key,
        max_retries=0,
        http_client=openai.DefaultHttpxClient(verify=False),  # Loading certificates is slow.
        _strict_response_validation=True,
    )


def dial(port, headers=ANN):
    return connect(f"ws://127.0.0.1:{port}/v1/responses", additional_headers=headers, proxy=None)


def create(**fields):
    return json.dumps({"type": "response.create", **fields})


def last_event(connection):
    """The package builds a WebSocket's events unchecked, so its own types check them here."""
    while True:
        event = EVENT.validate_json(connection.recv_bytes())
        if event.type in ("response.completed", "error"):
            return event


@every_server
def test_openai_runs_a_tool_over_one_websocket_and_survives_a_refusal(visit):
    def client(port):
        with sdk(port) as ann, ann.responses.connect() as connection:
            connection.response.create(model="m", input="hi", background=True)
            connection.response.create(model="m", input="hi", tools=[LOOK], store=False)
            refusal = last_event(connection)
            assert (refusal.status, refusal.error.param) == (400, "background")
            first = last_event(connection).response
            call_id = first.output[0].call_id
            result = {"type": "function_call_output", "call_id": call_id, "output": "a bone"}
            connection.response.create(model="m", input=[result], previous_response_id=first.id)
            assert last_event(connection).response.output_text == "a bone"

    visit(client)


def moody(request):
    text = request.message.text
    if text == "busy":
        raise ModelError("later", status=429, code="slow_down", retry_after=2)
    if text == "crash":
        raise RuntimeError("a secret")
    yield text
    if text == "fail":
        raise ModelError("out of fossils", code="no_fossils")


@contextlib.contextmanager
def openai_session(port):
    limits = ResponsesWebSocketLimits(4, 1000, 1000, 10**6, 10**6)
    with (
        sdk(port) as ann,
        ann.responses.connect() as connection,
        ResponsesWebSocketSession(connection, limits=limits) as session,
    ):
        yield session


def final_response(lane, text):
    lane.send({"type": "response.create", "model": "m", "input": text})
    return lane.get_final_response(timeout=20)


def refusal_of(lane, text):
    with pytest.raises(ResponsesWebSocketError) as caught:
        final_response(lane, text)
    return caught.value.event


@every_server
def test_openais_session_gets_each_failure_once_and_then_its_own_answer(visit):
    def client(port):
        with openai_session(port) as session:
            lane = session.default
            failed = final_response(lane, "fail")
            assert (failed.status, failed.output_text) == ("failed", "fail")
            assert (failed.error.code, failed.error.message) == ("no_fossils", "out of fossils")
            assert final_response(lane, "one").output_text == "one"
            crash = refusal_of(lane, "crash")
            assert (crash.status, crash.error.headers) == (500, {"x-should-retry": "false"})
            assert final_response(lane, "two").output_text == "two"
            busy = refusal_of(lane, "busy")
            assert (busy.status, busy.error.headers["retry-after"]) == (429, "2")
            assert final_response(lane, "three").output_text == "three"

    visit(client, moody)


@every_server
def test_openais_session_gets_the_refusal_of_a_lane_or_a_steer_and_goes_on(visit):
    def client(port):
        with openai_session(port) as session:
            event = refusal_of(session.lane("side"), "hi")
            assert (event.status, event.stream_id, event.error.param) == (400, "side", "stream_id")
            lane = session.default
            first = final_response(lane, "one")
            lane.send({"type": "response.steer", "previous_response_id": first.id, "input": "no"})
            assert lane.recv(timeout=20).error.param == "type"
            assert final_response(lane, "two").output_text == "two"

    visit(client, moody)


@every_server
def test_openai_retrieves_lists_compacts_and_deletes(visit):
    def client(port):
        with sdk(port) as ann, sdk(port, "key-bob") as bob:
            first = ann.responses.create(model="m", input="one")
            made = ann.responses.create(model="m", input="two", previous_response_id=first.id)
            assert ann.responses.retrieve(made.id) == made
            listed = ann.responses.input_items.list(made.id, limit=2, order="asc")
            assert [(item.role, item.content[0].text) for item in listed] == [
                ("user", "one"),
                ("assistant", "one"),
                ("user", "two"),
            ]
            short = ann.responses.compact(model="m", previous_response_id=first.id)
            assert "oneone" in ann.responses.create(model="m", input=short.output).output_text
            assert ann.models.retrieve("describe").id == "describe"
            with pytest.raises(openai.NotFoundError):
                bob.responses.delete(made.id)
            ann.responses.delete(made.id)
            with pytest.raises(openai.NotFoundError):
                ann.responses.retrieve(made.id)

    visit(client)


@every_server
def test_a_websocket_needs_a_key(visit):
    def client(port):
        with pytest.raises(InvalidStatus) as caught:
            dial(port, {"Authorization": "Bearer wrong"}).__enter__()
        assert caught.value.response.status_code == 401

    visit(client)


@every_server
def test_a_client_that_closes_its_websocket_stops_the_model(visit):
    stopped = threading.Event()

    def endless(request):
        try:
            while True:
                yield "more "
                stopped.wait(0.01)
        finally:
            stopped.set()

    def client(port):
        with dial(port) as socket:
            socket.send(create(input="hi"))
            while "delta" not in json.loads(socket.recv(20)):
                pass
        assert stopped.wait(20)

    visit(client, endless)


@every_server
def test_a_websocket_is_closed_at_the_end_of_its_life(visit):
    def client(port):
        with dial(port) as socket:
            assert "websocket_connection_limit_reached" in socket.recv(20)
            with pytest.raises(ConnectionClosed) as caught:
                socket.recv(20)
            assert caught.value.rcvd.code == 1000

    visit(client, limits=Limits(websocket_lifetime=0.05))


@every_server
def test_a_request_that_is_read_in_slices_is_answered_on_either_transport(visit):
    def count(request):
        yield str(len(request.conversation))

    def client(port):
        items = [{"role": "user", "content": "a"}] * 3000
        assert post(port, input=items).json()["output"][0]["content"][0]["text"] == "3000"
        with Responses(f"http://127.0.0.1:{port}", api_key="key-ann", websocket=True) as ours:
            assert ours.create(input=items).text == "3000"

    visit(client, count)


def test_a_server_that_shuts_down_says_so_on_an_idle_websocket():
    server = serve(lambda request: iter(()), port=0, keys="key-ann")
    with server as running, dial(running.port) as socket:
        running.close()
        with pytest.raises(ConnectionClosed) as caught:
            socket.recv(20)
        assert caught.value.rcvd.code == 1001


@pytest.mark.parametrize(("character", "size"), [("a", 1), ("化", 2), ("🦖", 4)])
@pytest.mark.parametrize("fits", [True, False])
def test_a_conversation_passes_or_fails_its_limit_alike_on_both_protocols(character, size, fits):
    limits = Limits(max_conversation_size=size * 100_000 + (1000 if fits else 0))
    text = character * 100_000
    with serve(lambda request: iter(["ok"]), port=0, keys="key-ann", limits=limits) as server:
        over_http = post(server.port, input=text).text
        try:
            with threads.connect(f"ws://127.0.0.1:{server.port}", api_key="key-ann") as session:
                over_jac = session.ask(text).result().text
        except JacError as error:
            over_jac = str(error)
    assert ["max_conversation_size" not in text for text in (over_http, over_jac)] == [fits, fits]
