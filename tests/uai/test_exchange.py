import itertools

import attrs
import pytest
from jwcrypto import jwk

from jac_proto import uai
from jac_proto.errors import LocalProtocolError
from jac_proto.limits import Limits
from tests.uai.support import ALPHA, BETA, NOW, SAMPLES, changed, request, resealed

HOUR = 3600
GAMMA = uai.Author(uai.Party("agent", "gamma"))
REPLIES = {
    "ack": lambda last: BETA.acknowledge(last, NOW),
    "accept": lambda last: BETA.accept(last, NOW),
    "reject": lambda last: BETA.reject(last, "not today", NOW),
    "running": lambda last: BETA.status(last, "running", NOW),
    "completed": lambda last: BETA.status(last, "completed", NOW),
    "failed": lambda last: BETA.status(last, "failed", NOW),
    "cancelled": lambda last: BETA.status(last, "cancelled", NOW),
    "result": lambda last: BETA.result(last, {"age": 5}, NOW),
    "error": lambda last: BETA.error(last, "task_failed", "too dark", NOW),
    "statement": lambda last: BETA.reply(last, SAMPLES["capability"].body, NOW),
}
ENDINGS = {"result": "completed", "statement": "completed", "error": "failed"}
ASKED = {"accept": "accepted", "reject": "rejected", **ENDINGS}
TAKEN = {"running": "working", **{end: end for end in ("completed", "failed", "cancelled")}}
ALLOWED = {
    "": {"ack": "acknowledged", **ASKED},
    "ack": ASKED,
    "ack accept": TAKEN | ENDINGS,
    "accept running running": TAKEN | ENDINGS,
    "accept completed": {},
    "reject": {},
    "error": {},
}


class Pair:
    """Alpha has asked beta, and beta has made the `replies`."""

    def __init__(self, replies="", **options):
        self.alpha, self.beta = uai.Endpoint(ALPHA), uai.Endpoint(BETA)
        self.request = request(**options)
        self.asked = self.alpha.send(self.request, NOW)
        self.taken = self.beta.receive(uai.encode(self.request), NOW).exchange
        for name in replies.split():
            self.carry(REPLIES[name](self.taken.last))

    def carry(self, reply, now=NOW):
        assert self.beta.send(reply, now) is self.taken
        assert self.alpha.receive(uai.encode(reply, "cbor"), now).exchange is self.asked


def limited(**limits):
    return uai.Endpoint(attrs.evolve(BETA, limits=Limits(**limits)))


def why(refused):
    return refused.code, refused.issues[0].path


@pytest.mark.parametrize(("history", "name"), list(itertools.product(ALLOWED, REPLIES)))
def test_both_sides_take_just_the_replies_that_may_follow(history, name):
    pair = Pair(history)
    before, last = pair.asked.state, pair.taken.last
    reply = REPLIES[name](resealed(last, {"delivery.task_ref": last.delivery.task_ref or "t"}))
    if name not in ALLOWED[history]:
        assert pair.alpha.receive(reply, NOW).code in ("out_of_order", "not_found")
        with pytest.raises(LocalProtocolError, match="cannot be sent"):
            pair.beta.send(reply, NOW)
    else:
        pair.carry(reply)
        last = reply
    assert pair.asked.state == pair.taken.state == ALLOWED[history].get(name, before)
    assert pair.asked.last == pair.taken.last == last


def test_a_reply_may_skip_sequence_numbers_but_not_go_back():
    pair = Pair("accept")
    earlier = REPLIES["running"](pair.taken.last)
    pair.carry(REPLIES["running"](earlier))
    assert why(pair.alpha.receive(earlier, NOW)) == ("out_of_order", "$.conversation.sequence")


@pytest.mark.parametrize("field", ["conversation.conversation_id", "delivery.task_ref"])
def test_a_reply_for_another_conversation_or_task_is_refused(field):
    pair = Pair("accept")
    reply = resealed(REPLIES["running"](pair.taken.last), {field: "other"})
    assert why(pair.alpha.receive(reply, NOW)) == ("out_of_order", f"$.{field}")


def test_a_sync_request_cannot_become_a_task():
    pair = Pair(mode="sync")
    assert "only an async request" in str(pair.alpha.receive(BETA.accept(pair.request, NOW), NOW))


def test_two_of_our_tasks_cannot_share_a_reference():
    pair = Pair("accept")
    second = pair.beta.receive(request(), NOW).packet
    clash = resealed(BETA.accept(second, NOW), {"delivery.task_ref": pair.taken.task_ref})
    with pytest.raises(LocalProtocolError, match="another task"):
        pair.beta.send(clash, NOW)


def test_a_peers_task_cannot_take_the_place_of_ours():
    pair = Pair("accept")
    asked = request(BETA, ALPHA.party)
    pair.beta.send(asked, NOW)
    clash = resealed(ALPHA.accept(asked, NOW), {"delivery.task_ref": pair.taken.task_ref})
    pair.beta.receive(clash, NOW)
    assert pair.beta.receive(ALPHA.result(clash, {}, NOW), NOW).exchange.done
    assert pair.beta.task(pair.taken.task_ref, NOW) is pair.taken


def test_only_the_party_that_was_asked_may_answer():
    pair = Pair()
    assert pair.alpha.receive(GAMMA.result(pair.request, {}, NOW), NOW).code == "not_found"
    assert pair.alpha.receive(BETA.result(request(), {}, NOW), NOW).code == "not_found"
    assert pair.asked.state == "requested"


