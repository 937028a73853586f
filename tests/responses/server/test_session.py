"""Each rule of WebSocket mode, on the message-level machine."""

import json

import pytest

from jac_proto._support.access import AccessRecord
from jac_proto.errors import ModelError
from jac_proto.model import Finish, Thinking, ToolCall
from jac_proto.responses.server import Site
from tests.responses.server.support import Call, fetch, make_site, validate, validate_as


class Client:
    def __init__(self, site=None, user="ann", **limits):
        self.site = site or make_site(**limits)
        self.session = self.site.session(user, 0)
        self.now = 0

    def send(self, **fields):
        self.session.receive_message(json.dumps({"type": "response.create", **fields}), self.now)

    def settle(self):
        while (due := self.session.next_deadline()) is not None and due <= self.now:
            self.session.handle_timer(self.now)

    def reply(self):
        self.settle()
        (reply,) = self.session.events()
        return reply

    def read(self):
        self.settle()
        return [json.loads(message) for message in self.session.messages_to_send()]

    def answer(self, *outputs):
        reply = self.reply()
        for output in outputs:
            reply.add(output, self.now)
        reply.finish(self.now)
        self.request = reply.request
        return self.read()

    def turn(self, **fields):
        self.send(**{"input": "hi", **fields})
        return self.answer("ok")[-1]["response"]["id"]

    def refusal(self, **fields):
        self.send(**fields)
        (event,) = self.read()
        return event

    def knows(self, response_id):
        self.send(previous_response_id=response_id, generate=False)
        event = self.read()[-1]
        assert "response" in event or event["error"]["code"] == "previous_response_not_found"
        return "response" in event


@pytest.mark.parametrize("extra", [{}, {"stream": True}, {"stream": False, "stream_options": {}}])
def test_the_events_are_those_of_a_stream_one_to_a_message_with_no_done(shared_data, extra):
    outputs = [Thinking("hm"), "a", "b", ToolCall("f")]
    client = Client()
    client.send(input="hi", reasoning={}, **extra)
    events = client.answer(*outputs)
    over_http = Call({"input": "hi", "reasoning": {}, "stream": True}).answer(*outputs).events
    assert [event["type"] for event in events] == [event["type"] for event in over_http]
    for event in events:
        validate(shared_data, event)
    assert not {"type", "stream_options"} & {*client.request.raw, *client.request.options}


def test_a_token_is_there_to_be_sent_while_the_model_waits():
    client = Client()
    client.send(input="hi")
    client.reply().add("one", 0)
    assert client.read()[-1]["delta"] == "one"
    assert client.session.next_deadline() == client.site.limits.ping_interval


def test_a_silent_model_gets_a_heartbeat_that_is_an_event_with_the_output_so_far(shared_data):
    client = Client()
    client.send(input="hi")
    reply = client.reply()
    client.now = 20
    assert [event["type"] for event in client.read()] == [
        "response.created",
        "response.in_progress",
    ]
    reply.add("one", 25)
    last = client.read()[-1]
    client.now = 44
    assert client.read() == []
    client.now = 45
    (heartbeat,) = client.read()
    validate(shared_data, heartbeat)
    assert heartbeat["type"] == "response.in_progress"
    assert heartbeat["sequence_number"] == last["sequence_number"] + 1
    assert heartbeat["response"]["output"][0]["content"][0]["text"] == "one"


def test_heartbeats_do_not_pile_up_for_a_client_that_is_not_reading():
    client = Client()
    client.send(input="hi")
    client.reply()
    for now in range(20, 200, 20):
        client.session.handle_timer(now)
    assert (client.session.next_deadline(), len(client.read())) == (None, 2)


def test_a_compaction_trigger_leaves_only_the_summary_to_continue_from():
    client = Client()
    first = client.turn(input="one", store=False)
    trigger = [{"type": "compaction_trigger"}]
    client.turn(
        input="two",
        previous_response_id=client.turn(input=trigger, store=False, previous_response_id=first),
    )
    summary, last = client.request.conversation
    assert (summary.text[-4:], last.text) == ("\n\nok", "two")


def test_requests_and_their_refusals_wait_their_turn():
    client = Client()
    for text in ("one", 2, "three"):
        client.send(input=text)
    assert client.answer("ok")[-1]["type"] == "response.completed"
    assert [event["error"]["param"] for event in client.read()] == ["input"]
    assert client.reply().request.message.text == "three"


def test_a_client_that_does_not_read_gets_no_further_response():
    client = Client()
    client.send(input="one")
    client.send(input="two")
    client.reply().finish(0)
    client.settle()
    assert client.session.events() == []
    client.read()
    assert client.reply().request.message.text == "two"


