import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jac_proto._transport.http.errors import error_body, error_message


def test_the_shape_of_an_error():
    assert json.loads(error_body("no \ud83d", type="t", param="p")) == {
        "error": {"message": "no \ud83d", "type": "t", "param": "p", "code": None}
    }


@pytest.mark.parametrize(
    ("body", "detail"),
    [
        ('{"error": {"message": "余额不足"}}'.encode(), "余额不足"),
        (b'\xef\xbb\xbf{"error": "no"}', "no"),
        (b'{"error": "Bad Gateway", "message": "no"}', "no"),
        (b'{"detail": "no"}', "no"),
        (b'{"code": 7}', '{"code": 7}'),
        (b"<html><TITLE>a &amp; b</TITLE><body>long", "a & b"),
        (b"<h1>down</h1><p>for now</p>", "down for now"),
        (b"a <b>\r\n\x1b[2Jc\xff", "a <b> [2Jc\ufffd"),
        (b"", "Bad Gateway"),
        pytest.param(b"[" * 100_000, "[" * 297 + "...", id="deep"),
    ],
)
def test_one_line_from_any_kind_of_body(body, detail):
    assert error_message(502, body) == f"HTTP 502: {detail}"


def test_an_unknown_status_with_no_body():
    assert error_message(599, b"") == "HTTP 599"


@pytest.mark.parametrize("entity", ["&#27;", "&#" + "9" * 4090, "&#xd800;"], ids=len)
def test_an_odd_entity_is_harmless(entity):
    assert error_message(500, f"<p>{entity}".encode()).isprintable()


@given(st.binary() | st.text().map(lambda text: json.dumps({"error": text}).encode()))
def test_the_line_is_always_short_and_printable(body):
    line = error_message(500, body)
    assert line.isprintable() and len(line) <= 310
