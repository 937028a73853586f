"""Any bytes, as a connection's input and as a request's body, get a well-formed answer."""

import json

from jac_proto.errors import ModelError
from jac_proto.limits import Limits
from jac_proto.model import Thinking, ToolCall
from jac_proto.responses.server import ResponseReply, Site

_HEAD = b"POST /v1/responses HTTP/1.1\r\nHost: h\r\n"
_LIMITS = Limits(max_head_size=512, max_body_size=4096, max_json_depth=16, max_tools=4)

SEEDS = [
    b'{"input":"hi","stream":true,"reasoning":{"effort":"low"},"temperature":0.5}',
    b'{"input":[{"role":"user","content":[{"type":"input_text","text":"\\ud83e"},'
    b'{"type":"input_image","image_url":"data:,","detail":"low"}]},{"id":"rs_1_0"}]}',
    b'{"input":[{"type":"function_call","call_id":"c","name":"f","arguments":"{\\"a\\":1}"},'
    b'{"type":"function_call_output","call_id":"c","output":"3"}],"metadata":{"a":1e9},'
    b'"tools":[{"type":"function","name":"f","parameters":{}}],'
    b'"tool_choice":{"type":"allowed_tools","tools":[{"type":"function","name":"f"}]}}',
    b'{"input":"a","text":{"format":{"type":"json_schema","name":"n","schema":{}}}}',
    b'{"previous_response_id":"resp_1","include":["reasoning.encrypted_content"]}',
    b'{"input":[{"role":"user","content":[{"type":"input_file","filename":"a.pdf",'
    b'"file_data":"data:a/b;base64,YQ=="},{"type":"input_file","file_url":"data:,%41"}]},'
    b'{"type":"compaction","encrypted_content":"jac-summary-1:YQ=="},{"type":"reasoning"}]}',
    b'{"input":[{"type":"additional_tools","role":"developer","tools":[{"type":"namespace",'
    b'"name":"n","tools":[{"type":"custom","name":"c","format":{"type":"grammar"}}]}]},'
    b'{"type":"custom_tool_call","call_id":"c","name":"c","namespace":"n","input":"a"},'
    b'{"type":"custom_tool_call_output","call_id":"c","output":[]}],"tools":[{"type":"x"}],'
    b'"tool_choice":{"type":"custom","name":"c","namespace":"n"}}',
    b'{"model":"m","instructions":"\xc3\xa9","input":[{"type":"agent_message","content":['
    b'{"type":"encrypted_content","encrypted_content":"a"}]},{"type":"mcp_call","id":"m"},'
    b'{"type":"function_call_output","name":"f","output":"a"},{"type":"compaction_trigger"}]}',
    b'{"model":"m","input":[{"type":"message","role":"developer","content":"a"},{"type":'
    b'"reasoning","summary":[{"type":"summary_text","text":"a"}],"encrypted_content":"a"}]}',
    b"limit=1&order=asc&after=item_1&stream=true",
    b"DELETE /v1/responses/resp_%ff HTTP/1.1\r\nHost: h\r\n\r\n",
    _HEAD + b'Expect: 100-continue\r\nContent-Length: 13\r\n\r\n{"input":"a"}',
    _HEAD + b'Transfer-Encoding: chunked\r\n\r\nd\r\n{"input":"a"}\r\n0\r\nA: b\r\n\r\n',
    b"HEAD /health HTTP/1.1\r\nHost: h\r\n\r\nGET /v1/models HTTP/1.0\r\n\r\n",
    b"GET /jac/v1/session HTTP/1.1\r\nHost: h\r\nUpgrade: websocket\r\n\r\n\x81\x80",
]


def run(data: bytes) -> None:
    site = Site(lambda key: "user", lambda: 0, limits=_LIMITS, random=bytes)
    for path in ("/v1/responses", "/v1/responses/compact"):
        _as_body(site, path, data)
    # With no randomness every response has this id, so these find the body above if it was taken.
    stored = "/v1/responses/resp_" + "00" * 16
    query = data.decode("latin-1")
    for target in (stored, f"{stored}/input_items", f"{stored}/input_items?{query}"):
        exchange = site.route("GET", target, [], 0)
        exchange.end_body(0)
        json.loads(exchange.take(1 << 20), parse_constant=_refuse)
    _as_connection(site, data)


def answer(reply):
    """Act as a plain model, whose reading of its request may be what finds that to be bad."""
    request = reply.request
    try:
        json.dumps([request.raw, request.options, request.instructions], allow_nan=False)
        calls = [ToolCall(tool.name[:100], {"input": "a"}) for tool in request.tools]
        outputs = [Thinking("hm"), request.message.text, *(calls or [ToolCall("f", {}, "id")])]
    except ModelError as error:
        assert error.status == 400
        return reply.fail(error, 0)
    for output in outputs:
        reply.add(output, 0)
    reply.finish(0)


def _refuse(constant):
    raise AssertionError(f"we wrote {constant}, which is not JSON")


def _as_body(site, path, data):
    exchange = site.route("POST", path, [], 0)
    exchange.receive_body(data, 0)
    if reply := exchange.end_body(0):
        json.loads(data.decode("utf-8-sig"), parse_int=str)  # Even what stays undecoded is JSON.
        answer(reply)
    body = b"".join(iter(lambda: exchange.take(512), b"")).decode()
    assert exchange.done
    assert exchange.answer.status in ((200, 400, 500) if reply else (400, 413))
    lines = [line[6:] for line in body.splitlines() if line.startswith("data: {")]
    for text in lines or [body]:
        json.loads(text, parse_constant=_refuse)


def _as_connection(site, data):
    http = site.connection(0)
    step = 1 + len(data) % 97
    pieces = [data[start : start + step] for start in range(0, len(data), step)]
    while (deadline := http.next_deadline()) is not None:
        if pieces:
            http.receive_data(pieces.pop(0), 0)
        else:
            http.handle_timer(deadline)
        for event in http.events():
            if isinstance(event, ResponseReply):
                answer(event)
        while http.data_to_send():
            pass
    assert http.state in ("closed", "upgraded")
