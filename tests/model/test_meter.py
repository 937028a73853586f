"""What an access record says of a reply. Each rule is the same over JAC and over Responses."""

import gc
import json
import weakref

import pytest

from jac_proto import ConnectionLost, Image, ModelError, estimate_usage
from jac_proto.model import Message, ModelRequest, Thinking, ToolCall, ToolResult, Usage
from jac_proto.model.meter import RunningSize
from tests.gateway.support import yielded
from tests.responses.server.workers import Cluster
from tests.responses.support import USAGE, completed, delta, event, said
from tests.session.peers import RawClient

QUESTION = "q" * 400
CREATED = event("created", response={"id": "r", "model": "theirs-2027"})


class OverJac:
    def __init__(self, model=None):
        self.records = []
        self.peer = RawClient(on_record=self.records.append, model_names=["echo"])
        self.reply = self.peer.declare(model=model).ask(QUESTION)

    def id(self):
        return self.peer.ready["session_id"]

    def interrupt(self, outcome):
        if outcome == "cancelled":
            self.peer.send("turn.cancel")
        elif outcome == "disconnected":
            self.peer.ours.receive_close(ConnectionLost("gone"), 0)
        else:
            self.peer.ours.shut_down(0, wait=False)


class OverResponses:
    def __init__(self, model=None):
        worker = Cluster(None).worker()
        self.records, self.session = worker.records, worker.session()
        request = {"type": "response.create", "input": QUESTION, "model": model}
        self.session.receive_message(json.dumps(request), 0)
        (self.reply,) = self.session.events()

    def id(self):
        return json.loads(self.session.messages_to_send()[0])["response"]["id"]

    def interrupt(self, outcome):
        if outcome == "shutdown":
            self.session.shut_down(0)
        else:
            self.session.receive_close(0, lost=outcome == "disconnected")


@pytest.fixture(params=[OverJac, OverResponses])
def protocol(request):
    return request.param


def record_of(client, *outputs, end="completed"):
    for output in outputs:
        client.reply.add(output, 0)
    if end == "completed":
        client.reply.finish(0)
    elif end == "failed":
        client.reply.fail(ModelError("no", code=end), 0)
    else:
        client.interrupt(end)
    (record,) = client.records
    assert record.outcome == end
    return record


def tokens(record):
    return record.input_tokens, record.output_tokens, record.estimated


def test_a_record_has_the_reported_tokens_and_an_id(protocol):
    record = record_of(client := protocol(), "ok", Usage(10, 5, 1, 7), Usage(1, 1, 0, 1))
    assert (tokens(record), record.cached_tokens, record.id) == ((11, 6, False), 8, client.id())


@pytest.mark.parametrize("asked", [None, "echo", "made-up"])
def test_a_record_names_the_servers_model_whatever_the_client_has_typed(protocol, asked):
    assert record_of(protocol(asked), "ok").model == "echo"


def test_a_gateways_record_has_the_upstreams_model_and_cached_tokens(protocol):
    usage = USAGE | {"input_tokens_details": {"cached_tokens": 8}}
    outputs, _ = yielded(CREATED, delta("ok"), completed(said("ok"), usage=usage))
    record = record_of(protocol("echo"), *outputs)
    assert (record.model, record.cached_tokens) == ("theirs-2027", 8)
    assert tokens(record) == (12, 356, False)


@pytest.mark.parametrize("end", ["cancelled", "disconnected", "shutdown", "failed", "completed"])
@pytest.mark.parametrize("gateway", [False, True], ids=["plain", "gateway"])
def test_a_reply_that_ends_after_95_tokens_and_before_its_usage_is_estimated(
    protocol, gateway, end
):
    outputs = yielded(CREATED, *[delta("four")] * 95)[0] if gateway else ["four"] * 95
    record = record_of(protocol(), *outputs, end=end)
    assert tokens(record) == (100, 95, True)
    assert record.model == ("theirs-2027" if gateway else "echo")


def test_thinking_and_calls_count_although_the_client_has_seen_neither(protocol):
    outputs = Thinking("化石" * 10), ToolCall("digs", {"at": "abc"})
    assert tokens(record_of(protocol(), *outputs, end="cancelled")) == (100, 15 + 4, True)


def test_a_reply_that_has_reported_only_its_input_has_its_output_estimated(protocol):
    record = record_of(protocol(), Usage(7), "four" * 95, end="disconnected")
    assert tokens(record) == (7, 95, True)


def test_usage_that_has_come_is_not_estimated_again(protocol):
    assert tokens(record_of(protocol(), "four", Usage(7, 3), end="cancelled")) == (7, 3, False)