def test_the_latest_response_can_be_continued_on_its_connection_alone_though_not_stored():
    client = Client()
    first = client.turn(input="one", store=False)
    assert not Client(client.site).knows(first)
    assert fetch(client.site, "GET", f"/v1/responses/{first}")[0] == 404
    client.turn(input="two", store=False, previous_response_id=first)
    assert [item.text for item in client.request.conversation] == ["one", "ok", "two"]
    assert not client.knows(first)


def test_a_stored_response_that_continues_an_unstored_one_does_not_expose_it():
    client = Client()
    first = client.turn(store=False)
    second = client.turn(previous_response_id=first)
    assert [Client(client.site).knows(id) for id in (first, second)] == [False, True]


def test_stored_responses_are_shared_with_http_and_private_to_their_user():
    client = Client()
    over_http = Call({"input": "hi"}, client.site).answer("ok").json["id"]
    latest = client.turn(previous_response_id=over_http)
    assert not Client(client.site, "bob").knows(latest)
    assert fetch(client.site, "DELETE", f"/v1/responses/{latest}")[0] == 200
    assert not client.knows(latest)


def test_an_incomplete_response_can_be_continued():
    client = Client()
    client.send(input="hi", store=False)
    assert client.knows(client.answer("half", Finish("length"))[-1]["response"]["id"])


@pytest.mark.parametrize("by_the_model", [False, True])
def test_a_continuation_that_fails_forgets_the_id(by_the_model):
    client = Client()
    latest = client.turn(store=False)
    client.send(previous_response_id=latest, input="more" if by_the_model else 7)
    if by_the_model:
        client.reply().fail("no", 0)
    client.read()
    assert not client.knows(latest)


def test_another_requests_failure_does_not():
    client = Client()
    latest = client.turn(store=False)
    client.refusal(input=7)
    assert client.knows(latest)


def test_a_conversation_too_large_to_keep_is_not_remembered():
    client = Client(max_stored_size=10_000)
    assert not client.knows(client.turn(input="a" * 10_000, store=False))


@pytest.mark.parametrize("input", [None, [], [{"role": "developer", "content": "be brief"}]])
def test_generate_false_runs_no_model_and_gives_an_id_to_continue_from(shared_data, input):
    client = Client()
    client.send(input=input, generate=False, store=False)
    last = client.read()[-1]
    validate(shared_data, last)
    assert (last["type"], last["response"]["output"]) == ("response.completed", [])
    assert client.session.events() == []
    client.turn(previous_response_id=last["response"]["id"])
    assert len(client.request.conversation) == len(input or ()) + 1


def test_generate_false_does_not_slip_an_item_past_a_model_that_cannot_read_it():
    client = Client()
    client.send(input=[{"type": "vendor:new"}], generate=False)
    client.send(input="hi", previous_response_id=client.read()[-1]["response"]["id"])
    assert client.answer("ok")[-1]["error"]["param"] == "previous_response_id"


@pytest.mark.parametrize(
    ("fields", "code", "param"),
    [
        ({"previous_response_id": "resp_0"}, "previous_response_not_found", "previous_response_id"),
        ({"background": True}, "unsupported_parameter", "background"),
        ({"stream_id": "lane"}, "unsupported_parameter", "stream_id"),
        ({"type": "response.steer"}, "unsupported_value", "type"),
        ({"type": "input_audio_buffer.append"}, "unsupported_value", "type"),
        ({"type": None}, "missing_required_parameter", "type"),
        ({"generate": "no"}, "invalid_type", "generate"),
        ({"input": []}, "invalid_value", "input"),
    ],
)
def test_a_refusal_is_one_message_and_leaves_the_connection_usable(
    shared_data, fields, code, param
):
    client = Client()
    event = client.refusal(**{"input": "hi", **fields})
    validate_as(shared_data, "WebSocketErrorEvent", event)
    assert (event["status"], event["error"]["code"], event["error"]["param"]) == (400, code, param)
    assert client.turn()


@pytest.mark.parametrize("message", ["", "{", "[]", b'{"type":"response.create","input":"hi"}'])
def test_so_does_a_message_that_is_no_json_object(message):
    client = Client()
    client.session.receive_message(message, 0)
    assert client.read()[0]["error"]["code"] == "invalid_json"
    assert client.turn()


