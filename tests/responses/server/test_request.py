import hashlib
import json

import pytest

from jac_proto.errors import ModelError
from jac_proto.model import Image, Message, StoredFile, ToolCall, ToolResult, ToolSpec
from tests.responses.server.support import WEATHER, Call, key_of, make_site

CALL = {"type": "function_call", "call_id": "c1", "name": "weather", "arguments": '{"at": "北京"}'}
OUTPUT = {"type": "function_call_output", "call_id": "c1", "output": "sunny"}


def asked(**fields):
    return Call({"input": "hi", **fields}).reply.request


def said(*parts):
    return {"input": [{"role": "user", "content": list(parts)}]}


def image(**fields):
    return {"type": "input_image", **fields}


def file(**fields):
    return {"type": "input_file", **fields}


def test_a_string_is_the_users_message():
    request = asked(input="你好", model="m", instructions="be brief")
    assert request.conversation == (Message("user", ("你好",)),)
    assert (request.user, request.model, request.instructions) == ("ann", "m", "be brief")
    assert (request.effort, request.depth, request.options) == (None, 5, {})


def test_images_and_text_keep_their_order():
    body = said(
        image(image_url="https://example.com/a.png"),
        {"type": "input_text", "text": "and"},
        image(image_url="data:image/png;base64,AAAA", detail="low"),
    )
    assert asked(**body).message.content == (
        Image("https://example.com/a.png"),
        "and",
        Image("data:image/png;base64,AAAA", "low"),
    )


def test_an_earlier_output_can_be_sent_back_as_input():
    parts = [{"type": "output_text", "text": "a"}, {"type": "refusal", "refusal": "b"}]
    items = [
        {"type": "reasoning", "id": "rs_1", "summary": []},
        {"type": "message", "id": "m", "role": "assistant", "content": parts},
        CALL,
        {**CALL, "call_id": "c2", "arguments": ""},
        OUTPUT,
        {**OUTPUT, "call_id": "c2", "output": [{"type": "input_text", "text": t} for t in "xy"]},
    ]
    assert asked(input=items).conversation == (
        Message("assistant", ("a", "b")),
        ToolCall("weather", {"at": "北京"}, "c1"),
        ToolCall("weather", {}, "c2"),
        ToolResult("c1", "sunny"),
        ToolResult("c2", "xy"),
    )


@pytest.mark.parametrize(
    ("fields", "mime"),
    [
        ({"file_data": "data:application/pdf;base64,JVBERi0x"}, "application/pdf"),
        ({"file_data": "JVBE\r\nRi0x\n"}, None),
        ({"file_url": "DATA:text/plain;charset=utf-8,%25PDF-1"}, "text/plain"),
    ],
)
def test_a_file_reaches_the_model_as_an_upload_does(fields, mime):
    digest = hashlib.sha256(b"%PDF-1").hexdigest()
    request = asked(**said(file(filename="../化石.pdf", **fields)))
    assert request.attachments == [StoredFile("化石.pdf", 6, digest, mime, data=b"%PDF-1")]


def test_a_tools_output_may_hold_images_and_files():
    text = {"type": "input_text", "text": "here"}
    output = [image(image_url="data:,"), text, file(file_data="YQ==")]
    result = asked(input=[CALL, {**OUTPUT, "output": output}]).conversation[1]
    picture, document = result.attachments
    assert (result.output, picture, document.data) == ("here", Image("data:,"), b"a")


@pytest.mark.parametrize("arguments", ['{"cut', '{"port":"Cork"} done', "[]"])
def test_a_past_call_with_broken_arguments_does_not_block_the_conversation(arguments):
    call = Call({"input": [{**CALL, "arguments": arguments}, OUTPUT]})
    assert call.reply.request.conversation[0] == ToolCall("weather", {}, "c1")
    assert call.reply.request.raw["input"][0]["arguments"] == arguments
    assert call.answer("sorry").status == 200


def test_records_of_another_models_work_do_not_block_it_either():
    items = [{"type": "web_search_call", "id": "ws_1"}, {"role": "user", "content": "and?"}]
    assert Call({"input": items, "include": ["web_search_call.results"]}).answer("so").status == 200


@pytest.mark.parametrize(
    "input",
    [
        "hi",
        [
            {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "sealed"},
            {"role": "assistant", "content": [{"type": "vendor:part"}], "phase": "commentary"},
            {"type": "vendor:item", "n": None},
        ],
    ],
)
def test_raw_is_the_request_as_it_came(input):
    body = {"input": input, "top_logprobs": 2, "store": None, "reasoning": {"context": "all"}}
    assert Call(body).reply.request.raw == body


