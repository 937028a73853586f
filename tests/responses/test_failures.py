import json
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jac_proto.limits import Limits
from jac_proto.responses import (
    BadResponse,
    ResponseCut,
    ResponseFailed,
    ResponseRefused,
    StatusError,
)
from tests.fuzz import responses_events
from tests.responses.support import (
    DONE,
    JSON,
    SSE,
    completed,
    delta,
    error_of,
    event,
    read,
    response_of,
    said,
)

DETAIL = {"message": "out of quota", "code": "insufficient_quota", "param": "model"}
EMPTY_MESSAGE = 601  # What an item with one part counts for, before it has any text.
PAGE = b"<html><head><title>502 Bad Gateway</title></head><body>nginx</body></html>"


def as_json(value):
    return json.dumps(value).encode()


@pytest.mark.parametrize("ending", [b"", DONE, completed()[:-1], b'data: {"type": "respo'])
def test_a_stream_cut_short_is_an_error_with_the_partial_output(ending):
    error = error_of(event("created", response={"id": "r"}), delta("half an ans"), ending)
    assert type(error) is ResponseCut
    assert (error.status, error.partial.id, error.partial.text) == (200, "r", "half an ans")


@pytest.mark.parametrize(
    "ending",
    [
        event("error", error=DETAIL),
        event("error", **DETAIL),
        event("failed", response={"error": DETAIL}),
        event("completed", response={"status": "failed", "error": DETAIL}),
        b"data: %b\n\n" % as_json({"error": DETAIL}),
    ],
)
def test_an_error_after_the_200_is_read_in_every_shape(ending):
    error = error_of(delta("so far"), ending, completed())
    assert (type(error), str(error)) == (ResponseFailed, "the response failed: out of quota")
    assert (error.code, error.param, error.partial.text) == (
        "insufficient_quota",
        "model",
        "so far",
    )


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"error": {"message": "no", "code": 429}}, "no"),
        ({"error": "overloaded"}, "overloaded"),
        ({"status": "cancelled", "output": []}, "cancelled"),
    ],
)
def test_a_plain_200_that_reports_a_failure_is_one(body, words):
    error = error_of(as_json(body), headers=JSON)
    assert type(error) is ResponseFailed and words in str(error)


def test_a_refusal_and_a_content_filter_are_errors():
    error = error_of(event("refusal.delta", delta="I cannot."), completed())
    assert (type(error), error.partial.refusal) == (ResponseRefused, "I cannot.")
    filtered = event("incomplete", response={"incomplete_details": {"reason": "content_filter"}})
    error = error_of(delta("so far"), filtered)
    assert (type(error), error.code) == (ResponseRefused, "content_filter")
    assert error.partial.text == "so far"


def test_an_error_status_gives_the_servers_message_code_and_field():
    error = error_of(as_json({"error": DETAIL}), status=429, headers={"X-Request-Id": "7"})
    assert (type(error), str(error)) == (StatusError, "HTTP 429: out of quota")
    assert (error.status, error.code, error.param) == (429, "insufficient_quota", "model")
    assert error.headers["x-request-id"] == "7"


@pytest.mark.parametrize(("status", "kind"), [(502, StatusError), (200, BadResponse)])
def test_a_proxys_page_becomes_one_line(status, kind):
    error = error_of(PAGE, status=status, headers={"Content-Type": "text/html"})
    assert (type(error), error.status) == (kind, status)
    assert "502 Bad Gateway" in str(error) and "<" not in str(error)


@pytest.mark.parametrize(
    "body", [b"", b"[]", b'{"choices": []}', b'{"status": "ok"}', b'{"output": [', b"\xff"]
)
def test_a_plain_200_that_is_no_response_is_refused(body):
    assert type(error_of(body, headers=JSON)) is BadResponse


@pytest.mark.parametrize("data", [b"{oops", b"[1]", b"NaN"])
def test_an_event_that_is_not_a_json_object_is_refused(data):
    error = error_of(delta("a") + b"data: %b\n\n" % data + completed())
    assert (type(error), error.partial.text) == (BadResponse, "a")


def test_an_endless_error_page_is_not_read_to_its_end():
    events = read(*[b"x" * 4096] * 20, status=500, limits=Limits(max_body_size=70_000))
    assert type(events[-1].error) is StatusError and len(str(events[-1].error)) < 400


