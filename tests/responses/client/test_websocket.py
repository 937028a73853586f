"""The client's machine for WebSocket mode, against the `websockets` package's own protocol."""

import json

import attrs
import pytest
from websockets.frames import Opcode
from websockets.server import ServerProtocol

from jac_proto.errors import LocalProtocolError
from jac_proto.limits import Limits
from jac_proto.responses import (
    BadResponse,
    Operation,
    ResponseCut,
    ResponseFailed,
    ResponsesWebSocket,
    RetryPolicy,
    StatusError,
)
from jac_proto.responses.client.retry import Attempts
from tests.responses.support import ended, failure, piece, plain, said, started

LIMITS = Limits(silence_timeout=30, ping_interval=10, max_message_size=1000)
ASK = Operation.create({"input": "q", "stream": True}, websocket=True)
NEXT = ASK.next_round({"input": "all"}, {"input": "new", "previous_response_id": "r1"})


class Pair:
    def __init__(self, operation=ASK, limits=LIMITS):
        self.client = ResponsesWebSocket("http://127.0.0.1", 0, api_key="sk-secret", limits=limits)
        self.server = ServerProtocol()
        self.client.send_request(operation, 0)
        self.server.receive_data(self.client.data_to_send())
        [self.upgrade] = self.server.events_received()
        self.server.send_response(self.server.accept(self.upgrade))
        self.say()

    def say(self, *events, now=0):
        for each in events:
            self.server.send_text(json.dumps(each).encode())
        return self.client.receive_data(b"".join(self.server.data_to_send()), now)

    def heard(self):
        self.server.receive_data(self.client.data_to_send())
        frames = self.server.events_received()
        return [json.loads(f.data) if f.opcode is Opcode.TEXT else f.opcode for f in frames]

    def ask(self, operation):
        self.heard()
        self.client.send_request(operation, 0)
        return self.heard()

    @property
    def last(self):
        return self.client.events()[-1]


def test_the_upgrade_has_the_key_and_no_subprotocol_and_the_request_no_stream_field():
    pair = Pair()
    headers = pair.upgrade.headers
    assert (pair.upgrade.path, headers["Authorization"]) == ("/v1/responses", "Bearer sk-secret")
    assert "Sec-WebSocket-Protocol" not in headers
    assert pair.heard() == [{"type": "response.create", "input": "q"}]
    assert [pair.say(each) for each in (started("r1"), piece("hi"), ended("r1"))] == [
        False,
        True,
        False,
    ]
    response = pair.last.response
    assert (response.text, response.headers["upgrade"]) == ("hi", "websocket")
    assert pair.client.state == "idle"


@pytest.mark.parametrize("name", ["background", "stream_options", "type"])
def test_what_the_mode_cannot_honour_is_refused_by_name(name):
    with pytest.raises(LocalProtocolError, match=name):
        Operation.create({name: True}, websocket=True)


@pytest.mark.parametrize(
    ("operation", "words"),
    [
        (Operation.retrieve("r"), "for HTTP"),
        (attrs.evolve(ASK, headers={"a": "b"}), "headers"),
        (Operation.create({"input": "x" * 1000}, websocket=True), "max_message_size"),
    ],
)
def test_a_request_that_cannot_be_sent_changes_nothing(operation, words):
    pair = Pair()
    with pytest.raises(LocalProtocolError, match="waiting"):
        pair.ask(ASK)
    pair.say(ended("r1"))
    with pytest.raises(LocalProtocolError, match=words):
        pair.ask(operation)
    assert len(pair.ask(ASK)) == 1


@pytest.mark.parametrize(("latest", "sent"), [("r1", "new"), ("other", "all")])
def test_only_the_new_items_go_where_the_server_remembers_the_rest(latest, sent):
    pair = Pair()
    pair.say(ended(latest))
    assert pair.ask(NEXT)[0]["input"] == sent


def test_the_whole_history_goes_once_and_elsewhere_if_the_server_has_forgotten_after_all():
    pair, lost = Pair(), failure(400, "previous_response_not_found")
    attempts = Attempts(NEXT, RetryPolicy(retries=0))
    pair.say(ended("r1"))
    pair.ask(attempts.operation)
    pair.say(lost)
    assert pair.heard() == [Opcode.CLOSE]
    assert attempts.wait(pair.last.error, pair.client.reader, "events") == 0
    pair = Pair(attempts.operation)
    assert pair.heard()[0]["input"] == "all"
    pair.say(lost)
    error = pair.last.error
    assert (type(error), error.code) == (StatusError, "previous_response_not_found")
    assert attempts.wait(error, pair.client.reader, "events") is None


def test_a_refused_request_is_a_status_error():
    pair = Pair()
    pair.say(failure(429, "slow", "not sk-secret"))
    error = pair.last.error
    assert (type(error), error.status, str(error)) == (StatusError, 429, "HTTP 429: not [key]")


