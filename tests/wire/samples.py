"""One of each message with all of its fields, as a value and as JSON."""

from jac_proto.model import Module, ToolCall, ToolSpec, Usage
from jac_proto.wire import messages as m

_TOOL = m.ToolEntry("function", ToolSpec("dig", "Digs.", {"type": "object"}))
_TOOL_JSON = {
    "type": "function",
    "function": {"name": "dig", "description": "Digs.", "parameters": {"type": "object"}},
}
_REASONING = {"expose": "always", "effort": "low", "depth": 2}
_USAGE = {"input_tokens": 3, "output_tokens": 2, "thinking_tokens": 1}
_POSITION = {"transfer_id": 2, "offset": 9}
_IMAGE = {"type": "image", "url": "https://a.example/a.png", "detail": "low"}
_UPLOAD = {"type": "upload", "name": "a", "mime": "text/plain", "size": 3, "sha256": "ab"}

SAMPLES = {
    "session.declare": (
        m.SessionDeclare(
            "1.1",
            "rex",
            {"os": None},
            (_TOOL,),
            (Module("a", "b", "c"),),
            m.Reasoning(**_REASONING),
            ["file.transfer"],
            "Be brief.",
            options={"temperature": 0.2},
        ),
        {
            "version": "1.1",
            "model": "rex",
            "environment": {"os": None},
            "tools": [_TOOL_JSON],
            "modules": [{"name": "a", "content": "b", "language": "c"}],
            "reasoning": _REASONING,
            "client_caps": ["file.transfer"],
            "instructions": "Be brief.",
            "options": {"temperature": 0.2},
        },
    ),
    "session.history": (m.HistoryPart("{}\n", True), {"text": "{}\n", "more": True}),
    "session.resume": (
        m.SessionResume("t", 3, 2, (m.FilePosition(2, 9),)),
        {"resume_token": "t", "received": 3, "attempt": 2, "files": [_POSITION]},
    ),
    "session.resumed": (
        m.SessionResumed(1, (m.FilePosition(2, 9),)),
        {"received": 1, "files": [_POSITION]},
    ),
    "session.ack": (m.SessionAck(1), {"received": 1}),
    "session.memo": (m.SessionMemo(), {}),
    "session.compact": (m.SessionCompact(), {}),
    "session.ready": (
        m.SessionReady("s", ("dig",), m.Reasoning(**_REASONING), ["x"], "o", "t"),
        {
            "session_id": "s",
            "accepted_tools": ["dig"],
            "reasoning": _REASONING,
            "server_caps": ["x"],
            "owner": "o",
            "resume_token": "t",
        },
    ),
    "user.message": (
        m.UserMessage("你好", (1, m.Attachment(**_IMAGE), m.Attachment(**_UPLOAD)), {"top_p": 1}),
        {"content": "你好", "attachments": [1, _IMAGE, _UPLOAD], "options": {"top_p": 1}},
    ),
    "assistant.chunk": (
        m.AssistantChunk("a", "b", [{"index": 0}], 1),
        {"seq": 1, "delta": {"content": "a", "thinking": "b", "tool_calls": [{"index": 0}]}},
    ),
    "tool.call": (
        ToolCall("dig", {"a": None}, "c"),
        {"call_id": "c", "name": "dig", "arguments": {"a": None}},
    ),
    "tool.output": (
        m.ToolOutput("c", [None], True),
        {"call_id": "c", "output": [None], "is_error": True},
    ),
    "tool.update": (m.ToolUpdate((_TOOL,), ("a",)), {"add": [_TOOL_JSON], "remove": ["a"]}),
    "assistant.done": (
        m.AssistantDone(
            Usage(3, 2, 1), {"chunks": 1}, m.SessionUsage(5), "length", m.Compacted("s", 1)
        ),
        {
            "usage": _USAGE,
            "stats": {"chunks": 1},
            "session_usage": {"total_tokens": 5},
            "finish_reason": "length",
            "compacted": {"summary": "s", "kept_turns": 1},
        },
    ),
    "turn.cancel": (m.TurnCancel(), {}),
    "session.end": (m.SessionEnd("bye", True), {"reason": "bye", "reconnect": True}),
    "error": (
        m.ErrorMessage(4302, "deep", "turn", Usage(3, 2, 1), status=429, retry_after=1.5),
        {"code": 4302, "message": "deep", "scope": "turn", "usage": _USAGE}
        | {"status": 429, "retry_after": 1.5},
    ),
    "file.offer": (
        m.FileOffer(1, "a", 3, "text/plain", "ab", m.FileMeta(m.Resume("t"))),
        {
            "transfer_id": 1,
            "name": "a",
            "size": 3,
            "mime": "text/plain",
            "sha256": "ab",
            "meta": {"resume": {"token": "t"}},
        },
    ),
    "file.accept": (
        m.FileAccept(1, 9, 2, 4, m.FileMeta(m.Resume("t", "ab"))),
        {
            "transfer_id": 1,
            "credit": 9,
            "offset": 2,
            "max_chunk": 4,
            "meta": {"resume": {"token": "t", "sha256": "ab"}},
        },
    ),
    "file.reject": (m.FileReject(1, "too_many"), {"transfer_id": 1, "reason": "too_many"}),
    "file.data": (m.FileData(1, 0, b"\xff\xfe\0"), {"transfer_id": 1, "offset": 0, "data": "//4A"}),
    "file.ack": (m.FileAck(1, 2, 3), {"transfer_id": 1, "offset": 2, "credit": 3}),
    "file.complete": (
        m.FileComplete(1, "ab", "a"),
        {"transfer_id": 1, "sha256": "ab", "name": "a"},
    ),
    "file.cancel": (m.FileCancel(1, "timeout"), {"transfer_id": 1, "reason": "timeout"}),
}

REPORTED = {
    "session.declare": ["version", "client_caps"],
    "session.ready": [
        "session_id",
        "accepted_tools",
        "reasoning",
        "server_caps",
        "owner",
        "resume_token",
    ],
    "assistant.chunk": ["seq"],
    "assistant.done": ["usage", "stats", "session_usage", "finish_reason", "compacted"],
    "session.end": ["reason", "reconnect"],
    "error": [
        "code",
        "message",
        "scope",
        "usage",
        "model_code",
        "withdrawn",
        "file",
        "status",
        "retry_after",
    ],
    "file.offer": ["mime"],
    "file.reject": ["reason"],
    "file.complete": ["name"],
    "file.cancel": ["reason"],
}
"""The fields that may have any shape."""
