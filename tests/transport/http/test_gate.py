"""Keys, origins and the budget at the door, in the core's machines."""

import json

import pytest

from jac_proto import HandshakeError, Keys, Limits, LocalProtocolError, ServerConnection
from jac_proto._support.budget import Budget
from jac_proto._transport.http.admission import KeyLookup
from jac_proto.limits import KIB
from jac_proto.responses.server import Site
from tests.transport.http.test_server import HEALTH, PLAIN, answer, parse, post, sent

KEYS = Keys({"ann": "key-ann", "bob": ["key-bob", "key-bob-2"]})
PAGE = b"Origin: https://app.example\r\n"
ASKS = b"Access-Control-Request-Method: POST\r\nAccess-Control-Request-Headers: x-a,b\r\n"


def upgrade(protocols=b"jac.v1, bearer.key-ann", more=b""):
    return (
        b"GET /jac/v1/session HTTP/1.1\r\nHost: h:1\r\nUpgrade: websocket\r\n"
        b"Connection: Upgrade\r\nSec-WebSocket-Version: 13\r\n"
        b"Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n"
        b"Sec-WebSocket-Protocol: %b\r\n%b\r\n" % (protocols, more)
    )


def visit(data, keys=KEYS, **options):
    http = Site(keys, lambda: 0, **options).connection(0)
    http.receive_data(data, 0)
    return http


def refusal(http):
    status, _, body = parse(sent(http))
    assert http.events() == []
    return status, json.loads(body)["error"]["code"]


async def someone(key=None):
    return "ann"


WRONG = [True, False, "", 0, 1, b"ann", ["ann"], {"name": "ann"}, object()]


@pytest.mark.parametrize("keys", [someone, *[lambda key, v=value: v for value in WRONG]])
def test_only_a_name_lets_anyone_in(keys):
    assert refusal(visit(post(), keys)) == (401, "invalid_api_key")
    assert refusal(visit(upgrade(), keys)) == (401, "invalid_api_key")
    connection = ServerConnection(keys, 0)
    connection.receive_data(upgrade(more=b"Authorization: Bearer key-ann\r\n"), 0)
    assert connection.data_to_send().startswith(b"HTTP/1.1 401 ")
    assert isinstance(connection.closed.cause, HandshakeError)


def test_a_user_may_have_several_keys():
    assert [KEYS(key) for key in ("key-bob", "key-bob-2", "k", "key-ann")] == ["bob"] * 2 + [
        None,
        "ann",
    ]


@pytest.mark.parametrize(
    "keys",
    [{"": "k"}, {1: "k"}, {"a": None}, {"a": b"k"}, {"a": ["k", ""]}, {"a": "k", "b": ["k"]}],
)
def test_keys_that_name_nobody_or_two_users_are_refused(keys):
    with pytest.raises(LocalProtocolError):
        Keys(keys)


def waiting(data, **options):
    http = visit(data, lambda key: KeyLookup(someone(), key), **options)
    assert (http.state, sent(http), http.events()) == ("key", b"", [])
    return http


@pytest.mark.parametrize("cut", [0, 5, len(PLAIN)])
def test_a_request_waits_for_its_lookup_and_loses_nothing(cut):
    whole = post()
    http = waiting(whole[: len(whole) - cut])
    http.receive_data(whole[len(whole) - cut :] + HEALTH, 1)
    lookup, http.lookup = http.lookup, None
    lookup.result.close()
    assert lookup.key == "key-ann" and "key-ann" not in repr(lookup)
    http.key_checked("bob", 2)
    assert (http.client.user, answer(http)[0]) == ("bob", 200)
    http.handle_timer(2)
    assert parse(sent(http))[2] == b'{"status":"ok"}'


def test_an_upgrade_keeps_the_frames_that_came_during_its_lookup():
    http = waiting(upgrade())
    http.receive_data(b"\x81\x80", 1)
    http.lookup.result.close()
    http.key_checked("ann", 1)
    assert [event.data for event in http.events()] == [upgrade() + b"\x81\x80"]


def test_a_lookup_has_only_what_is_left_of_the_heads_time():
    http = visit(post()[:9], lambda key: KeyLookup(someone(), key))
    http.receive_data(post()[9:], 7)
    assert http.next_deadline() == 10
    http.lookup.result.close()
    http.handle_timer(10)
    http.key_checked("ann", 10)
    assert refusal(http) == (503, "head_timeout")


def test_a_lookup_that_nobody_took_is_closed_with_its_connection():
    http = waiting(post())
    lookup = http.lookup
    http.receive_eof(0)
    assert (http.lookup, lookup.result.cr_frame) == (None, None)


@pytest.mark.parametrize("protocols", [b"jac.v1, bearer.key-ann", b"bearer.key-ann,jac.v1"])
def test_a_key_may_come_as_a_subprotocol_and_is_not_echoed(protocols):
    connection = ServerConnection(KEYS, 0)
    connection.receive_data(upgrade(protocols), 0)
    head = connection.data_to_send()
    assert connection.user == "ann"
    assert b"Sec-WebSocket-Protocol: jac.v1\r\n" in head and b"key-ann" not in head


