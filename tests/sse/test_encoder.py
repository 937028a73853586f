import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jac_proto.errors import LocalProtocolError
from jac_proto.sse import encode_comment, encode_event
from tests.sse.reference import by_the_standard

texts = st.text("ab: \r\n\u2028侏🦖")
lines = st.text("ab: \u2028侏", min_size=1)


def test_an_event_has_one_line_for_each_field():
    assert encode_event("hi") == b"data: hi\n\n"
    assert (
        encode_event(b"a\nb", "e", "7", 30) == b"event: e\nid: 7\nretry: 30\ndata: a\ndata: b\n\n"
    )


@given(texts, lines, lines)
def test_any_text_arrives_as_one_event_with_lf_line_ends(data, name, id):
    assert by_the_standard(encode_event(data, name, id)) == [
        (name, re.sub("\r\n?", "\n", data), id)
    ]


@given(texts)
def test_a_comment_never_makes_an_event(text):
    assert by_the_standard(encode_comment(text + "\n\ndata: x\n")) == []


def test_a_lone_surrogate_is_escaped_as_json_would():
    [(_, data, _)] = by_the_standard(encode_event('"\ud83e"'))
    assert json.loads(data) == "\ud83e"


@pytest.mark.parametrize(
    "fields", [{"event": "a\ndata: b"}, {"event": "a\r"}, {"id": "\n"}, {"id": "\0"}, {"retry": -1}]
)
def test_a_field_that_the_format_cannot_carry_is_refused(fields):
    with pytest.raises(LocalProtocolError):
        encode_event("x", **fields)
