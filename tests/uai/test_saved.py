import json
from pathlib import Path

import attrs
import pytest

from jac_proto import uai
from jac_proto.limits import Limits
from tests.uai.support import ALPHA, BETA, NOW, request, with_checksum
from tests.uai.test_exchange import ALLOWED, HOUR, REPLIES, Pair

VERSION_1 = Path(__file__).with_name("version-1.state.json").read_bytes()


def restarted(endpoint, **limits):
    author = attrs.evolve(endpoint.author, limits=Limits(**limits))
    return uai.Endpoint(author, saved=endpoint.save())


def test_state_saved_in_version_1_opens_whole():
    beta = uai.Endpoint(BETA, saved=VERSION_1)
    (task,) = beta.unfinished(NOW)
    assert (task.state, task.last.body.progress, task.requester) == ("working", 40, "ann")
    assert (task.request.body.subject, beta.task(task.task_ref, NOW)) == ("三叶虫", task)
    assert uai.validate(task.last, NOW).valid
    assert beta.receive(task.request, NOW, requester="ann").acceptance.body.status == "accepted"
    assert beta.next_deadline() == NOW + 60


@pytest.mark.parametrize("history", ALLOWED)
def test_both_sides_go_on_after_a_restart_and_refuse_a_replay(history):
    pair = Pair(history)
    alpha, beta = restarted(pair.alpha), restarted(pair.beta)
    assert (alpha.save(), beta.save()) == (pair.alpha.save(), pair.beta.save())
    assert beta.receive(pair.request, NOW).code == "replayed"
    for side in alpha, beta:
        expected = [] if pair.taken.done else [attrs.asdict(pair.taken)]
        assert list(map(attrs.asdict, side.unfinished(NOW))) == expected
    if not pair.taken.done:
        result = REPLIES["result"](pair.taken.last)
        assert beta.send(result, NOW).state == alpha.receive(result, NOW).exchange.state
    if pair.taken.task_ref:
        assert beta.task(pair.taken.task_ref, NOW + HOUR - 1).state == "completed"
        assert beta.task(pair.taken.task_ref, NOW + HOUR) is None


def test_an_endpoint_that_has_seen_nothing_can_be_saved():
    assert restarted(uai.Endpoint(BETA)).receive(request(), NOW).exchange


def test_a_clock_set_back_across_a_restart_revives_nothing():
    pair = Pair(expires_in=60)
    pair.beta.handle_timer(NOW + 60)
    assert restarted(pair.beta).receive(pair.request, NOW).code == "expired"


@pytest.mark.parametrize(("saved_at", "code"), [(NOW, "replayed"), (NOW + HOUR, "expired")])
def test_a_longer_lifetime_after_a_restart_revives_nothing(saved_at, code):
    pair = Pair("result")
    pair.beta.handle_timer(saved_at)
    beta = restarted(restarted(pair.beta, stored_lifetime=9 * HOUR), stored_lifetime=9 * HOUR)
    assert beta.receive(pair.request, NOW + 2 * HOUR).code == code


def test_restored_exchanges_count_against_the_limit_until_they_end():
    bulk = {"text": "x" * 10_000}
    beta = restarted(Pair("accept running", parameters=bulk).beta, max_stored_size=20_000)
    assert beta.receive(request(parameters=bulk), NOW).code == "busy"
    assert beta.receive(request(now=NOW + HOUR, parameters=bulk), NOW + HOUR).exchange


def test_a_packet_that_is_longer_as_we_write_it_still_opens():
    data = uai.encode(request(parameters={"n": [1e15] * 9})).replace(b"1000000000000000.0", b"1e15")
    beta = uai.Endpoint(attrs.evolve(BETA, limits=Limits(max_packet_size=len(data))))
    packet = beta.receive(data, NOW).packet
    assert uai.Endpoint(beta.author, saved=beta.save()).exchange(packet, NOW)


def test_every_cut_and_every_changed_byte_is_refused():
    for at in range(len(VERSION_1)):
        flipped = VERSION_1[:at] + bytes([VERSION_1[at] ^ 1]) + VERSION_1[at + 1 :]
        for data in VERSION_1[:at], flipped:
            with pytest.raises(uai.InvalidState):
                uai.Endpoint(BETA, saved=data)


@pytest.mark.parametrize(
    "data", [b"", b"{}", b"null", bytes(4096), b'{"a":' + b"[" * 10**5], ids=len
)
def test_what_is_no_state_is_never_taken_for_an_empty_one(data):
    with pytest.raises(uai.InvalidState, match="damaged"):
        uai.Endpoint(BETA, saved=data)


def test_a_later_version_and_another_party_are_named():
    with pytest.raises(uai.InvalidState, match="version 2"):
        uai.Endpoint(BETA, saved=b'{"version":2,"anything":[]}')
    with pytest.raises(uai.InvalidState, match='party "beta"'):
        uai.Endpoint(ALPHA, saved=VERSION_1)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda state, packets: state["seen"].append(state["seen"][0]), "a packet twice"),
        (lambda state, packets: state["seen"].clear(), "no latest packet"),
        (lambda state, packets: state["exchanges"].append(state["exchanges"][0]), "of its own"),
        (lambda state, packets: packets.pop(0), "no request"),
        (lambda state, packets: packets.pop(1), "out of order"),
        (lambda state, packets: packets[2].update(profile="acme.v1"), "is not registered"),
    ],
)
def test_state_that_makes_no_sense_is_refused_whatever_its_checksum(spoil, words):
    state = json.loads(VERSION_1)["state"]
    spoil(state, state["exchanges"][0]["packets"])
    with pytest.raises(uai.InvalidState, match=words):
        uai.Endpoint(BETA, saved=with_checksum(json.dumps(state).encode()))
