"""No messages and no bytes, split anywhere, make a session raise or close other than once."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from wsproto.events import BytesMessage, TextMessage

from jac_proto import (
    ClientConnection,
    ClientSession,
    Closed,
    MemoryInbox,
    ServerConnection,
    ServerSession,
)
from tests.fuzz import binary_frames
from tests.fuzz.jac_messages import LIMITS, act, play
from tests.session.peers import CAPS, ByteClient, ByteServer
from tests.wire.samples import SAMPLES

VALUES = [None, 0, 1, 2, -1, 2**70, 1.5, True, "", "c", "turn", "\ud83e", "a" * 5000, [], [1], {}]
VALUES += [[None], [{}], {"resume": {"token": "\ud83e"}}, json.loads("[" * 9 + "]" * 9)]
OPENING = {
    "server": ['{"type":"session.declare"}', '{"type":"user.message","content":""}'],
    "client": [json.dumps({"type": "session.ready", "server_caps": CAPS})],
}
OF_THE_OTHER = {"server": ("assistant", "tool.call", "session"), "client": ("user", "session")}


@st.composite
def plausible(draw, role):
    """A real message, at times with one odd field."""
    names = [name for name in SAMPLES if not name.startswith(OF_THE_OTHER[role])]
    name = draw(st.sampled_from(names * 5 + list(SAMPLES)))
    fields = {"type": name, **SAMPLES[name][1], "transfer_id": draw(st.integers(1, 4))}
    if draw(st.booleans()):
        fields[draw(st.sampled_from(sorted(fields)))] = draw(st.sampled_from(VALUES))
    return json.dumps(fields)


def scripts(role):
    odd = st.sampled_from(["", "x", *binary_frames.SEEDS])
    messages = st.lists(st.one_of(*[plausible(role) for _ in range(4)], odd), max_size=12)
    return messages.map(lambda rest: OPENING[role] + rest)


@pytest.mark.parametrize("make", [ClientSession, ServerSession])
@settings(max_examples=200)
@given(data=st.data())
def test_any_messages_give_exactly_one_closed(make, data):
    session = make(0, limits=LIMITS, inbox=MemoryInbox())
    play(session, data.draw(scripts(session.role)))


def feed(connection, stream, size):
    for start in range(0, len(stream), size):
        connection.receive_data(memoryview(stream)[start : start + size], 0)
    connection.receive_eof(0)
    connection.data_to_send()
    events = act(connection.session, 0) + act(connection.session, 0)
    assert [event for event in events if isinstance(event, Closed)] == events[-1:] != []
    return [getattr(event, "raw", type(event)) for event in events]


@pytest.mark.parametrize(("peer", "role"), [(ByteClient, "server"), (ByteServer, "client")])
@settings(max_examples=60)
@given(data=st.data(), size=st.integers(1, 200), flip=st.none() | st.integers(0, 10_000))
def test_any_bytes_give_the_same_events_however_they_are_split(peer, role, data, size, flip):
    whole, split = peer(), peer()
    messages = data.draw(scripts(role))
    events = [TextMessage(m) if isinstance(m, str) else BytesMessage(m) for m in messages]
    stream = bytearray(b"".join(map(whole.socket.send, events)))
    if flip is not None:
        stream[flip % len(stream)] ^= 1 << flip % 8
    assert feed(whole.ours, stream, len(stream)) == feed(split.ours, stream, size)


@settings(max_examples=50)
@given(
    start=st.sampled_from([b"", b"GET / HTTP/1.1\r\n", b"HTTP/1.1 101 \r\n"]),
    rest=st.binary(),
    size=st.integers(1, 9),
)
def test_any_bytes_in_place_of_the_upgrade_give_one_closed(start, rest, size):
    for ours in (ClientConnection("ws://127.0.0.1", 0), ServerConnection(lambda key: "ann", 0)):
        assert feed(ours, start + rest + b"\r\n\r\n", size) == [Closed]
