"""Stored histories: both roles refuse the same ones, and what is taken comes out the same again."""

import json
from pathlib import Path

from jac_proto import ClientSession, Limits, LocalProtocolError, ReplyWanted, ServerSession
from jac_proto.session.history_parts import split_history

LIMITS = Limits(max_tools=3)
SEEDS = [
    *((Path(__file__).parents[1] / f"session/version-{n}.history.json").read_bytes() for n in "12"),
    b'{"version":1,"items":[{"type":"message","role":"user","content":"\\ud83e"}]}',
    b'{"version":1.0,"items":[],"owner":null}',
]


def run(data: bytes) -> None:
    try:
        value = json.loads(data)
        declare = json.dumps({"type": "session.declare", "history": value})
    except (ValueError, RecursionError):
        return
    server = ServerSession(0, "ann", limits=LIMITS)
    server.receive_messages([declare, '{"type":"user.message","content":"hi"}'], 0)
    server.run_jobs(0)
    asked = any(isinstance(event, ReplyWanted) for event in server.events())
    assert asked != bool(server.closed)
    try:
        history = ClientSession(0, history=value, limits=LIMITS).history
    except LocalProtocolError:
        assert not asked
        return
    assert ClientSession(0, history=json.loads(json.dumps(history))).history == history
    parts = split_history(history, Limits(max_message_size=200))
    server = ServerSession(0, "ann", limits=LIMITS)
    server.receive_message('{"type":"session.declare","history_follows":true}', 0)
    server.receive_messages([part.decode() for part in parts], 0)
    assert server.state == "idle" or not asked
