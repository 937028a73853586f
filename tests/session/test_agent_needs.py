"""Options, attachments, and what a turn tells about its tools, its usage and its failure."""

import attrs
import pytest

from jac_proto import (
    AssistantDone,
    Image,
    LocalProtocolError,
    Mailbox,
    MemoryInbox,
    MemorySource,
    ModelError,
    StoredFile,
    ToolCall,
    ToolOutcome,
    ToolRan,
    ToolResult,
    Usage,
)
from jac_proto.testing import Pair, script
from tests.session.peers import (
    CAPS,
    LATER_CAPS,
    RawClient,
    RawServer,
    assert_same_conversation,
    finish,
    refused,
    seen,
    summary,
)

PICTURE = Image("data:image/png;base64,AAAA", "low")

# Options


def test_a_turns_options_lie_over_the_sessions_for_that_turn_only(recorded):
    ours = {"temperature": 0.2, "metadata": {"a": "b"}}
    pair = recorded(script(ToolCall("none"), "a", "b"), tools=[add], client={"options": ours})
    ours["metadata"].clear()
    finish(pair, pair.client.send_message("", 0, options={"temperature": 1, "store": False}))
    pair.ask("")
    first = {"temperature": 1, "metadata": {"a": "b"}, "store": False}
    second = {"temperature": 0.2, "metadata": {"a": "b"}}
    assert [request.options for request in pair.server.requests] == [first, first, second]


@pytest.mark.parametrize(
    ("options", "naming"),
    [
        ({"model": "m"}, "'model' cannot be"),
        ({1: 2}, "1 cannot be"),
        ({"a": float("nan")}, "`options`"),
        ({"a": object()}, "`options`"),
        ([("a", 1)], "must be a dict"),
    ],
)
def test_wrong_options_raise_before_anything_is_sent(options, naming):
    raw = RawServer().accept(LATER_CAPS)
    with pytest.raises(LocalProtocolError, match=naming):
        raw.ours.send_message("", 0, options=options)
    with pytest.raises(LocalProtocolError, match=naming):
        RawServer(options=options)
    assert raw.read() == []


def test_the_server_checks_options_too():
    raw = RawClient()
    assert raw.broke(raw.send("session.declare", options={"tools": []}), 4900, "'tools'")
    raw = RawClient({"max_conversation_size": 2000}).declare()
    for options, code, naming in (
        ({"input": ""}, 4903, "'input'"),
        ({"a": "a" * 2000}, 4904, "max_conversation_size"),
    ):
        assert refused(raw.send("user.message", content="", options=options), code, "turn", naming)
    assert len(raw.ask().request.conversation) == 1


def test_options_for_a_server_that_would_ignore_them_fail_clearly():
    raw = RawServer(options={"temperature": 0})
    raw.read()
    assert summary(raw.send("session.ready", server_caps=CAPS)) == ["session.end"]
    assert "does not list session.options" in str(raw.ours.closed.cause)
    raw = RawServer(options={}).accept()
    with pytest.raises(LocalProtocolError, match=r"does not list session\.options"):
        raw.ours.send_message("", 0, options={"temperature": 0})
    raw.ours.send_message("hi", 0, options={})
    assert raw.read() == [{"type": "user.message", "content": "hi"}]


# Attachments


def test_an_image_reaches_the_model_and_makes_the_history_version_2(recorded):
    pair = recorded()
    pair.ask("plain")
    assert pair.client.history["version"] == 1
    pair.ask("look", [PICTURE])
    assert pair.server.requests[-1].message.content == ("look", PICTURE)
    assert pair.client.history["version"] == 2
    assert_same_conversation(pair)


@pytest.mark.parametrize("as_file", [True, False])
def test_an_upload_of_another_session_is_found_among_the_users_files(recorded, as_file):
    inbox = MemoryInbox()
    upload = Pair(server={"inbox": inbox}).upload(MemorySource("a.txt", b"bones"))
    pair = recorded(server={"inbox": inbox})
    assert pair.ask("read", [upload.file if as_file else upload, PICTURE]).error is None
    _, file, image = pair.server.requests[0].message.content
    assert (file.name, file.data, image) == ("a.txt", b"bones", PICTURE)
    assert_same_conversation(pair)


def test_a_file_of_this_session_needs_no_search(recorded):
    pair = recorded(server={"find_upload": lambda user, name: pytest.fail("it searched")})
    first, _ = (pair.upload(MemorySource(name, b"bones")) for name in "ab")
    assert pair.ask("read", [first.file]).error is None
    assert pair.server.requests[0].message.content[1].data == b"bones"


@pytest.mark.parametrize("whose", ["changed", "another user's"])
def test_a_file_that_the_user_does_not_have_fails_the_turn_and_leaves_nothing(whose):
    inbox = MemoryInbox()
    pair = Pair(server={"inbox": inbox})
    file = pair.upload(MemorySource("a.txt", b"bones")).file
    if whose == "changed":
        error = pair.ask("read", [attrs.evolve(file, sha256="0" * 64)]).error
        assert (error.code, pair.server.requests, pair.client.history["items"]) == (4903, [], [])
        assert_same_conversation(pair)
    else:
        named = {"type": "upload", "name": file.name, "size": file.size, "sha256": file.sha256}
        answers = (
            RawClient(inbox=inbox).declare().send("user.message", content="", attachments=[named])
        )
        assert refused(answers, 4903, "turn", "'a.txt' is not among this user's uploads")


