import attrs
import pytest

from jac_proto import uai
from jac_proto.errors import LocalProtocolError
from tests.uai.support import ALPHA, BETA, NOW, request


def test_a_request_gets_its_ids_times_and_flags():
    first, second = request(expires_in=60), request(mode="sync")
    assert first.message_id != second.message_id
    assert first.conversation.conversation_id != second.conversation.conversation_id
    assert first.provenance.issued_at == "2027-01-15T08:00:00Z"
    assert first.delivery == uai.Delivery(
        mode="async", expires_at="2027-01-15T08:01:00Z", reply_requested=True, ack_required=True
    )
    assert second.delivery.ack_required is False


def test_replies_keep_the_conversation_trace_task_and_link_to_the_request():
    asked = request()
    accepted = BETA.accept(asked, NOW)
    running = BETA.status(accepted, "running", NOW)
    done = BETA.result(running, {"name": "trilobite"}, NOW)
    chain = [asked, accepted, running, done]
    assert [packet.conversation.sequence for packet in chain] == [1, 2, 3, 4]
    assert len({(p.conversation.conversation_id, p.conversation.turn_id) for p in chain}) == 1
    traces, parents = zip(*(p.conversation.traceparent.split("-")[1:3] for p in chain), strict=True)
    assert (len(set(traces)), len(set(parents))) == (1, 4)
    assert (done.source, done.target) == (BETA.party, ALPHA.party)
    assert done.delivery.task_ref == accepted.delivery.task_ref is not None
    assert done.body.request_ref == asked.message_id
    assert done.provenance.lineage == [asked.message_id, running.message_id]


def test_a_request_after_a_packet_is_the_next_turn_of_its_conversation():
    last = BETA.result(request(), {}, NOW)
    again = request(after=last).conversation
    assert again.conversation_id == last.conversation.conversation_id
    assert again.turn_id != last.conversation.turn_id
    assert again.sequence == 3


def test_a_packet_does_not_change_with_the_values_that_it_was_built_from():
    parameters = {"tags": ["a"]}
    packet = request(parameters=parameters)
    parameters["tags"].append("b")
    assert packet.body.parameters == {"tags": ["a"]}


def test_an_invalid_packet_is_never_built():
    with pytest.raises(uai.InvalidPacket, match=r"parameters\.x.*NaN"):
        request(parameters={"x": float("nan")})
    with pytest.raises(uai.InvalidPacket, match="must name its task"):
        BETA.status(request(), "running", NOW)
    with pytest.raises(uai.InvalidPacket, match="and 1 more"):
        request(uai.Author(ALPHA.party, trust=uai.Trust("private-api")))


def test_an_unregistered_code_or_body_is_named():
    with pytest.raises(LocalProtocolError, match="there are invalid_packet"):
        BETA.error(request(), "oops", "it broke", NOW)
    with pytest.raises(LocalProtocolError, match="has a dict body"):
        ALPHA.packet(BETA.party, {}, NOW)


def test_an_async_source_of_random_bytes_is_refused_at_once():
    async def random(size):
        return bytes(size)

    with pytest.raises(TypeError, match="not async"):
        attrs.evolve(ALPHA, random=random)


@pytest.mark.parametrize("value", [b"", b"x", 0.5, None])
def test_too_few_random_bytes_make_no_guessable_task(value):
    with pytest.raises(LocalProtocolError, match="must return 16 bytes"):
        attrs.evolve(BETA, random=lambda size: value).accept(request(), NOW)