def test_a_packet_must_be_for_us_and_from_another():
    beta = uai.Endpoint(BETA)
    assert beta.receive(request(target=GAMMA.party), NOW).code == "wrong_target"
    assert beta.receive(request(BETA), NOW).code == "untrusted"
    with pytest.raises(LocalProtocolError, match="source"):
        beta.send(request(), NOW)


def test_a_statement_belongs_to_no_exchange():
    assert uai.Endpoint(BETA).send(SAMPLES["capability"], NOW) is None
    assert uai.Endpoint(ALPHA).receive(SAMPLES["capability"], NOW).exchange is None


def test_a_refused_packet_does_not_use_up_its_id():
    beta, asked = uai.Endpoint(BETA), request()
    assert beta.receive(changed(asked, {"body.intent": "delete"}), NOW).code == "invalid_packet"
    assert beta.receive(asked, NOW).packet == asked


def test_a_request_must_leave_sequence_numbers_for_its_replies():
    asked = resealed(request(), {"conversation.sequence": 2**53 - 1})
    assert uai.Endpoint(BETA).receive(asked, NOW).code == "out_of_order"


@pytest.mark.parametrize("history", ["", "result", "accept running"])
@pytest.mark.parametrize(("expires_in", "life"), [(60, 60), (None, HOUR), (9 * HOUR, HOUR)])
def test_a_replay_is_always_either_known_or_too_old(history, expires_in, life):
    pair = Pair(history, expires_in=expires_in)
    again = uai.encode(pair.request, "keyless")
    codes = [pair.beta.receive(again, NOW + wait).code for wait in (0, life - 1, life, 0)]
    assert codes == ["replayed", "replayed", "expired", "expired"]


def test_an_id_is_per_source_and_stays_taken_while_its_exchange_lives():
    pair = Pair("accept", expires_in=60)
    reused = {"message_id": pair.request.message_id}
    assert pair.beta.receive(resealed(request(), reused), NOW + 99).code == "replayed"
    assert pair.beta.receive(resealed(request(GAMMA), reused), NOW + 99).exchange


def test_a_packet_from_far_in_the_future_is_refused():
    assert uai.Endpoint(BETA).receive(request(now=NOW + HOUR), NOW).code == "expired"


def test_an_unanswered_request_expires_on_both_sides():
    pair = Pair(expires_in=60)
    assert pair.alpha.next_deadline() == NOW + 60
    pair.alpha.handle_timer(NOW + 59)
    assert not pair.asked.done
    late = BETA.result(pair.request, {}, NOW + 60)
    assert pair.alpha.receive(late, NOW + 60).code == "not_found"
    with pytest.raises(LocalProtocolError, match="no living request"):
        pair.beta.send(late, NOW + 60)
    assert pair.asked.state == pair.taken.state == "expired"
    assert pair.alpha.next_deadline() is None


def test_each_status_keeps_a_task_alive_and_its_outcome_stays_for_a_while():
    pair = Pair("accept", expires_in=60)
    for now, state in (NOW + 3000, "running"), (NOW + 6000, "completed"):
        pair.carry(BETA.status(pair.taken.last, state, now), now)
    assert pair.beta.task(pair.taken.task_ref, NOW + 5999 + HOUR) is pair.taken
    assert pair.beta.task(pair.taken.task_ref, NOW + 6000 + HOUR) is None
    assert pair.taken.state == "completed"


def test_a_full_window_refuses_by_name_forgets_nothing_and_still_lets_us_answer():
    beta, asked = limited(max_replay_entries=1), request(expires_in=60)
    exchange = beta.receive(asked, NOW).exchange
    refused = beta.receive(request(), NOW)
    assert (refused.code, "max_replay_entries" in str(refused)) == ("busy", True)
    assert beta.receive(asked, NOW).code == "replayed"
    assert beta.send(BETA.result(asked, {}, NOW), NOW) is exchange
    assert beta.receive(request(now=NOW + HOUR), NOW + HOUR).exchange


def test_open_exchanges_are_bounded_in_bytes_and_finished_ones_free_theirs():
    beta, bulk = limited(max_stored_size=15_000), {"text": "x" * 10_000}
    for _ in range(3):
        asked = beta.receive(request(parameters=bulk), NOW).packet
        assert "max_stored_size" in str(beta.receive(request(parameters=bulk), NOW))
        beta.send(BETA.result(asked, bulk, NOW), NOW)


def test_an_oversized_packet_is_too_large():
    assert limited(max_packet_size=100).receive(uai.encode(request()), NOW).code == "too_large"


def test_with_keys_only_packets_signed_by_their_source_are_taken():
    alpha, gamma = (uai.Key(jwk.JWK.generate(kty="EC", crv="P-256").export()) for _ in range(2))
    beta = uai.Endpoint(BETA, keys={"alpha": uai.Key(alpha.public_jwk())})
    asked, stranger = request(), request(GAMMA)
    assert beta.receive(b"{", NOW).code == "invalid_packet"
    assert beta.receive(asked, NOW).code == "untrusted"
    assert beta.receive(asked, NOW, uai.sign(asked, gamma)).code == "untrusted"
    assert beta.receive(stranger, NOW, uai.sign(stranger, gamma)).code == "untrusted"
    assert beta.receive(asked, NOW, uai.sign(asked, alpha)).report.level == "signed"


@pytest.mark.parametrize("value", [None, True, "alpha", {"kty": "EC"}])
def test_only_a_key_vouches_for_a_party(value):
    assert uai.Endpoint(BETA, keys={"alpha": value}).receive(request(), NOW).code == "untrusted"


def test_a_function_in_place_of_the_keys_is_refused_at_once():
    async def look_up(party):
        return None

    with pytest.raises(TypeError, match="mapping"):
        uai.Endpoint(BETA, keys=look_up)