@pytest.mark.parametrize(
    "given",
    ["a.txt", Image("file:/etc/a.png"), Image(PICTURE.url, 1), StoredFile("a", 1, "", data=b"a")],
    ids=repr,
)
def test_what_is_neither_an_upload_nor_an_image_raises(given):
    with pytest.raises(LocalProtocolError, match="not an upload that finished"):
        RawServer().accept(LATER_CAPS).ours.send_message("", 0, [given])


@pytest.mark.parametrize(
    "attachment",
    [
        {"type": "image", "url": "file:/etc/a.png"},
        {"type": "file", "name": "a", "data": ""},
        {"type": "upload", "name": "../bob/a", "size": 0, "sha256": ""},
    ],
    ids=str,
)
def test_the_server_takes_no_path_as_an_attachment(attachment):
    raw = RawClient().declare()
    assert raw.broke(raw.send("user.message", content="", attachments=[attachment]), 4900)


@pytest.mark.parametrize("given", [PICTURE, StoredFile("a", 1, "ab")], ids=["image", "file"])
def test_such_attachments_for_a_server_that_lacks_them_fail_clearly(given):
    raw = RawServer().accept()
    with pytest.raises(LocalProtocolError, match=r"does not list message\.attachments"):
        raw.ours.send_message("", 0, [given])
    assert (raw.read(), raw.ours.history["items"]) == ([], [])


# What a turn tells


def add(a: int, b: int) -> int:
    return a + b


def test_a_turn_gives_each_rounds_usage_and_what_each_tool_answered(recorded):
    first = [ToolCall("add", {"a": 1, "b": 2}, "c1"), ToolCall("add", {}, "c2"), Usage(10, 3, 1)]
    second = [Usage(20, 1), ToolCall("add", {"a": 3, "b": 4}, "c3")]
    pair = recorded(script(first, second, ["7", Usage(30, 2)]), tools=[add])
    turn = pair.ask("")
    assert turn.round_usage == [Usage(10, 3, 1), Usage(20, 1), Usage(30, 2)]
    assert turn.usage == Usage(60, 6, 1)
    kinds = [type(event) for event in seen(pair, Usage | ToolCall | ToolRan | AssistantDone)]
    assert kinds == [
        Usage,
        *[ToolCall] * 2,
        *[ToolRan] * 2,
        Usage,
        ToolCall,
        ToolRan,
        AssistantDone,
    ]
    ran = seen(pair, ToolRan)
    assert [event.call for event in ran] == turn.tool_calls
    told = [item for item in pair.server.requests[-1].conversation if isinstance(item, ToolResult)]
    assert [event.result for event in ran] == told
    assert [(each.output, each.is_error) for each in told[::2]] == [("3", False), ("7", False)]


@pytest.mark.parametrize("wanted", [True, False])
def test_a_tools_result_weighs_in_the_mailbox_unless_nobody_reads_it(wanted):
    raw, mailbox = RawServer().accept(), Mailbox()
    mailbox.wanted = wanted
    raw.ours.send_message("", 0, mailbox=mailbox), raw.call("c")
    raw.ours.answer_call(ToolOutcome(ToolCall("dig", {}, "c"), "a" * 50_000), 0)
    assert summary(raw.read()) == ["tool.output"]
    assert [type(event) for event in mailbox.events] == [ToolCall, ToolRan] * wanted
    assert mailbox.recount() // 50_000 == wanted


@pytest.mark.parametrize(
    "usage", ["1e999", "1" * 5000, '"usage"', "[]", '{"input_tokens":"x"}'], ids=len
)
def test_a_usage_of_any_shape_does_not_cost_the_call(server, usage):
    raw = server().accept()
    turn = raw.turn()
    raw.send_raw(f'{{"type":"tool.call","call_id":"c","name":"dig","usage":{usage},"more":0}}')
    raw.ours.send_tool_output("c", "", 0)
    raw.call("d")
    assert (len(turn.tool_calls), turn.round_usage, len(raw.ours.history["items"])) == (2, [], 5)


@pytest.mark.parametrize(
    "details",
    [{"status": 429, "retry_after": 1.5}, {"retry_after": 0}, {"status": 500}, {}],
    ids=str,
)
def test_a_turns_error_has_the_models_status_and_wait(recorded, details):
    error = recorded(script(ModelError("no", **details))).ask("").error
    assert (error.status, error.retry_after) == (details.get("status"), details.get("retry_after"))


def test_a_model_is_told_its_sessions_id():
    pairs = Pair(seed=1), Pair(seed=2)
    for pair in pairs:
        pair.ask("")
    ids = [pair.server.requests[0].session_id for pair in pairs]
    assert ids == [pair.client.session.ready.session_id for pair in pairs] and len(set(ids)) == 2