@pytest.mark.parametrize("key", ["sk-0123456789abcdef", "k3y"])
@pytest.mark.parametrize("status", [200, 401])
def test_an_error_holds_neither_the_key_nor_a_terminal_escape(key, status):
    detail = {"message": f"bad key {key}...\n\x1b[2J", "code": key, "param": key}
    error = error_of(as_json({"error": detail}), status=status, headers=JSON, api_key=key)
    assert "bad key [key]" in str(error) and str(error).isprintable()
    assert key[:8] not in repr(error) and "sk-" not in f"{error.code} {error.param}"


def test_an_error_survives_pickling():
    error = pickle.loads(pickle.dumps(error_of(delta("a"))))
    assert (type(error), error.status, error.partial.text) == (ResponseCut, 200, "a")


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize(
    ("limit", "value", "make", "fits"),
    [
        ("max_event_size", 1000, lambda n: delta("x" * n), 1001 - len(delta(""))),
        ("max_output_size", EMPTY_MESSAGE + 1000, lambda n: delta("x") * n, 1000),
        (
            "max_output_size",
            EMPTY_MESSAGE * 10,
            lambda n: b"".join(delta("", output_index=i) for i in range(n)),
            10,
        ),
        ("max_json_depth", 20, lambda n: event("new", x=nested(n)), 19),
        ("max_json_items", 50, lambda n: event("new", x=[0] * n), 48),
    ],
)
def test_a_stream_just_under_a_limit_passes_and_just_over_is_refused(limit, value, make, fits):
    limits = Limits(**{limit: value})
    assert response_of(make(fits) + completed(), limits=limits).status == "completed"
    error = error_of(event("created") + make(fits + 1) + completed(), limits=limits)
    assert (type(error), error.code) == (BadResponse, limit) and limit in str(error)


def test_a_plain_body_just_under_a_limit_passes_and_just_over_is_refused():
    body = as_json({"output": [said("hi")]})
    for limit, fits in (("max_body_size", len(body)), ("max_json_depth", 5)):
        assert response_of(body, headers=JSON, limits=Limits(**{limit: fits})).text == "hi"
        assert error_of(body, headers=JSON, limits=Limits(**{limit: fits - 1})).code == limit


def test_a_finished_item_is_not_counted_twice_nor_its_text_as_structure():
    text = "{[" * 5000
    stream = delta(text) + event("output_item.done", output_index=0, item=said(text)) + completed()
    assert response_of(stream, limits=Limits(max_output_size=11_000)).text == text


def test_nesting_that_would_overflow_the_stack_is_refused():
    depth = 400_000  # Python 3.14 measures the real stack, and 100,000 levels fit in it.
    wire = delta("a", x=0).replace(b"0}", b"[" * depth + b"]" * depth + b"}")
    assert error_of(wire).code == "max_json_depth"


@settings(max_examples=200)
@given(st.binary(min_size=20, max_size=200))
def test_events_with_values_of_any_type_never_raise(choices):
    responses_events.run(b"\x03" + choices)


@pytest.mark.parametrize("padding", [262, 274, 280, 4080, 4090])
@pytest.mark.parametrize("form", ["event", "bad event", "refusal", "escaped", "page", "not ours"])
def test_cutting_a_message_short_leaves_no_start_of_a_secret(padding, form):
    key = "Zq/7Wx9Kp2Lm4Nv6Bc8Df0Gh"
    text = f"{('x' if padding < 300 else ' ') * padding} {key} is wrong"
    body = json.dumps({"message": text}).encode()
    data, status, headers = {
        "event": (event("error", message=text), 200, SSE),
        "bad event": (f"data: {text}\n\n".encode(), 200, SSE),
        "refusal": (body, 401, JSON),
        "escaped": (body.replace(b"/", b"\\/"), 401, JSON),
        "page": (text.encode(), 401, {}),
        "not ours": (body, 200, JSON),
    }[form]
    assert "Zq" not in str(error_of(data, status=status, headers=headers, api_key=key))


@pytest.mark.parametrize("odd", [b"1e999", b"NaN", b"9" * 400, b'"\\ud83e"', b'"\xff"'])
def test_an_error_with_odd_json_is_still_an_error(odd):
    body = b'{"error": {"message": "no", "headers": {"a": %b}}}' % odd
    assert error_of(body, status=400, headers=JSON).status == 400
    assert error_of(b"data: %b\n\n" % body).status == 200