@pytest.mark.parametrize(
    "request_",
    [
        upgrade(b"jac.v1, bearer.wrong"),
        upgrade(b"jac.v1, bearer."),
        upgrade(b"jac.v1, bearer.key-ann, bearer.key-bob"),
        upgrade(more=b"Authorization: Bearer wrong\r\n"),
    ],
)
def test_a_wrong_or_doubled_subprotocol_key_is_refused(request_):
    assert refusal(visit(request_)) == (401, "invalid_api_key")


@pytest.mark.parametrize(
    ("origins", "more", "let_in"),
    [
        ([], PAGE, False),
        (["https://app.example:8443", "http://app.example"], PAGE, False),
        (["https://app.example"], b"Origin: null\r\n", False),
        (["https://App.example:443/"], PAGE, True),
        (["*"], PAGE, True),
        ([], b"Origin: http://h:1\r\n", True),
        ([], PAGE + b"Authorization: Bearer key-ann\r\n", True),
    ],
)
def test_a_page_opens_a_websocket_only_from_our_origin_or_a_listed_one(origins, more, let_in):
    http = visit(upgrade(more=more), origins=origins)
    assert http.state == "upgraded" if let_in else refusal(http) == (403, "origin_not_allowed")


def test_a_listed_page_may_call_and_can_read_answers_and_refusals():
    def headers(http):
        return parse(sent(http))[1]

    listed = {"origins": ["https://app.example"]}
    asked = headers(
        visit(b"OPTIONS /v1/responses HTTP/1.1\r\nHost: h\r\n%b\r\n" % (PAGE + ASKS), **listed)
    )
    assert asked[b"access-control-allow-headers"] == b"x-a,b"
    answered = answer(visit(post(more=PAGE), **listed))[1]
    refused = headers(visit(post(more=PAGE), lambda key: None, **listed))
    for fields in (asked, answered, refused):
        assert fields[b"access-control-allow-origin"] == b"https://app.example"
        assert fields[b"vary"] == b"Origin" and b"access-control-allow-credentials" not in fields


@pytest.mark.parametrize("origins", [[], ["https://app.example.org"]])
def test_any_other_page_may_not(origins):
    ask = b"OPTIONS /v1/responses HTTP/1.1\r\nHost: h\r\n%b\r\n" % (PAGE + ASKS)
    status, asked, body = parse(sent(visit(ask, origins=origins)))
    assert (status, json.loads(body)["error"]["code"]) == (403, "origin_not_allowed")
    answered = answer(visit(post(more=PAGE), origins=origins))[1]
    assert not [name for name in asked | answered if name.startswith(b"access-control")]


@pytest.mark.parametrize("origin", ["app.example", "https://a/page", "https://*.a", "null", ""])
def test_what_is_no_origin_is_refused_at_set_up(origin):
    with pytest.raises(LocalProtocolError, match="not an origin"):
        Site(KEYS, lambda: 0, origins=[origin])


def test_open_connections_count_against_their_user_until_they_close():
    budget, records = Budget(Limits(max_user_memory=50 * KIB)), []
    options = {"budget": budget, "on_record": records.append}
    models = post(b"").replace(b"POST /v1/responses", b"GET /v1/models")
    first, second = visit(models, **options), visit(upgrade(), **options)
    for data in (models, upgrade()):
        status, headers, _ = parse(sent(visit(data, **options)))
        assert (status, headers[b"retry-after"]) == (503, b"1")
    assert visit(upgrade(b"bearer.key-bob"), **options).state == "upgraded"
    assert [(each.user, each.outcome) for each in records] == [("ann", "max_user_memory")] * 2
    second.client.leave()
    sent(first)
    first.receive_data(models, 0)
    assert parse(sent(first))[0] == 200
    first.receive_eof(0)
    first.client.unsent(100)
    assert budget.held("ann") == 0


def test_unsent_output_may_go_a_little_past_the_share_and_no_further():
    records = []
    guest = visit(
        upgrade(), limits=Limits(max_user_memory=100 * KIB), on_record=records.append
    ).client
    assert (guest.unsent(100 * KIB), guest.unsent(110 * KIB)) == (True, False)
    assert [(each.user, each.outcome) for each in records] == [("ann", "max_user_memory")]


@pytest.mark.parametrize(
    ("data", "user", "outcome"),
    [
        (post().replace(b"key-ann", b"wrong"), None, "invalid_api_key"),
        (upgrade(b"bearer.wrong"), None, "invalid_api_key"),
        (upgrade(more=PAGE), "ann", "origin_not_allowed"),
        (b"nonsense\r\n\r\n", None, "bad_http"),
        (post().replace(b"/responses", b"/other"), "ann", "not_found"),
        (post(b"{"), "ann", "invalid_json"),
    ],
)
def test_each_refusal_has_one_record(data, user, outcome):
    records = []
    sent(visit(data, on_record=records.append))
    assert [(each.kind, each.user, each.outcome) for each in records] == [
        ("refusal", user, outcome)
    ]
