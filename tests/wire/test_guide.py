"""Every JAC example in the service's guide, as printed and as a looser writer might send it."""

import json
import re

import pytest

from jac_proto import ToolResult, Usage
from jac_proto.model import ToolCall
from tests.session.peers import ByteClient, ByteServer, RawClient, RawServer

OPTIONAL = {
    "tool.output": ["is_error"],
    "assistant.done": ["stats", "finish_reason"],
    "assistant.chunk": [],
    "tool.call": [],
}
INNER = {"delta": ["thinking", "tool_calls"], "usage": ["thinking_tokens"]}


@pytest.fixture(scope="module")
def examples(shared_data):
    """The text of each example, by its type."""
    guide = (shared_data.parent / "sources" / "jac-guide.zh.txt").read_text(encoding="utf-8")
    found = {}
    for arrow in re.finditer(r"[SC]→[SC] (?=\{)", guide):
        value, end = json.JSONDecoder().raw_decode(guide, arrow.end())
        found[value["type"]] = guide[arrow.end() : end]
    assert found.keys() == OPTIONAL.keys()
    return found


def adding(text, extra):
    message = json.loads(text)
    for name in INNER.keys() & message.keys():
        message[name] |= extra(INNER[name])
    return json.dumps(message | extra(OPTIONAL[message["type"]]), ensure_ascii=True)


VARIANTS = {
    "as printed": lambda text: text,
    "unknown fields": lambda text: adding(text, lambda _: {"new": [{"type": 1}]}),
    "nulls": lambda text: adding(text, dict.fromkeys),
    "another order": lambda text: json.dumps(
        json.loads(text, object_pairs_hook=lambda pairs: dict(reversed(pairs)))
    ),
    "a lone surrogate": lambda text: adding(text, lambda _: {"\ud83e": "\udd96"}),
}
variants = pytest.mark.parametrize("vary", VARIANTS.values(), ids=VARIANTS)


@variants
@pytest.mark.parametrize("server", [RawServer, ByteServer])
def test_our_client_plays_the_guides_tool_loop(examples, vary, server):
    raw = server().accept()
    result = raw.turn()
    raw.send_raw(vary(examples["tool.call"]))
    raw.ours.send_tool_output("call_1", {"count": 3}, 0)
    assert raw.read() == [json.loads(examples["tool.output"])]
    raw.send_raw(vary(examples["assistant.chunk"]))
    raw.send_raw(vary(examples["assistant.done"]))
    call, chunk, done = events = raw.events()
    assert call == ToolCall("search_fossil", {"era": "三叠纪"}, "call_1")
    assert (chunk.seq, result.text, result.usage) == (9, "共找到 3 条记录……", Usage(120, 88))
    assert (done.session_usage.total_tokens, result.finish_reason) == (208, "stop")
    names = "tool.call", "assistant.chunk", "assistant.done"
    assert [event.raw for event in events] == [vary(examples[name]) for name in names]


@variants
@pytest.mark.parametrize("client", [RawClient, ByteClient])
def test_our_server_plays_the_guides_tool_loop(examples, vary, client):
    raw = client().declare()
    call = ToolCall("search_fossil", {"era": "三叠纪"})
    assert raw.model(raw.ask(), call) == [json.loads(examples["tool.call"])]
    assert raw.send_raw(vary(examples["tool.output"])) == []
    reply = raw.reply()
    assert reply.request.conversation[-1] == ToolResult("call_1", '{"count":3}')
    chunk, done = raw.model(reply, "共找到 3 条记录……", Usage(120, 88))
    assert chunk == json.loads(examples["assistant.chunk"]) | {"seq": 1}
    printed = json.loads(examples["assistant.done"])
    assert done["usage"].items() >= printed["usage"].items()
    assert done["session_usage"] == printed["session_usage"]
