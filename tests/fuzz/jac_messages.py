"""JAC messages, one a line: neither role raises, says anything unreadable, or closes twice.

A line that starts with the byte 1 is a binary message, and an empty one lets time pass. The line
`cut` loses the connection, after which a client dials and a server takes a `session.resume`.
"""

import contextlib
import json

import attrs

from jac_proto import (
    ClientSession,
    Closed,
    ConnectionLost,
    ConnectionWanted,
    Limits,
    MemoryInbox,
    MemorySource,
    ReplyWanted,
    ResumeWanted,
    SendFile,
    ServerSession,
    Thinking,
    ToolCall,
)
from jac_proto.errors import LimitExceeded
from jac_proto.limits import DEFAULT_LIMITS
from jac_proto.wire.codec import Malformed, decode
from jac_proto.wire.codes import RESUMABLE_CAPS
from jac_proto.wire.messages import SessionResume, has_cap
from tests.wire.samples import SAMPLES

LIMITS = Limits(max_message_size=4096, max_json_depth=8, max_tools=3, max_conversation_size=8192)
LINES = {name: json.dumps({"type": name, **s[1]}).encode() for name, s in SAMPLES.items()}
_READY = b'{"type":"session.ready","server_caps":["file.transfer"]}'
_DECLARE = b'{"type":"session.declare","client_caps":["session.resume","file.transfer"]}'
_RESUMABLE = json.dumps(
    {"type": "session.ready", "server_caps": RESUMABLE_CAPS, "resume_token": "t"}
).encode()
_RESUME = b'{"type":"session.resume","resume_token":"","received":0,"files":[]}'
_NO_SESSION = b'{"type":"error","code":4907,"scope":"session"}'
_ASK = b'{"type":"user.message","content":"hi"}'
SEEDS = [
    *(b"\n".join([_RESUMABLE, b"cut", line]) for line in LINES.values()),
    b"\n".join([_RESUMABLE, b"cut", LINES["session.resumed"], LINES["assistant.done"]]),
    b"\n".join([_RESUMABLE, b"cut", _NO_SESSION, b"cut", _RESUMABLE, LINES["session.ack"]]),
    b"\n".join([_RESUMABLE, LINES["session.end"], b"cut", _READY, LINES["session.memo"]]),
    b"\n".join([_DECLARE, _ASK, b"cut", _RESUME, LINES["turn.cancel"], LINES["session.compact"]]),
    b"\n".join(
        [_DECLARE, _ASK, LINES["session.ack"], b"cut", LINES["session.resume"], b"cut", b""]
    ),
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
        elif isinstance(event, ConnectionWanted):
            session.open(now)
        elif isinstance(event, ResumeWanted):
            session.refuse_resume(now)
    if session.role == "client" and session.state == "idle":
        session.send_message("hi", now)
        if has_cap(session.ready.server_caps, "session.compact"):
            session.compact(now)
        if has_cap(session.ready.server_caps, "file.transfer"):
            session.send_file(MemorySource("a", b"abc"), now)
    return events


def resume(server, text, now):
    """Give a detached server the request in `text` with its own token, if that is a request."""
    with contextlib.suppress(Malformed, LimitExceeded):
        if isinstance(request := decode(text, LIMITS), SessionResume):
            request = attrs.evolve(request, resume_token=server.resume_token)
            server.take_over(ResumeWanted(server.user, request), now)


def play(session, messages):
    events, now = [], 0
    for message in messages:
        if message == "cut":
            session.receive_close(ConnectionLost("cut"), now)
            session.handle_timer(now := now + 3)
        elif session.role == "server" and session.detached and message and type(message) is str:
            resume(session, message, now)
        elif message:
            session.receive_message(message, now)
        else:
            session.handle_timer(now := now + 100)
        events += act(session, now)
        for text in session.messages_to_send():
            if isinstance(text, str):
                assert decode(text, DEFAULT_LIMITS).raw == text
    session.receive_close(None, now)
    if session.detached:
        session.end(now)
    events += act(session, now) + act(session, now)
    assert [event for event in events if isinstance(event, Closed)] == events[-1:] != []


def run(data: bytes) -> None:
    lines = data.split(b"\n")
    messages = [line if line[:1] == b"\1" else line.decode(errors="replace") for line in lines]
    for make, option in (ClientSession, "reconnect"), (ServerSession, "resumable"):
        session = make(0, limits=LIMITS, inbox=MemoryInbox(10_000), **{option: True})
        session._dispatcher.secrets.add("a")  # So that quotes of a key are looked for.
        play(session, messages)