@pytest.mark.parametrize(
    ("end", "cost"), [("failed", (0, 0, False)), ("cancelled", (100, 0, True))]
)
def test_a_reply_with_no_output_costs_its_input_only_if_it_was_interrupted(protocol, end, cost):
    assert tokens(record_of(protocol(), end=end)) == cost


def test_a_turn_adds_up_its_rounds_whether_reported_or_estimated():
    peer = (client := OverJac()).peer
    peer.model(client.reply, ToolCall("digs", {"at": "abc"}, "a"), Usage(90, 9))
    peer.send("tool.output", call_id="a", output="r" * 40)
    peer.model(peer.reply(), ToolCall("digs", {"at": "abc"}, "b"))
    peer.send("tool.output", call_id="b", output="r" * 40)
    client.reply = peer.reply()
    assert tokens(record_of(client, "four", end="cancelled")) == (90 + 114 + 128, 9 + 4 + 1, True)


def test_each_turn_is_estimated_by_the_conversation_as_it_then_is():
    peer = RawClient(on_record=(records := []).append).declare()

    def answer(question):
        reply = peer.ask(question)
        peer.model(reply, "four")
        assert records[-1].input_tokens == estimate_usage(reply.request).input_tokens

    answer(QUESTION)
    answer("and then?")
    (rejected := peer.ask(QUESTION)).add("four", 0)
    rejected.fail(ModelError("too long", status=400), 0)
    peer.read()
    answer("and now?")
    peer.send("session.compact")
    peer.model(peer.reply(), "a summary")
    answer("and last?")


def test_a_running_size_notices_a_change_before_the_last_item():
    size, last = RunningSize(), Message("user", ("four",))
    assert size.measure((Message("user", ("a",)), last)) == 5
    assert size.measure((Message("user", ("abc",)), last)) == 7


@pytest.mark.parametrize("removal", ["compaction", "rejection"])
def test_an_estimate_does_not_keep_a_removed_message_in_memory(removal):
    peer = RawClient().declare()
    reply = peer.ask(QUESTION)
    question = weakref.ref(reply.request.message)
    reply.add("four", 0)
    if removal == "rejection":
        reply.fail(ModelError("too long", status=400), 0)
    else:
        reply.finish(0)
        peer.send("session.compact")
        peer.model(peer.reply(), "a summary")
    del reply
    peer.read()
    peer.ask("next")  # A session refers to its latest turn.
    gc.collect()
    assert question() is None


def test_a_detached_session_is_recorded_by_what_ends_it():
    for outcome in ("disconnected", "shutdown"):
        records = []
        peer = RawClient(on_record=records.append, resumable=True)
        peer.declare(client_caps=["session.resume"]).send("user.message", content="hi")
        peer.reply().add("four", 0)
        peer.ours.receive_close(ConnectionLost("gone"), 0)
        assert records == []
        peer.wait(61) if outcome == "disconnected" else peer.ours.shut_down(0)
        assert [(each.outcome, each.output_tokens) for each in records] == [(outcome, 1)]


def test_a_compaction_is_estimated_by_its_summary_over_both_protocols():
    peer = RawClient(on_record=(records := []).append).declare()
    peer.model(peer.ask(QUESTION), "ok")
    peer.send("session.compact")
    peer.model(peer.reply(), "four" * 20)
    worker = Cluster(None).worker()
    worker.send("POST", "/compact", {"model": "m", "input": QUESTION}).answer("four" * 20)
    for record in (records[-1], *worker.records):
        assert (record.input_tokens > 100, *tokens(record)[1:]) == (True, 20, True)


def test_an_http_client_that_leaves_is_disconnected_and_is_sent_no_estimate():
    worker = Cluster(None).worker()
    worker.post(input=QUESTION, stream=True).add(*["four"] * 95).exchange.abandon()
    assert worker.post(input=QUESTION).answer("four").json["usage"]["total_tokens"] == 0
    assert [(each.outcome, *tokens(each)) for each in worker.records] == [
        ("disconnected", 100, 95, True),
        ("completed", 100, 1, True),
    ]


def test_an_estimate_counts_bytes_and_takes_an_attachment_for_a_thousand_tokens():
    image = Image(b"a", "image/png")
    conversation = Message("user", ("化石" * 2, image)), ToolResult("c", "four", False, (image,))
    request = ModelRequest(user="ann", conversation=conversation, instructions="four")
    assert estimate_usage(request, "five!") == Usage(3 + 1 + 1 + 2000, 2)
