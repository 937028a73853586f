import json

import h11
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.responses.server.support import make_site, read_events

HEALTH = b"GET /health HTTP/1.1\r\nHost: h\r\n\r\n"
POST = b"POST /v1/responses HTTP/1.1\r\nHost: h\r\nAuthorization: Bearer key-ann\r\n"
CHUNKED = POST + b"Transfer-Encoding: chunked\r\n\r\n"
PLAIN = b'{"input":"hi"}'
STREAM = b'{"input":"hi","stream":true}'
UPGRADE = POST.replace(b"POST /v1/responses", b"GET /ws?a") + b"Upgrade: WebSocket\r\n\r\n"


def post(body=PLAIN, more=b""):
    return POST + more + b"Content-Length: %d\r\n\r\n" % len(body) + body


def chunks(pieces):
    return b"".join(b"%x\r\n%b\r\n" % (len(piece), piece) for piece in [*pieces, b""])


def server(data=b"", **limits):
    http = make_site(**limits).connection(0)
    http.receive_data(data, 0)
    return http


def sent(http):
    return b"".join(iter(http.data_to_send, b""))


def parse(data, method="GET"):
    """The status, headers and body of the one response in `data`, as h11's client reads them."""
    client = h11.Connection(h11.CLIENT)
    client.send(h11.Request(method=method, target="/", headers=[("Host", "h")]))
    client.receive_data(data)
    client.receive_data(b"")
    head, body = client.next_event(), b""
    while isinstance(event := client.next_event(), h11.Data):
        body += event.data
    assert isinstance(event, h11.EndOfMessage)
    assert client.trailing_data[0] == b""
    return head.status_code, dict(head.headers), body


def refusal(http):
    status, headers, body = parse(sent(http))
    assert (headers[b"connection"], http.state, http.events()) == (b"close", "closed", [])
    return status, json.loads(body)["error"]["code"]


def answer(http, now=0):
    (reply,) = http.events()
    reply.add(reply.request.message.text, now)
    reply.finish(now)
    return parse(sent(http))


def test_a_connection_serves_one_request_after_another():
    http = server()
    for body in (PLAIN, STREAM, PLAIN):
        http.receive_data(post(body), 0)
        status, headers, _ = answer(http)
        assert (status, http.state) == (200, "idle")
        assert headers[b"date"] == b"Tue, 14 Nov 2023 22:13:20 GMT"


@given(st.data())
def test_a_request_split_anywhere_and_read_into_a_reused_buffer_is_the_same(data):
    request = data.draw(st.sampled_from([post(), b"\r\n" + CHUNKED + chunks([b"{", PLAIN[1:]])]))
    cuts = sorted(data.draw(st.sets(st.integers(0, len(request)))))
    http = server()
    for start, end in zip([0, *cuts], [*cuts, len(request)], strict=True):
        buffer = bytearray(request[start:end])
        http.receive_data(memoryview(buffer), 0)
        buffer.clear()
        assert sent(http) == b""
    assert json.loads(answer(http)[2])["output"][0]["content"][0]["text"] == "hi"


def test_a_stream_tells_proxies_not_to_hold_it_and_waiting_events_leave_as_one_chunk():
    http = server(post(STREAM))
    (reply,) = http.events()
    reply.add("so ", 0)
    start = sent(http)
    for word in "abc":
        reply.add(word, 0)
    assert http.pending > 0
    size, chunk, rest = (data := http.data_to_send()).split(b"\r\n")
    assert (int(size, 16), chunk.count(b'"delta":'), rest) == (len(chunk), 3, b"")
    assert http.pending == 0
    reply.finish(0)
    _, headers, body = parse(start + data + sent(http))
    assert headers[b"content-type"].startswith(b"text/event-stream")
    assert headers[b"cache-control"] == b"no-cache, no-transform"
    assert headers[b"x-accel-buffering"] == b"no"
    assert read_events(body)[-1]["type"] == "response.completed"