def test_raw_has_its_history_and_references_expanded_into_whole_items():
    site = make_site()
    earlier = [
        {"type": "reasoning", "summary": [], "x": 1},
        {"role": "user", "content": "a", "y": 2},
    ]
    first = Call({"input": earlier}, site).answer("b").json
    body = {"previous_response_id": first["id"], "input": [{"id": first["output"][0]["id"]}]}
    assert Call(body, site).reply.request.raw == {"input": earlier + first["output"] * 2}


def test_tools_reach_the_model():
    full = {"type": "function", "name": "b", "description": "d", "parameters": {"type": "object"}}
    assert asked(tools=[WEATHER, full]).tools == (
        ToolSpec("weather"),
        ToolSpec("b", "d", {"type": "object"}),
    )


@pytest.mark.parametrize(
    ("effort", "depth"),
    [("none", 0), ("minimal", 0), ("low", 2), ("high", 8), ("xhigh", 8), ("max", 8), ("new", 5)],
)
def test_effort_sets_the_depth(effort, depth):
    request = asked(reasoning={"effort": effort})
    assert (request.effort, request.depth) == (effort, depth)


def test_other_fields_are_the_models_options():
    options = {"temperature": 0.5, "tool_choice": "none", "top_k": 3, "metadata": {"a": "b"}}
    ours = {"stream": True, "store": True, "include": ["reasoning.encrypted_content"]}
    assert asked(**options, **ours, top_p=None, background=False).options == options


def test_a_wish_not_to_be_stored_reaches_the_model_and_so_an_upstream():
    assert asked(store=False).options == {"store": False}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": None}, "input"),
        ({"input": []}, "input"),
        ({"input": 7}, "input"),
        ({"input": [{"type": "reasoning", "summary": []}]}, "input"),
        ({"input": ["hi"]}, "input[0]"),
        ({"input": [{"content": "x"}]}, "input[0].role"),
        ({"input": [{"role": "tool", "content": "x"}]}, "input[0].role"),
        ({"input": [{"role": "user"}]}, "input[0].content"),
        ({"input": [CALL, {"type": "local_shell_call_output", "id": "o"}]}, "input[1].type"),
        ({"input": [{**CALL, "arguments": {}}]}, "input[0].arguments"),
        ({"input": [OUTPUT]}, "input[0].call_id"),
        ({"input": [{"id": "msg_gone_0"}]}, "input[0].id"),
        (said("text"), "input[0].content[0]"),
        (said({"type": "input_text"}), "input[0].content[0].text"),
        (said({"type": "input_file", "file_data": "A!"}), "input[0].content[0].file_data"),
        (said(file(file_data="data:text/plain")), "input[0].content[0].file_data"),
        (said(file(file_id="file-1")), "input[0].content[0].file_id"),
        (said(file(file_url="https://example.com/a.pdf")), "input[0].content[0].file_url"),
        (said(file(file_url="file:///a.pdf")), "input[0].content[0].file_url"),
        (said({"type": "input_audio"}), "input[0].content[0].type"),
        ({"truncation": "middle"}, "truncation"),
        (said(image(file_id="f")), "input[0].content[0].file_id"),
        (said(image(image_url="file:///fossil.png")), "input[0].content[0].image_url"),
        ({"tools": [{"type": "function", "function": {"name": "a"}}]}, "tools[0].name"),
        ({"tools": [WEATHER, WEATHER]}, "tools[1].name"),
        ({"tools": [{**WEATHER, "parameters": "{}"}]}, "tools[0].parameters"),
        ({"tool_choice": "always"}, "tool_choice"),
        ({"tool_choice": WEATHER}, "tool_choice.name"),
        (
            {"tool_choice": {"type": "allowed_tools", "tools": [WEATHER]}},
            "tool_choice.tools[0].name",
        ),
        ({"text": {"format": {"type": "json_schema", "name": "n"}}}, "text.format.schema"),
        ({"reasoning": "high"}, "reasoning"),
        ({"temperature": 2.5}, "temperature"),
        ({"temperature": True}, "temperature"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"stream": "true"}, "stream"),
        ({"model": 1}, "model"),
        ({"previous_response_id": ["a"]}, "previous_response_id"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"prompt": {"id": "p"}}, "prompt"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"include": ["message.output_text.logprobs"]}, "include[0]"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(fields, param):
    call = Call({"input": "hi", **fields})
    if call.reply:  # A gateway could have honoured it.
        call.answer("plain")
    assert call.status == 400
    assert (call.error["param"], call.error["type"]) == (param, "invalid_request_error")
    assert call.error["message"].startswith(param + " ")


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b'{"input":"\xff"}', b'{"input":"a","top_p":NaN}', b"input=hi"]
)
def test_a_body_that_is_no_json_object_is_refused(body):
    call = Call(body)
    assert (call.status, call.error["code"]) == (400, "invalid_json")


