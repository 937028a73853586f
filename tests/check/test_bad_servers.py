"""Whatever a server does, a check ends in time and its report is safe to show."""

import random

import pytest

from jac_proto import ConnectionLost, LocalProtocolError
from jac_proto._transport.http.url import parse_url
from jac_proto.check import Check
from jac_proto.check.plan import DURATION
from tests.check.servers import KEY, Server, change, on, run

ESCAPES = "\x1b]0;owned\x07\x1b[2J\r\npass  forged\u202e\x9b\ud800"


class Dripping(Server):
    """Sends a chunk twice a second once it is asked anything, and never answers."""

    due = None

    def __init__(self, now, inbox):
        super().__init__(now, inbox, hears=on("user.message", self.begin))

    def begin(self, server, message):
        self.due = 0.0
        return []

    def handle_timer(self, now):
        super().handle_timer(now)
        if self.due is not None and now >= self.due:
            self.due = now + 0.5
            self.say("assistant.chunk", seq=1, delta={"content": "la"})

    def next_deadline(self):
        return self.due or super().next_deadline()


def test_a_server_that_never_upgrades_is_an_error_and_no_verdict():
    with pytest.raises(ConnectionLost, match="no WebSocket upgrade came"):
        run(wire=lambda data: b"")


def test_a_wrong_key_is_an_error_and_no_verdict():
    with pytest.raises(ConnectionLost, match="HTTP 401"):
        run(key="mistyped")


def test_a_key_is_not_sent_in_the_clear():
    with pytest.raises(LocalProtocolError, match="--allow-cleartext"):
        Check(parse_url("ws://server.invalid"), 0, api_key=KEY)


def test_a_server_that_is_silent_after_the_upgrade_fails_and_is_asked_no_more():
    found = run(
        hears=lambda server, message: [], closes=lambda server, code: None, says=lambda *_: []
    )
    assert found.failed == {"ready"} and len(found.servers) == 1
    assert found.results["done"].evidence == "no session could be opened"


def test_a_server_that_is_silent_after_ready_ends_in_time():
    found = run(
        says=lambda _, message: message["type"] == "session.ready" or [], closes=lambda *_: 0
    )
    assert "declare-twice" in found.failed and found.seconds < DURATION + 1


def test_an_endless_turn_is_cut_off_and_not_judged():
    found = run(make=Dripping)
    assert DURATION <= found.seconds < DURATION + 1
    assert not found.failed
    assert found.results["done"].evidence == "the check ran out of time"
    assert found.results["cancel"].evidence == "the check ran out of time"


def test_a_flood_is_not_read_to_its_end():
    found = run(says=on("assistant.done", lambda _, done: [{"type": "x", "": "x" * 9999}] * 110))
    assert found.results["done"].evidence == "the server sent more than 1 MiB"


def test_binary_and_overdeep_messages_that_nobody_asked_for_are_passed_over():
    def says(server, ready):
        server.socket.send_binary(b"", b"noise")
        return ["[" * 5000 + "]" * 5000, ready]

    found = run(says=on("session.ready", says))
    assert not found.failed and not found.skipped


def test_evidence_is_one_short_printable_line():
    def rant(server, message):
        return server.say("error", code=ESCAPES, message=ESCAPES * 999)

    found = run(
        hears=on("user.message", rant), says=change("session.ready", accepted_tools=ESCAPES)
    )
    assert "owned" in found.results["done"].evidence
    for result in found.results.values():
        assert result.evidence.isprintable() and len(result.evidence) <= 300


@pytest.mark.parametrize("padding", [0, 112])
def test_a_key_or_token_that_the_server_quotes_is_not_shown(padding):
    tokens = []

    def says(server, message):
        if message["type"] == "file.accept":
            tokens.append(message["meta"]["resume"]["token"])
        elif message["type"] == "file.complete":
            message["name"] = "." * padding + tokens[-1]
        elif message["type"] == "error":
            message["message"] = "." * padding + KEY
        elif message["type"] == "session.ready":
            message["accepted_tools"] = ["." * padding + KEY]

    evidence = run(says=says).evidence
    assert "[secr" in evidence
    assert not [secret for secret in (KEY, *tokens) if secret[:5] in evidence]


@pytest.mark.parametrize("how", ["error", "resumed", "close"])
def test_a_sessions_token_that_the_server_quotes_is_not_shown(how):
    tokens = []

    def quote(server, request):
        tokens.append(token := request["resume_token"])
        if how == "close":
            server.socket.close(4907, token, 0)
            return []
        if how == "error":
            return server.say("error", code=4907, message=f"who is {token}?")
        return server.say("session.resumed", received=token, resume_token="another-token")

    found = run(hears=on("session.resume", quote))
    assert "session-resume" in found.failed
    assert tokens[0][:8] not in found.evidence and "another-token" not in found.evidence


def test_tokens_that_spell_the_label_do_not_multiply_it():
    tokens = [{"type": "x", "meta": {"resume": {"token": "e"}}}] * 40
    found = run(says=on("session.ready", lambda _, ready: [*tokens, ready]))
    assert not found.failed


VALUES = [None, True, -1, 0, 1, 2**70, 1.5, "", ESCAPES, [], [[]], {}, {"": {}}, "error"]


@pytest.mark.parametrize("seed", range(40))
def test_values_of_any_type_in_any_field_give_a_report(seed):
    chance = random.Random(seed)

    def spoil(value):
        for name, inner in value.items():
            if chance.random() < 0.08:
                value[name] = chance.choice(VALUES)
            elif isinstance(inner, dict) and inner not in VALUES:
                spoil(inner)

    def says(server, message):
        spoil(message)
        server.gone = server.gone or (len(server.heard) > 1 and chance.random() < 0.02)
        return [message] * chance.choice([1] * 20 + [0, 2])

    found = run(says=says)
    assert found.seconds < DURATION + 1
    for result in found.results.values():
        assert result.evidence.isprintable() and result.evidence
        assert "out of time" not in result.evidence or found.seconds >= DURATION
