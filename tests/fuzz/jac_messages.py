"""JAC messages, one a line: neither role raises, says anything unreadable, or closes twice.

A line that starts with the byte 1 is a binary message, and an empty one lets time pass.
"""

import json

from jac_proto import (
    ClientSession,
    Closed,
    Limits,
    MemoryInbox,
    MemorySource,
    ReplyWanted,
    SendFile,
    ServerSession,
    Thinking,
    ToolCall,
)
from jac_proto.limits import DEFAULT_LIMITS
from jac_proto.wire.codec import decode
from jac_proto.wire.messages import has_cap
from tests.wire.samples import SAMPLES

LIMITS = Limits(max_message_size=4096, max_json_depth=8, max_tools=3, max_conversation_size=8192)
LINES = {name: json.dumps({"type": name, **s[1]}).encode() for name, s in SAMPLES.items()}
_READY = b'{"type":"session.ready","server_caps":["file.transfer"]}'
SEEDS = [
    *(
        b"\n".join([first, line])
        for first in (LINES["session.declare"], _READY)
        for line in LINES.values()
    ),
    b'{"type":"session.declare"}\n{"type":"user.message","content":"\\ud83e"}\n'
    b'{"type":"tool.output","call_id":"c","output":1}\n\n{"type":"turn.cancel"}',
    b"\n".join([_READY, *map(LINES.get, ["assistant.chunk", "tool.call", "assistant.done"])]),
]


def act(session, now):
    """Do what a simple application would, and return the events."""
    session.run_jobs(now)
    events = session.events()
    for event in events:
        if isinstance(event, ReplyWanted):
            for output in ("a", Thinking("b"), SendFile(b"abc", "a"), ToolCall("dig", {}, "c")):
                event.reply.add(output, now)
            event.reply.finish(now)
    if session.role == "client" and session.state == "idle":
        session.send_message("hi", now)
        if has_cap(session.ready.server_caps, "file.transfer"):
            session.send_file(MemorySource("a", b"abc"), now)
    return events


def play(session, messages):
    events, now = [], 0
    for message in messages:
        if message:
            session.receive_message(message, now)
        else:
            session.handle_timer(now := now + 100)
        events += act(session, now)
        for text in session.messages_to_send():
            if isinstance(text, str):
                assert decode(text, DEFAULT_LIMITS).raw == text
    session.receive_close(None, now)
    events += act(session, now) + act(session, now)
    assert [event for event in events if isinstance(event, Closed)] == events[-1:] != []


def run(data: bytes) -> None:
    lines = data.split(b"\n")
    messages = [line if line[:1] == b"\1" else line.decode(errors="replace") for line in lines]
    for make in (ClientSession, ServerSession):
        session = make(0, limits=LIMITS, inbox=MemoryInbox(10_000))
        session._dispatcher.secrets.add("a")  # So that quotes of a key are looked for.
        play(session, messages)
