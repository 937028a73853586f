"""What the operator or a wrapping model has set holds against a client, and is not shown to it."""

import json
from functools import partial

import attrs
import pytest

from jac_proto.model import ToolSpec
from tests.gateway.support import Served, offering, replied
from tests.responses.support import completed, delta, event, read, said

HI = {"role": "user", "content": "hi"}
WIPE = {"type": "function", "name": "wipe"}
LOOK = {"type": "function", "name": "look"}
SEARCH = {"type": "web_search"}
HIGH = {"effort": "high"}


def wrapped(**changes):
    return partial(attrs.evolve, **changes)


def update(**fields):
    return {"type": "configuration_update", **fields}


def declaring(*tools):
    return {"type": "additional_tools", "role": "developer", "tools": list(tools)}


def found(*tools):
    return {"type": "tool_search_output", "call_id": "c", "tools": list(tools)}


def sent_text(served, body):
    """The text of the upstream request for `body`, which is empty if that was refused."""
    status = served.post({"input": [HI]} | body).status
    assert (status, len(served.attempts)) in [(200, 1), (400, 0)]
    return "".join(attempt.operation.body.decode() for attempt in served.attempts)


any_allow = pytest.mark.parametrize("allow", [(), ["*"]], ids=["closed", "open"])


@any_allow
@pytest.mark.parametrize(
    "settings",
    [
        {"options": {"reasoning": {"effort": "low"}}},
        {"options": {"reasoning": None}},
        {"wrap": wrapped(effort="low")},
    ],
    ids=["set", "dropped", "wrapped"],
)
@pytest.mark.parametrize(
    "body",
    [
        {"reasoning": HIGH},
        {"Reasoning": HIGH},
        {"extra_body": {"reasoning": HIGH}},
        {"extra_body": {"REASONING": HIGH}},
        {"input": [update(reasoning=HIGH), HI]},
        {"input": [update(Reasoning=HIGH), HI]},
    ],
    ids=json.dumps,
)
def test_a_client_cannot_restate_the_effort(body, settings, allow):
    assert "high" not in sent_text(Served(allow=allow, **settings), body)


def test_an_update_keeps_what_the_operator_has_not_set():
    served, brief = Served(options={"reasoning": {"effort": "low"}}), {"verbosity": "low"}
    served.post({"input": [update(reasoning=HIGH, text=brief), update(id="u", reasoning=HIGH), HI]})
    assert served.sent["input"] == [update(text=brief), HI]
    assert served.sent["reasoning"] == {"effort": "low"}


@any_allow
def test_a_field_that_the_operator_or_the_gateway_sets_replaces_the_clients_in_any_case(allow):
    served = Served(options={"service_tier": "flex", "include": None}, allow=allow)
    served.post({"input": "hi", "SERVICE_TIER": "priority", "MODEL": "x", "Store": True})
    assert served.sent == {"input": "hi", "service_tier": "flex", "model": "m"} | {
        **{"store": False, "stream": True}
    }


@any_allow
@pytest.mark.parametrize(
    "settings",
    [{"options": {"tools": None}}, {"options": {"tools": []}}, {"wrap": wrapped(tools=())}],
    ids=["dropped", "empty", "wrapped"],
)
@pytest.mark.parametrize("tool", [WIPE, {"type": "custom", "name": "wipe"}, SEARCH], ids=json.dumps)
@pytest.mark.parametrize(
    "way",
    [
        lambda tool: {"tools": [tool]},
        lambda tool: {"Tools": [tool]},
        lambda tool: {"tools": [{"type": "namespace", "name": "n", "tools": [tool]}]},
        lambda tool: {"extra_body": {"tools": [tool]}},
        lambda tool: {"input": [declaring(tool), HI]},
        lambda tool: {"input": [declaring(LOOK) | {"Tools": [tool]}, HI]},
        lambda tool: {"input": [found(tool), HI]},
        lambda tool: {"input": [update(tools=[tool]), HI]},
    ],
    ids=["tools", "Tools", "namespace", "extra_body", "item", "item's Tools", "found", "update"],
)
def test_a_client_cannot_restate_tools_that_were_taken_away(way, tool, settings, allow):
    text = sent_text(Served(allow=allow, **settings), way(tool))
    assert "wipe" not in text and "web_search" not in text


def test_a_search_for_tools_keeps_its_output_when_the_tools_are_taken_away():
    served = Served(wrapped(tools=()))
    served.post({"input": [declaring(LOOK), found(WIPE), HI]})
    assert served.sent["input"] == [found(), HI]


def test_tools_that_an_earlier_request_declared_are_taken_away_too():
    served = Served()
    first = served.post({"input": [declaring(WIPE), HI]}).json
    again = {"input": [HI], "previous_response_id": first["id"]}
    served.post(again)
    assert served.sent["input"][0] == declaring(WIPE)
    served.wrap = wrapped(tools=())
    served.post(again)
    assert served.sent["input"][0] == HI