@pytest.mark.parametrize("before", [[], [started("r1")]])
@pytest.mark.parametrize("status", [None, 503])
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize(
    ("headers", "wait"), [({"Retry-After": 3}, 3), ({"X-Should-Retry": "false"}, None)]
)
def test_an_errors_retry_headers_are_obeyed(before, status, inside, headers, wait):
    pair, error = Pair(), failure(status, "server_is_overloaded")
    (error["error"] if inside else error)["headers"] = headers
    pair.say(*before, error)
    assert RetryPolicy().wait(pair.last.error, 0) == wait


@pytest.mark.parametrize("before", [[], [{"type": "rate_limits"}], [started("r1")]])
@pytest.mark.parametrize("status", [None, 400, 500])
def test_an_error_ends_the_connection_since_more_may_follow_it(before, status):
    pair = Pair()
    pair.say(*before, failure(status, "broke"))
    assert pair.last.error.code == "broke"
    assert pair.client.finished and pair.heard()[-1] is Opcode.CLOSE


@pytest.mark.parametrize("name", ["completed", "incomplete"])
def test_a_response_that_did_not_fail_leaves_the_connection_usable(name):
    pair = Pair()
    pair.say(started("r1"), ended("r1") | {"type": f"response.{name}"})
    pair.ask(ASK)
    pair.say({"type": "rate_limits"}, piece("hi"), ended("r2"))
    assert pair.last.response.text == "hi"


@pytest.mark.parametrize(
    "last",
    [
        ended("r1") | {"type": "response.failed"},
        {"type": "response.completed", "response": {"id": "r1", "status": "failed"}},
        {"type": "response.completed", "response": {"id": "r1", "status": "cancelled"}},
    ],
)
def test_a_failed_response_ends_the_connection_since_an_error_may_follow_it(last):
    pair = Pair()
    pair.say(started("r1"), last)
    assert type(pair.last.error) is ResponseFailed and pair.client.finished


LATE = [
    ended("r1", said("Ann")),
    ended("r2", said("Ann")),
    ended("r2", said("Ann \ud83d")),
    ended("r2") | {"type": "response.failed"},
    started("r2") | {"type": "response.in_progress"},
    piece("Ann") | {"response_id": "r2"},
    failure(500, "broke") | {"response_id": "r2"},
]
LATE_OUTPUT = [
    piece("Ann") | {"item_id": "m2"},
    {"type": "response.output_item.done", "output_index": 0, "item": said("Ann")},
]


@pytest.mark.parametrize(
    ("late", "place"),
    [*((each, place) for each in LATE for place in range(3)), *((each, 0) for each in LATE_OUTPUT)],
)
def test_a_late_message_is_not_charged_to_the_next_request(late, place):
    pair = Pair()
    for name in ("r1", "r2"):
        pair.say(started(name), ended(name, said("Ann")))
        pair.client.events()
        pair.ask(ASK)
    messages = [started("r3"), piece("Bob"), ended("r3", said("Bob"))]
    pair.say(*messages[:place], late, *messages[place:])
    events = pair.client.events()
    assert [event.type for event in events] == [each["type"] for each in messages]
    assert (events[-1].response.text, pair.client.state) == ("Bob", "idle")


def test_a_server_may_give_every_response_the_same_id():
    pair = Pair()
    for text in ("Ann", "Bob", "Cy"):
        pair.say(started("r"), ended("r", said(text)))
        assert pair.last.response.text == text
        pair.ask(ASK)


def test_a_repeat_from_a_server_that_announces_no_response_is_asked_for_again_elsewhere():
    pair = Pair()
    pair.say(ended("r1", said("Ann")))
    pair.ask(ASK)
    pair.say(ended("r1", said("Ann")))
    error = pair.last.error
    assert (type(error), error.partial.text, pair.client.finished) == (ResponseCut, "", True)


@pytest.mark.parametrize("before", [[], [started("r1")]])
@pytest.mark.parametrize("same_read", [False, True])
@pytest.mark.parametrize("stray", [{"type": "rate_limits"}, piece("more"), ended("r1"), "hello"])
def test_a_message_that_no_request_awaits_ends_the_connection(before, same_read, stray):
    pair, messages = Pair(), [*before, ended("r1", said("hi")), stray]
    for read in [messages] if same_read else [[each] for each in messages]:
        pair.say(*read)
    assert pair.last.response.text == "hi" and pair.client.finished


@pytest.mark.parametrize(
    ("asked", "answered", "holds"),
    [
        ({}, {}, False),
        ({"store": False}, {}, True),
        ({}, {"store": False}, True),
        ({"store": False}, {"status": "failed"}, False),
        ({"store": False}, {"incomplete_details": {"reason": "content_filter"}}, True),
    ],
)
def test_a_connection_holds_a_conversation_if_its_response_is_not_stored(asked, answered, holds):
    pair = Pair(Operation.create(asked, websocket=True))
    pair.say({"type": "response.completed", "response": {"id": "r1", **answered}})
    assert pair.client.holds_conversation is holds