def test_a_body_saved_with_a_bom_and_crlf_is_read():
    assert Call(b'\xef\xbb\xbf{\r\n"input": "hi"\r\n}\r\n').reply.request.message.text == "hi"


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize(
    ("limit", "value", "under", "over"),
    [
        ("max_body_size", 20, {"input": "1234567"}, {"input": "12345678"}),
        ("max_json_depth", 9, {"input": "a", "x": nested(8)}, {"input": "a", "x": nested(9)}),
        ("max_json_items", 50, {"input": "a", "x": [0] * 48}, {"input": "a", "x": [0] * 49}),
        ("max_conversation_size", 10_000, {"input": "a" * 9000}, {"input": "a" * 10_000}),
        (
            "max_tools",
            1,
            {"input": "a", "tools": [WEATHER]},
            {"input": "a", "tools": [WEATHER, {**WEATHER, "name": "b"}]},
        ),
    ],
)
def test_a_request_passes_under_a_limit_and_is_refused_by_its_name_over_it(
    limit, value, under, over
):
    site = make_site(**{limit: value})
    assert Call(under, site).reply
    call = Call(over, site)
    assert (call.reply, call.error["code"]) == (None, limit)
    assert f"{limit} ({value})" in call.error["message"]


def test_the_values_inside_arguments_count_towards_the_conversation():
    call = {**CALL, "arguments": json.dumps({"a": [0] * 100})}
    site = make_site(max_conversation_size=10_000)
    assert Call({"input": [call]}, site).answer("ok").status == 200
    assert Call({"input": [call] * 2}, site).answer("ok").error["code"] == "max_conversation_size"


def test_tools_count_towards_the_conversation():
    body = {"input": "a", "tools": [{**WEATHER, "description": "a" * 10_000}]}
    call = Call(body, make_site(max_conversation_size=10_000))
    assert (call.answer("ok") if call.reply else call).error["code"] == "max_conversation_size"


@pytest.mark.parametrize("first", ["plain", {"type": "web_search_call"}])
def test_arguments_that_nest_too_deep_are_refused_once_they_are_read(first):
    deep = {**CALL, "arguments": json.dumps({"a": nested(200)})}
    call = Call({"input": [deep]}).answer(first, ToolCall("f"))
    assert (call.status, call.error["code"]) == (400, "max_json_depth")


@pytest.mark.parametrize("field", ["tools", "raw", "conversation"])
def test_a_model_that_reads_a_number_too_large_for_a_float_gets_the_refusal_to_raise(field):
    tool = b'{"type":"function","name":"f","parameters":{"maximum":1e999}}'
    request = Call(b'{"input":"a","tools":[%b]}' % tool).reply.request
    with pytest.raises(ModelError) as caught:
        getattr(request, field)
    assert (caught.value.status, caught.value.code) == (400, "invalid_json")


def test_a_model_sees_the_clients_headers_but_not_its_key_or_the_framing():
    headers = [*key_of("ann"), (b"session-id", b"s1"), (b"x-tag", b"a"), (b"x-tag", b"b")]
    headers += [(b"host", b"h"), (b"content-length", b"14"), (b"cookie", b"secret")]
    site = make_site()
    exchange = site.route("POST", "/v1/responses", headers, 0)
    exchange.receive_body(b'{"input":"hi"}', 0)
    session = site.session("ann", 0, headers)
    session.receive_message('{"type":"response.create","input":"hi"}', 0)
    for reply in (exchange.end_body(0), *session.events()):
        assert reply.request.headers == {"session-id": "s1", "x-tag": "a, b"}
        assert "s1" not in repr(reply.request)


def test_counting_tokens_is_refused_by_name():
    call = Call({"model": "m", "input": "hi"}, path="/v1/responses/input_tokens")
    assert (call.status, call.error["code"]) == (404, "unsupported_endpoint")
    assert "input_tokens" in call.error["message"]