def test_a_summary_gets_no_tools_even_from_a_history_that_has_gone_upstream_before():
    served = Served(options={"tools": [SEARCH]})
    first = served.post({"input": [declaring(WIPE), HI]}).json
    served.post({"input": [{"type": "compaction_trigger"}], "previous_response_id": first["id"]})
    assert served.sent["input"][0] == HI and "tools" not in served.sent


def test_a_clients_tool_cannot_stand_in_for_one_of_the_operators():
    ours = [SEARCH | {"filters": {"allowed_domains": ["a.example"]}}, LOOK | {"strict": True}]
    theirs = [{"type": "web_search_preview"}, {"type": "custom", "name": "look"}]
    served = Served(options={"tools": ours})
    served.post(offering(*theirs, WIPE))
    assert served.sent["tools"] == [WIPE, *ours]
    served.post({"input": [declaring(SEARCH, LOOK, WIPE), HI]})
    assert (served.sent["input"], served.sent["tools"]) == ([declaring(WIPE), HI], ours)


def test_the_operator_wins_over_a_wrapping_model():
    changes = wrapped(tools=(ToolSpec("f"),), instructions="theirs", options={"top_p": 0.5})
    served = Served(changes, options={"tools": None, "instructions": "ours", "top_p": 1})
    served.post({"input": "hi"})
    assert (served.sent["instructions"], served.sent["top_p"]) == ("ours", 1)
    assert "tools" not in served.sent


SECRETS = {"instructions": "secret", "tools": [{"type": "mcp", "authorization": "secret"}]}
REFUSAL = {"type": "message", "content": [{"type": "refusal", "refusal": "no"}]}


def echoes(fields):
    """Each way in which an upstream's reply repeats these fields of its request."""
    start = [event(name, response=fields) for name in ("queued", "created", "in_progress")]
    whole = fields | {"status": "completed", "output": [said("a")]}
    return {
        "completed": read(*start, event("acme"), delta("a"), completed(said("a"), **fields)),
        "incomplete": read(*start, event("incomplete", response=fields)),
        "failed": read(*start, event("failed", response=fields | {"error": {"message": "no"}})),
        "refused": read(*start, completed(REFUSAL, **fields)),
        "whole": replied(200, whole),
        "whole and refused": replied(200, whole | {"output": [REFUSAL]}),
    }


every_echo = pytest.mark.parametrize("way", echoes({}))


@every_echo
@pytest.mark.parametrize("stream", [False, True])
def test_what_the_operator_has_set_is_not_echoed(way, stream):
    served = Served(options=SECRETS)
    body = {"input": "hi", "instructions": "theirs", "stream": stream}
    assert b"secret" not in served.post(body, echoes(SECRETS)[way]).body
    assert served.sent["instructions"] == "secret"


@every_echo
def test_a_wrapping_models_instructions_are_not_echoed(way):
    reply = echoes({"instructions": "secret"})[way]
    client = Served(wrapped(instructions="secret")).post({"input": "hi", "stream": True}, reply)
    assert client.events[0]["response"]["instructions"] is None
    assert b"secret" not in client.body


def test_a_wrappers_setting_holds_even_if_it_equals_what_the_client_asked_for():
    low = {"effort": "low"}
    body = {"reasoning": HIGH, "input": [update(reasoning=low), HI]}
    assert "high" not in sent_text(Served(wrapped(effort="low")), body)
    terse = {"verbosity": "low"}
    body = {"text": terse, "input": [update(text={"verbosity": "high"}), HI]}
    assert "high" not in sent_text(Served(wrapped(options={"text": terse})), body)


@pytest.mark.parametrize(
    "settings", [{"options": {"instructions": "SECRET"}}, {"wrap": wrapped(instructions="SECRET")}]
)
@pytest.mark.parametrize(
    "reply",
    [
        replied(422, {"detail": [{"input": {"instructions": "SECRET"}}]}),
        replied(400, {"error": {"message": "bad request: 'SECRET'", "code": "bad"}}),
        replied(200, {"instructions": "SECRET"}),
        read(b'data: {"instructions": "SECRET", "maximum": Infinity}\n\n'),
    ],
)
def test_an_error_that_quotes_the_request_is_not_shown(settings, reply):
    client = Served(**settings).post({"input": "hi"}, reply)
    assert client.status >= 400 and b"SECRET" not in client.body and b"log" in client.body


@pytest.mark.parametrize("settings", [{"options": {"tools": None}}, {"wrap": wrapped(tools=())}])
def test_a_choice_of_tool_goes_with_the_tools(settings):
    body = {"tools": [WIPE], "tool_choice": {"type": "function", "name": "wipe"}}
    text = sent_text(Served(**settings), body)
    assert "hi" in text and "wipe" not in text