def test_a_large_answer_leaves_in_pieces():
    http = server(post(json.dumps({"input": "a", "instructions": "b" * 5000}).encode()))
    http.events()[0].finish(0)
    pieces = list(iter(lambda: http.data_to_send(1000), b""))
    assert max(map(len, pieces[1:])) == 1000
    assert json.loads(parse(b"".join(pieces))[2])["instructions"] == "b" * 5000


def test_pipelined_requests_are_answered_in_order_and_only_as_the_client_reads():
    http = server(post() + HEALTH[:9])
    http.receive_data(HEALTH[9:] + b"\r\n" + post(STREAM), 0)
    assert answer(http, now=3)[0] == 200
    assert http.next_deadline() == 3
    http.handle_timer(3)
    http.handle_timer(3)
    assert http.events() == []
    assert parse(sent(http))[2] == b'{"status":"ok"}'
    http.handle_timer(3)
    assert answer(http)[2].endswith(b"[DONE]\n\n")


def test_a_flood_of_pipelined_requests_ends_the_connection_after_the_answer_in_hand():
    http = server(post(), max_head_size=200)
    for _ in range(20):
        http.receive_data(HEALTH, 0)
    assert answer(http)[1][b"connection"] == b"close"
    assert http.state == "closed"


def test_100_continue_is_sent_once_and_only_when_the_body_is_wanted():
    head = post(more=b"Expect: 100-continue\r\n").removesuffix(PLAIN)
    http = server(head)
    assert sent(http) == b"HTTP/1.1 100 Continue\r\n\r\n"
    http.receive_data(PLAIN, 0)
    assert answer(http)[0] == 200
    assert refusal(server(head.replace(b"key-ann", b"key-eve"))) == (401, "invalid_api_key")


def test_a_refused_request_that_arrived_whole_keeps_its_connection():
    http = server(post().replace(b"key-ann", b"key-eve"))
    assert (parse(sent(http))[0], http.state, http.events()) == (401, "idle", [])


def test_head_gets_the_headers_alone():
    http = server(HEALTH.replace(b"GET", b"HEAD"))
    status, headers, body = parse(sent(http), "HEAD")
    assert (status, headers[b"content-length"], body, http.state) == (200, b"15", b"", "idle")
    http.receive_data(b"?\r\n\r\n", 0)
    assert refusal(http) == (400, "bad_http")


@pytest.mark.parametrize(
    "data", [post(STREAM).replace(b"1.1", b"1.0"), post(STREAM, b"Connection: close\r\n")]
)
def test_a_client_without_keep_alive_is_closed_after_its_answer(data):
    http = server(data + HEALTH)
    _, headers, body = answer(http)
    assert (b"transfer-encoding" in headers) == (b"HTTP/1.1" in data)
    assert body.endswith(b"[DONE]\n\n")
    assert http.state == "closed"


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"GET /health HTTP/1.1\r\n\r\n", 400),
        (b"GET /health HTTP/1.1\r\nHost: a\r\nHost: b\r\n\r\n", 400),
        (b"GET /health HTTP/1.1\r\nHost : h\r\n\r\n", 400),
        (b"\x16\x03\x01\x02\x00", 400),
        (post(more=b"Content-Length: 3\r\n"), 400),
        (POST + b"Content-Length: -1\r\n\r\n", 400),
        (post(chunks([PLAIN]), b"Transfer-Encoding: chunked\r\n"), 400),
        (CHUNKED.replace(b"1.1", b"1.0") + chunks([PLAIN]), 400),
        (CHUNKED + b"zz\r\n", 400),
        (POST + b"Transfer-Encoding: gzip, chunked\r\n\r\n", 501),
        (POST + b"Transfer-Encoding: gzip\r\ntransfer-encoding:\r\n Chunked\r\n\r\n", 501),
        (POST + b"Transfer-Encoding: gzip\r\n\r\n", 400),
        (POST + b"Transfer-Encoding: chunked, gzip\r\n\r\n", 400),
        (POST + b"Transfer-Encoding: chunked\r\nTransfer-Encoding: gzip\r\n\r\n", 400),
        (POST + b"Transfer-Encoding: gzip\r\n\r\nTransfer-Encoding: chunked\r\n", 400),
        (CHUNKED + b"0\r\nTransfer-Encoding: gzip\r\n\r\n", 400),
        (b"GET /health HTTP/1.2\r\n\r\n", 400),
        *(
            (HEALTH.replace(b": h", b": " + host), 400)
            for host in (b"a b", b"a/b", b"u@h", b"h:x", b"::1", b"[::1", b"%zz", b"\xff")
        ),
        (b"CONNECT h:1 HTTP/1.1\r\nHost: h\r\n\r\n", 501),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 505),
    ],
)
def test_what_rfc_9112_forbids_is_refused_and_closed(data, status):
    assert refusal(server(data + HEALTH)) == (status, "bad_http")


