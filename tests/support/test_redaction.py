import html
import json
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jac_proto._support.redaction import Redactor

KEY = "sk-0123456789abcdef"
ODD_KEY = "sk/0123+4\"56'78\\9&abc="


def bearer(key):
    return Redactor([(b"authorization", b"Bearer " + key.encode())])


@given(st.lists(st.tuples(st.integers(0, len(KEY)), st.integers(0, len(KEY)), st.text(max_size=2))))
def test_text_changes_only_if_it_holds_the_whole_key(pieces):
    text = "".join(KEY[start:end] + between for start, end, between in pieces)
    assert bearer(KEY).hide(text) == text.replace(KEY, "[key]")


@pytest.mark.parametrize(
    "spell",
    [
        str,
        repr,
        json.dumps,
        quote,
        html.escape,
        lambda text: repr(text.encode()),
        lambda text: quote(text, safe=""),
        lambda text: json.dumps(text).replace("/", "\\/"),
    ],
)
def test_each_spelling_of_a_key_is_hidden(spell):
    hidden = bearer(ODD_KEY).hide(spell(f"a{ODD_KEY}z"))
    assert hidden.removeprefix("b").strip("\"'") == "a[key]z"


def test_a_short_key_is_hidden_as_a_whole_word():
    text = r"k3y, 密钥k3y无效, 'a\nk3y', k3ys, no_k3y"
    assert bearer("k3y").hide(text) == r"[key], 密钥[key]无效, 'a\n[key]', k3ys, no_k3y"


@pytest.mark.parametrize("word", ["x", "EMPTY", "ollama", "None", "0", "v1", "2.0"])
def test_a_plain_word_is_hidden_only_after_its_scheme(word):
    text = f"try `{word} pull` for input[{word}]"
    assert bearer(word).hide(f"{text}: Bearer {word}") == f"{text}: [key]"
    assert Redactor([(b"x-title", word.encode())]).hide(text) == text


@pytest.mark.parametrize("value", ["sk-no-key-required", "not_found", "conversation", "x"])
def test_a_value_that_occurs_in_a_code_by_chance_does_not_garble_it(value):
    error = {"code": "conversation_not_found", "param": "not_found.x", "type": "missing_required"}
    assert Redactor([(b"x-any", value.encode())]).hide_in_error([error]) == [error]


def test_an_error_loses_the_key_everywhere_but_in_the_models_output():
    def error(key):
        return {"code": key, "type": key, "param": [key, 1], "why": {"a": key}, "output": [KEY]}

    assert bearer(KEY).hide_in_error(error(KEY)) == error("[key]")


def test_a_value_cannot_be_guessed_a_word_at_a_time():
    redactor = Redactor([(b"x-password", b"c0rrect h0rse batterystaple1")])
    assert redactor.hide("h0rse c0rrect batterystaple1") == "h0rse c0rrect batterystaple1"
    assert redactor.hide("not c0rrect h0rse batterystaple1") == "not [key]"


@pytest.mark.parametrize(
    "name, value", [("x-auth", f"Any-Scheme {KEY}"), ("Cookie", f"a=1; id={KEY}; b=2")]
)
def test_the_credential_in_a_value_is_hidden_by_itself(name, value):
    assert Redactor([(name.encode(), value.encode())]).hide(f"1 {KEY}") == "1 [key]"


def test_a_secret_that_holds_another_is_hidden_whole():
    redactor = Redactor()
    for secret in ("sk", KEY[:14], KEY, None, ""):
        redactor.add(secret)
    assert redactor.hide(f"{KEY} sk") == "[key] [key]"
    assert "sk" not in repr(redactor)
