"""A model sees the headers of the upgrade request, and never the client's key."""

from jac_proto import ClientConnection, Recorder, ServerConnection, ServerSession, ToolCall
from jac_proto._support.budget import Budget
from jac_proto.responses.server import Site
from jac_proto.testing import Pair, replay, script
from tests.session.peers import KEY, RawClient

BEARER = b"authorization", f"Bearer {KEY}".encode()


def seen(*headers, **options):
    raw = RawClient(**options)
    raw.ours.set_headers(headers)
    return raw.declare().ask().request


def test_every_request_of_a_session_has_them():
    raw = RawClient()
    raw.ours.set_headers([(b"session-id", b"s 1"), (b"x-tag", b"a"), (b"x-tag", b"b")])
    raw.declare().model(first := raw.ask(), ToolCall("dig", {}, "c"))
    raw.send("tool.output", call_id="c", output="")
    raw.model(second := raw.reply())
    headers = [reply.request.headers for reply in (first, second, raw.ask())]
    assert headers == [{"session-id": "s 1", "x-tag": "a, b"}] * 3


def test_those_that_only_open_the_websocket_are_left_out():
    pair = Pair(script("ok"))
    pair.ask("hi")
    assert pair.server.requests[0].headers.keys() <= {"user-agent"}


def test_the_key_is_left_out_wherever_the_client_has_put_it():
    key = KEY.encode()
    others = (b"x-api-key", key), (b"x-api-key", key), (b"x-auth", b"Token " + key)
    for shown in BEARER, (b"sec-websocket-protocol", b"jac.v1, bearer." + key):
        request = seen(shown, *others, (b"cookie", b"a=b"), (b"session-id", b"s1"))
        assert request.headers == {"session-id": "s1"}


def test_no_header_reaches_a_trace_or_a_repr():
    trace = bytearray()
    raw = RawClient(trace=Recorder(trace.extend))
    raw.ours.set_headers([BEARER, (b"x-token", b"another-secret")])
    raw.declare().model(reply := raw.ask(), "ok")
    raw.send("session.end")
    shown = repr([reply.request, raw.events(), trace])
    assert KEY not in shown and "another-secret" not in shown
    assert replay(trace).difference is None


def test_only_large_ones_count_against_the_budget_and_only_until_the_end():
    for size, least, most in (1000, 0, 0), (60_000, 50_000, 60_000):
        session = ServerSession(0, "ann", budget=(budget := Budget()))
        session.set_headers([(b"x-large", b"x" * size)])
        session.receive_message('{"type":"session.declare"}', 0)
        assert least <= budget.held("ann") <= most
        session.receive_close(None, 0)
        assert budget.held("ann") == 0


def test_a_connection_takes_its_user_and_headers_from_an_upgrade_that_is_already_read():
    client = ClientConnection("ws://localhost", 0, api_key=KEY, headers={"X-Tag": "a"})
    http = Site({KEY: "ann"}.get, lambda: 0).connection(0)
    http.receive_data(client.data_to_send(), 0)
    (upgrade,) = http.events()
    server = ServerConnection(lambda key: None, 0)
    server.accept(upgrade, 0)
    for _ in range(2):
        client.receive_data(server.data_to_send(), 0)
        server.receive_data(client.data_to_send(), 0)
    client.send_message("hi", 0)
    server.receive_data(client.data_to_send(), 0)
    request = server.events()[-1].reply.request
    assert (request.user, request.headers["x-tag"]) == ("ann", "a")