def test_a_malformed_header_is_not_quoted_back():
    assert b"key-ann" not in sent(server(post().replace(b"Authorization:", b"Authorization")))


def test_the_head_is_limited_whether_or_not_it_has_ended():
    size = len(post()) - len(PLAIN)
    assert answer(server(post(), max_head_size=size))[0] == 200
    assert refusal(server(post(), max_head_size=size - 1)) == (431, "max_head_size")
    assert refusal(server(POST + b"a" * size, max_head_size=size)) == (431, "max_head_size")


def test_a_chunked_body_is_limited_in_size_and_in_chunks():
    data = CHUNKED + chunks([PLAIN[:5], PLAIN[5:]])
    assert answer(server(data, max_body_size=14, max_fragments=2))[0] == 200
    assert refusal(server(data[:-5], max_body_size=13)) == (413, "max_body_size")
    assert refusal(server(data, max_fragments=1)) == (413, "max_fragments")


def test_a_slow_head_is_refused_however_steadily_it_drips():
    http = server(b"GET", head_timeout=10)
    http.receive_data(b" /", 9)
    http.handle_timer(9.9)
    assert (sent(http), http.next_deadline()) == (b"", 10)
    http.handle_timer(10)
    assert refusal(http) == (408, "head_timeout")


def test_a_slow_body_is_refused():
    http = server(post()[:-1], body_timeout=60)
    assert http.next_deadline() == 60
    http.handle_timer(60)
    http.receive_data(b"}", 60)
    assert refusal(http) == (408, "body_timeout")


def test_a_client_that_says_nothing_is_closed_without_a_word():
    http = server(b"\r\n", head_timeout=10)
    http.handle_timer(10)
    assert (sent(http), http.state, http.next_deadline()) == (b"", "closed", None)


def test_keep_alive_counts_from_the_end_of_the_answer():
    http = server(post(), keepalive_timeout=75)
    answer(http, now=500)
    http.handle_timer(574.9)
    assert http.state == "idle"
    http.handle_timer(575)
    assert (sent(http), http.state) == (b"", "closed")


@pytest.mark.parametrize("reads", [True, False])
def test_a_client_that_never_reads_is_dropped_and_one_that_reads_is_not(reads):
    http = server(post(STREAM))
    (reply,) = http.events()
    while reply.active and (now := http.next_deadline()) < 1000:
        http.handle_timer(now)
        if reads:
            sent(http)
    assert reply.active == reads


def test_a_model_may_think_for_long_before_an_unstreamed_answer():
    http = server(post())
    for _ in range(10):
        http.handle_timer(http.next_deadline())
    assert answer(http)[0] == 200


@pytest.mark.parametrize("body", [PLAIN, STREAM])
def test_a_client_that_leaves_stops_the_reply(body):
    http = server(post(body))
    (reply,) = http.events()
    http.receive_eof(1)
    assert (reply.active, http.state, sent(http)) == (False, "closed", b"")


