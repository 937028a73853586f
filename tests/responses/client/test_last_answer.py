"""Which of a response's messages `parse` reads."""

import pytest

from jac_proto.limits import DEFAULT_LIMITS, Limits
from jac_proto.responses import Response
from jac_proto.responses.client.parsed import BadAnswer, parse_answer
from jac_proto.tools.annotations import AnswerType
from tests.responses.support import said

ONE, TWO = '{"value": 1}', '{"value": 2}'


def read(*items, hint=int, limits=DEFAULT_LIMITS):
    output = [said(item) if isinstance(item, str) else item for item in items]
    return parse_answer(AnswerType(hint), Response("completed", output), limits).parsed


@pytest.mark.parametrize(
    "items",
    [
        [TWO, TWO],
        [ONE, TWO],
        ["2", "2"],
        ["Let me think.", TWO],
        ['{"value": ', TWO],
        ['{"val', 'ue": ', "2", "}"],
        [ONE, '{"value"', ": 2}"],
        [*(TWO[:-1] + " " * 40 + "}")],
        [ONE, TWO, "", "\n"],
        [ONE, TWO, said(ONE) | {"phase": "commentary"}, {"type": "reasoning"}],
    ],
)
def test_the_last_answer_is_read_however_it_is_split(items):
    assert read(*items) == 2


def test_an_emoji_that_is_cut_between_two_messages_is_mended():
    assert read('{"value": "a"}', '{"value": "\ud83e', '\udd96"}', hint=str) == "🦖"


@pytest.mark.parametrize("last", ['{"value": "two"}', '{"value": ', "No, that is wrong."])
def test_an_earlier_answer_does_not_stand_in_for_a_bad_last_one(last):
    with pytest.raises(BadAnswer) as caught:
        read(ONE, last)
    assert caught.value.text == ONE + last


def test_a_last_answer_past_a_limit_names_the_limit():
    with pytest.raises(BadAnswer, match="max_json_depth"):
        read(ONE, "[" * 9 + "]" * 9, limits=Limits(max_json_depth=4))
