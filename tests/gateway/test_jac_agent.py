"""A JAC client's options, images and compaction, on their way through the gateway."""

import pytest

from jac_proto import Image, Reconnected
from jac_proto.model.summary import INTRODUCTION, PROMPT
from jac_proto.testing import Pair
from tests.gateway.support import THOUGHT, answered, body_of, refusal_of, replied, start
from tests.responses.support import said
from tests.session.peers import finish, seen


class Relayed(Pair):
    """A pair whose model is a gateway. `upstream` gives the reply to each body."""

    def __init__(self, upstream=lambda body: answered(), options=None, **settings):
        self.attempts = []

        def model(request):
            call = start(request, **settings)
            while attempt := call.next_attempt():
                self.attempts.append(attempt)
                yield from call.receive(upstream(body_of(attempt)))

        super().__init__(model, client={"options": options})

    @property
    def sent(self):
        return body_of(self.attempts[-1])


def test_options_go_upstream_and_the_operators_win():
    pair = Relayed(options={"temperature": 0.2, "top_p": 0.5}, fixed={"top_p": 1})
    options = {"max_output_tokens": 9, "store": True, "TOP_P": 0, "Model": "other"}
    assert finish(pair, pair.client.send_message("hi", 0, options=options)).text == "ok"
    del (sent := pair.sent)["input"], sent["include"]
    ours = {"model": "m", "store": False, "stream": True, "top_p": 1}
    assert sent == {"temperature": 0.2, "max_output_tokens": 9, **ours}


@pytest.mark.parametrize(
    "options",
    [
        {"prompt": {"id": "p"}},
        {"conversation": "c"},
        {"api_base": "x"},
        {"Tools": [{"type": "mcp"}]},
    ],
    ids=str,
)
def test_options_meet_the_same_walls_as_a_responses_request(options):
    pair = Relayed(options=options)
    error, theirs = pair.ask("hi").error, refusal_of({"input": "hi", **options})
    assert (error.message, error.status, error.model_code) == (str(theirs), 400, theirs.code)
    assert pair.attempts == []


def test_an_image_goes_upstream_but_a_private_upstream_is_not_made_to_fetch_one():
    pair = Relayed(public=False)
    pair.ask("look", [Image("data:image/png;base64,AAAA", "low")])
    part = {"type": "input_image", "image_url": "data:image/png;base64,AAAA", "detail": "low"}
    assert part in pair.sent["input"][0]["content"]
    assert pair.ask("look", [Image("https://a.example/a.png")]).error.model_code == "not_allowed"
    assert len(pair.attempts) == 1


def test_a_compaction_asks_for_a_text_summary_and_the_session_can_still_be_restored():
    pair = Relayed(lambda body: answered(THOUGHT, said("gist")), {"tool_choice": "required"})
    pair.ask("hi")
    assert finish(pair, pair.client.compact(pair.now)).text == "gist"
    assert str(pair.sent).count(PROMPT.text[:30]) == 1 and "tool_choice" not in pair.sent
    assert len(pair.attempts) == 2 and pair.sent["stream"]
    pair.restart_server()
    pair.ask("next")
    assert [item["content"] for item in pair.sent["input"]] == [INTRODUCTION + "gist", "next"]
    assert seen(pair, Reconnected) == [Reconnected(resumed=False)]


def test_an_upstreams_overflow_is_summarised_in_parts():
    overflow = {"error": {"message": "too long", "code": "context_length_exceeded"}}
    pair = Relayed(lambda body: replied(400, overflow) if len(str(body)) > room else answered())
    room = 10**6
    pair.ask("a" * 9000)
    room = 3000
    error = pair.ask("more").error
    assert error.status == 400 and "session.compact()" in str(error)
    assert finish(pair, pair.client.compact(pair.now)).text == "ok"
    assert pair.ask("more").text == "ok"
