import base64
import json

import pytest

from jac_proto.errors import LocalProtocolError
from jac_proto.model import ToolCall, ToolResult, ToolSpec
from jac_proto.responses import (
    Image,
    build_request,
    encode_request,
    image_bytes,
    json_format,
    message,
)


def sent(**fields):
    return json.loads(encode_request(build_request(**fields)))


def test_a_request_holds_only_what_was_given():
    assert sent(model="m", input="你好", temperature=0, top_p=None, new_field=[1]) == {
        **{"model": "m", "input": "你好", "temperature": 0, "new_field": [1]}
    }


def test_text_and_images_that_stand_together_make_one_message():
    [item] = sent(input=["什么?", Image("https://a.test/1.png"), Image("data:,", "low")])["input"]
    assert (item["role"], item["content"]) == (
        "user",
        [
            {"type": "input_text", "text": "什么?"},
            {"type": "input_image", "image_url": "https://a.test/1.png", "detail": "auto"},
            {"type": "input_image", "image_url": "data:,", "detail": "low"},
        ],
    )


def test_a_tool_round_trip_has_the_guides_shape():
    schema = {"type": "object", "required": ["query"]}
    request = sent(
        input=["查", ToolCall("search", {"era": "三叠纪"}, "call_1"), ToolResult("call_1", "3")],
        tools=[ToolSpec("search", "检索", schema), {"type": "web_search"}],
    )
    assert request["input"] == [
        {"type": "message", "role": "user", "content": "查"},
        {"type": "function_call", "call_id": "call_1", "name": "search"}
        | {"arguments": '{"era":"三叠纪"}'},
        {"type": "function_call_output", "call_id": "call_1", "output": "3"},
    ]
    assert request["tools"] == [
        {"type": "function", "name": "search", "description": "检索"}
        | {"parameters": schema, "strict": False},
        {"type": "web_search"},
    ]


def test_json_items_and_parts_go_unchanged():
    part = {"type": "input_file", "file_id": "f"}
    assert message("assistant", "a", part)["content"] == [
        {"type": "output_text", "text": "a"},
        part,
    ]
    assert sent(input={"role": "user", "content": "a"})["input"] == [
        {"role": "user", "content": "a"}
    ]


def test_structured_output_is_asked_for_by_schema():
    assert sent(text=json_format({"type": "object"}))["text"]["format"] == {
        **{"type": "json_schema", "name": "answer", "schema": {"type": "object"}, "strict": True}
    }


@pytest.mark.parametrize(
    ("start", "mime"),
    [
        (b"\x89PNG\r\n\x1a\n", "png"),
        (b"\xff\xd8\xff\xe0", "jpeg"),
        (b"GIF89a", "gif"),
        (b"RIFF\0\0\0\0WEBP", "webp"),
    ],
)
def test_an_images_type_comes_from_its_bytes(start, mime):
    data = start + bytes(100)
    assert image_bytes(data).url == f"data:image/{mime};base64,{base64.b64encode(data).decode()}"


def test_other_bytes_need_a_stated_type():
    with pytest.raises(LocalProtocolError, match="not a PNG"):
        image_bytes(b"RIFF\0\0\0\0WAVE")
    assert image_bytes(b"BM", "image/bmp").url == "data:image/bmp;base64,Qk0="


def test_a_lone_surrogate_is_sent_escaped():
    assert sent(input="a\udcff")["input"] == "a\udcff"


@pytest.mark.parametrize(
    "fields",
    [{"temperature": float("nan")}, {"metadata": object()}, {"input": [7]}, {"input": b"a"}],
)
def test_what_json_cannot_carry_is_refused(fields):
    with pytest.raises(LocalProtocolError):
        sent(**fields)