def test_a_client_that_closes_only_its_own_half_gets_an_answer_that_is_ready():
    http = server(HEALTH)
    http.receive_eof(0)
    assert (parse(sent(http))[0], http.state) == (200, "closed")


def test_draining_finishes_the_request_in_hand_and_takes_no_other():
    idle, busy = server(HEALTH), server(post()[:-1])
    sent(idle)
    idle.drain(0)
    busy.drain(0)
    busy.receive_data(b"}" + HEALTH, 0)
    assert answer(busy)[1][b"connection"] == b"close"
    assert idle.state == busy.state == "closed"


def test_draining_waits_a_moment_for_the_first_request_of_a_new_connection():
    silent, late = server(), server()
    for http in (silent, late):
        http.drain(0)
        assert http.next_deadline() == 0.25
    silent.handle_timer(0.25)
    late.receive_data(HEALTH, 0.2)
    assert sent(late).startswith(b"HTTP/1.1 200 ")
    assert silent.state == late.state == "closed"


def test_an_upgrade_hands_over_the_request_and_the_frames_read_with_it():
    http = server(HEALTH)
    sent(http)
    http.receive_data(UPGRADE[:7], 0)
    http.receive_data(UPGRADE[7:] + b"\x81\x80", 0)
    [upgrade] = http.events()
    assert (upgrade.data, upgrade.rest) == (UPGRADE + b"\x81\x80", b"\x81\x80")
    assert (upgrade.path, upgrade.user, upgrade.method) == ("/ws", "ann", "GET")
    assert not http.finished
    http.receive_eof(0)
    assert (http.state, sent(http), http.next_deadline()) == ("upgraded", b"", None)


def test_a_large_request_is_read_in_slices_on_the_timer():
    http = server(post(json.dumps({"input": [{"role": "user", "content": "a"}] * 20_000}).encode()))
    slices = 0
    while not (replies := http.events()):
        assert http.next_deadline() == 0
        http.handle_timer(0)
        slices += 1
    assert slices > 1 and len(replies[0].request.conversation) == 20_000


def test_an_offer_of_another_protocol_is_ignored():
    http = server(post(more=b"Connection: Upgrade\r\nUpgrade: h2c\r\n"))
    assert (answer(http)[0], http.state) == (200, "idle")


@pytest.mark.parametrize("data", [HEALTH, UPGRADE, post()])
def test_a_full_server_answers_with_503(data):
    http = server()
    http.full = True
    http.receive_data(data, 0)
    status, headers, body = parse(sent(http))
    assert (status, headers[b"retry-after"], http.state) == (503, b"1", "closed")
    assert json.loads(body)["error"]["code"] == "max_connections"


@pytest.mark.parametrize("host", [b"", b"a_b.Example.:80", b"[::1]:8765", b"10.0.0.1:", b"%41"])
def test_any_well_formed_host_is_served(host):
    assert parse(sent(server(HEALTH.replace(b": h", b": " + host))))[0] == 200


@pytest.mark.parametrize("end", [b"", b" HTTP/1.1\r\nHost: h\r\n\r\n"])
def test_a_target_that_is_too_long_is_a_414(end):
    http = server(b"GET /" + b"a" * 100 + end, max_head_size=100)
    assert refusal(http) == (414, "max_head_size")


def test_an_endless_chunk_line_is_not_blamed_on_the_target():
    http = server(CHUNKED + b"1;" + b"a" * 300, max_head_size=200)
    assert refusal(http) == (431, "max_head_size")


@pytest.mark.parametrize(("target", "status"), [(b"http://h/health", 200), (b"http://health", 401)])
def test_only_the_path_of_an_absolute_target_is_routed(target, status):
    assert parse(sent(server(HEALTH.replace(b"/health", target))))[0] == status


def test_a_connection_is_finished_only_when_its_last_answer_has_been_taken():
    http = make_site().connection(0)
    http.receive_data(b"GET /health HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n", 0)
    assert not http.finished
    assert http.data_to_send().endswith(b'{"status":"ok"}') and http.finished