def test_a_models_refusal_keeps_its_status_and_its_hint(shared_data):
    client = Client()
    client.send(input="hi")
    client.reply().fail(ModelError("later", status=429, code="rate_limit", retry_after=2), 0)
    (event,) = client.read()
    validate_as(shared_data, "WebSocketErrorEvent", event)
    assert (event["status"], event["headers"]["retry-after"]) == (429, "2")
    assert event["headers"].pop("x-request-id").startswith("req_")
    assert event["error"]["headers"] == event["headers"]
    assert client.turn()


@pytest.mark.parametrize("kind", ["response.create", "content_part_buffer.create"])
def test_a_refusal_echoes_the_stream_id_of_its_own_request(kind):
    client = Client()
    assert client.refusal(type=kind, input="hi", stream_id="side")["stream_id"] == "side"
    client.session.receive_message("{", 0)
    assert "stream_id" not in client.read()[0]


def test_a_failure_in_mid_stream_is_one_message_and_ends_that_response_only(shared_data):
    client = Client()
    client.send(input="hi")
    reply = client.reply()
    reply.add("one", 0)
    reply.fail(ModelError("no more", code="spent", param="input", type="quota"), 0)
    events = client.read()
    assert [event["type"] for event in events[-2:]] == [
        "response.output_item.done",
        "response.failed",
    ]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    detail = {"message": "no more", "code": "spent", "param": "input", "type": "quota"}
    assert events[-1]["response"]["error"] == detail
    validate(shared_data, events[-1])
    assert client.turn()


def test_after_an_hour_the_response_in_hand_is_finished_and_the_client_told_to_reconnect():
    client = Client()
    assert client.session.next_deadline() == 3600
    client.send(input="one")
    client.send(input="two")
    client.now = 3600
    client.session.handle_timer(3600)
    *_, last, error = client.answer("ok")
    assert last["type"] == "response.completed"
    assert (error["status"], error["error"]["code"]) == (400, "websocket_connection_limit_reached")
    assert (client.session.close_code, client.session.next_deadline()) == (1000, None)


def test_a_draining_server_finishes_the_response_in_hand():
    client = Client()
    client.send(input="one")
    client.session.drain(0)
    assert client.session.close_code is None
    assert client.answer("ok")[-1]["type"] == "response.completed"
    assert client.session.close_code == 1001


def test_a_client_that_leaves_stops_its_model_and_holds_nothing():
    client = Client()
    client.send(input="two", previous_response_id=client.turn(store=False))
    client.send(input="three")
    reply = client.reply()
    client.session.receive_close(0)
    client.send(input="late")
    assert (reply.active, client.read(), client.site.budget.held()) == (False, [], 0)


@pytest.mark.parametrize(
    ("limits", "status"),
    [
        ({"max_body_size": 100_000}, 413),
        ({"max_message_size": 90_000}, 413),
        ({"max_user_memory": 100_000}, 503),
    ],
)
def test_waiting_requests_are_bounded_in_size(limits, status):
    client = Client(**limits)
    for text in ("one", "a" * 20_000, "a" * 90_000):
        client.send(input=text)
    for _ in range(2):
        assert client.answer("ok")[-1]["type"] == "response.completed"
    (event,) = client.read()
    assert (event["status"], event["error"]["code"]) == (status, *limits)
    assert client.turn()


def test_and_in_number():
    client = Client(max_unread_replies=3)
    for _ in range(5):
        assert client.session.close_code is None
        client.send(input="hi")
    assert client.session.close_code == 1008


def test_a_refusal_is_recorded():
    records = []
    client = Client(Site(lambda key: "ann", lambda: 0, on_record=records.append))
    client.refusal(input=7, client_metadata={"ws_request_header_x_request_id": "mine"})
    assert records == [AccessRecord("refusal", "ann", "invalid_type", request_id="mine")]


def test_a_large_request_is_read_in_slices():
    client = Client()
    client.send(input=[{"role": "user", "content": "a"}] * 5000)
    assert (client.session.events(), client.session.next_deadline()) == ([], 0)
    assert len(client.reply().request.conversation) == 5000


@pytest.mark.parametrize("own", [{}, {"mine": "kept"}])
@pytest.mark.parametrize("given", ["mine", "a\r\nb", 7])
def test_a_valid_id_is_taken_from_the_metadata_and_any_other_is_replaced(own, given):
    client = Client()
    client.send(input="hi", client_metadata={"ws_request_header_x_request_id": given, **own})
    request_id = client.answer("ok")[0]["headers"]["x-request-id"]
    assert request_id == "mine" if given == "mine" else request_id.startswith("req_")
    assert client.request.request_id == request_id
    assert client.request.raw.get("client_metadata") == (own or None)