@pytest.mark.parametrize(
    ("end", "kind"),
    [
        (lambda pair: pair.client.receive_eof(0), ResponseCut),
        (lambda pair: pair.client.end(0, wait=False), ResponseCut),
        (lambda pair: pair.server.send_close(1001), ResponseCut),
        (lambda pair: pair.server.send_close(1012), ResponseCut),
        (lambda pair: pair.server.send_close(1009), ResponseFailed),
        (lambda pair: pair.server.send_binary(b"\xff"), BadResponse),
        (lambda pair: pair.server.send_text(b"x" * 1001), BadResponse),
    ],
)
def test_a_reply_that_breaks_off_fails_with_its_text_and_ends_the_connection(end, kind):
    pair = Pair()
    pair.say(piece("so far"))
    end(pair)
    pair.say()
    error = pair.last.error
    assert (type(error), error.partial.text) == (kind, "so far")
    assert pair.client.finished and pair.client.next_deadline() is None


@pytest.mark.parametrize("before", [[], [started("r1")], [ended("r1")]])
def test_a_connection_that_is_too_old_is_given_up_like_a_lost_one(before):
    pair = Pair()
    pair.say(*before)
    pair.say(failure(400, "websocket_connection_limit_reached"))
    assert pair.client.finished and pair.heard()[-1] is Opcode.CLOSE
    if before != [ended("r1")]:
        assert RetryPolicy().wait(pair.last.error, 0)


@pytest.mark.parametrize(("status", "words"), [(401, "401: no"), (404, "no WebSocket mode")])
def test_a_refused_upgrade_is_a_status_error(status, words):
    client = ResponsesWebSocket("ws://127.0.0.1", 0)
    client.send_request(ASK, 0)
    client.receive_data(plain(status, b"no", "Retry-After: 2"), 0)
    error = client.events()[-1].error
    assert (type(error), error.status, error.headers["retry-after"]) == (StatusError, status, "2")
    assert words in str(error)


def run_until_closed(pair):
    while (now := pair.client.next_deadline()) is not None:
        pair.client.handle_timer(now)
        pair.heard()
        pair.say(now=(last := now))  # Pongs.
    return last


@pytest.mark.parametrize(("fields", "wait"), [({"stream": True}, 30), ({}, 600)])
def test_pongs_do_not_end_a_silence_and_silence_is_not_retried(fields, wait):
    pair = Pair(Operation.create(fields, websocket=True))
    assert run_until_closed(pair) == wait
    assert RetryPolicy().wait(pair.last.error, 0) is None


@pytest.mark.parametrize(("last", "kept"), [(ended("r1"), 3600), (ended(None), 75)])
def test_an_idle_connection_is_kept_longer_if_it_holds_a_response(last, kept):
    pair = Pair()
    pair.say(last)
    assert run_until_closed(pair) == kept


def test_a_caller_that_does_not_read_is_not_the_servers_silence():
    pair = Pair(limits=attrs.evolve(LIMITS, event_queue_size=100))
    pair.say(started("r1"))
    assert not pair.say(piece("x" * 100)) and pair.client.apply_backpressure(0)
    pair.client.hold(True, 0)
    for now in (10, 1000):
        pair.client.handle_timer(now)
    assert not pair.client.finished


def test_a_first_event_past_the_json_limits_fails_by_name():
    pair = Pair()
    pair.say({"type": "response.created", "deep": json.loads("[" * 200 + "]" * 200)})
    assert pair.last.error.code == "max_json_depth"


def test_a_first_message_that_is_no_event_ends_the_connection():
    pair = Pair()
    pair.say("hello", piece("hi"))
    assert type(pair.last.error) is BadResponse and pair.client.finished


def test_end_lets_the_reply_finish_and_then_closes_the_websocket():
    pair = Pair()
    pair.heard()
    pair.client.end(0)
    pair.say(started("r1"), piece("hi"))
    assert not pair.client.finished
    pair.say(ended("r1"))
    assert (pair.last.response.text, pair.heard()) == ("hi", [Opcode.CLOSE])
    assert pair.client.finished and not pair.client.holds_conversation


@pytest.mark.parametrize("text", ["q", "client_metadata", "half of a pair: \ud83e"])
@pytest.mark.parametrize("own", [{}, {"client_metadata": {"mine": "kept"}}])
def test_an_id_joins_the_metadata_of_its_message_and_not_the_upgrade(text, own):
    operation = Operation.create({"input": text, **own}, websocket=True)
    pair = Pair(operation.with_headers({"X-Request-Id": "7"}))
    labels = own.get("client_metadata", {}) | {"ws_request_header_x_request_id": "7"}
    assert pair.heard() == [{"type": "response.create", "input": text, "client_metadata": labels}]
    assert "x-request-id" not in pair.upgrade.headers
