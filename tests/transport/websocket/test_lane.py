import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from wsproto.connection import Connection

from tests.fuzz import websocket as fuzz
from tests.transport.websocket.peers import (
    BINARY,
    CLOSE,
    PING,
    PONG,
    TEXT,
    close_payload,
    feed,
    frame,
    wsproto_verdict,
)

EDGES = [0, 1, 125, 126, 127, 511, 512, 1024, 32_764, 32_768, 65_535, 65_536, 200_001]

roles = st.sampled_from(["client", "server"])
read_sizes = st.lists(st.integers(1, 20) | st.integers(1, 2000), min_size=1, max_size=5)
texts = st.builds(lambda text, n: (text * n).encode(), st.text(max_size=8), st.integers(1, 50))


@st.composite
def frames(draw, masked):
    """Mostly valid frames, so that a stream gets somewhere before it breaks."""
    kind = draw(st.integers(0, 11))
    payload = draw(texts)
    if kind < 6:
        return frame(TEXT if kind < 4 else BINARY, payload, masked=masked)
    ping = frame(draw(st.sampled_from([PING, PONG])), payload[:125], masked=masked)
    if kind < 8:
        cut = draw(st.integers(0, len(payload)))
        start = frame(draw(st.sampled_from([1, 2])), payload[:cut], masked=masked)
        between = draw(st.sampled_from([b"", ping, frame(TEXT, masked=masked)]))
        return start + between + frame(0x80, payload[cut:], masked=masked)
    if kind == 8:
        return ping
    if kind == 9:
        return frame(CLOSE, close_payload(draw(st.integers(990, 5010))), masked=masked)
    if kind == 10:
        width = draw(st.sampled_from([2, 8]))
        return frame(draw(st.sampled_from([TEXT, BINARY])), payload, masked=masked, width=width)
    first = draw(st.sampled_from([TEXT, BINARY]) | st.integers(0, 255))
    return frame(first, draw(st.binary(max_size=8)), masked=draw(st.booleans()))


@settings(max_examples=300)
@given(roles, read_sizes, st.data())
def test_the_lane_agrees_with_wsproto_on_frames_split_anywhere(role, sizes, data):
    stream = b"".join(data.draw(st.lists(frames(role == "server"), max_size=8)))
    fuzz.check_against_wsproto(role, stream, sizes)


@given(roles, read_sizes, st.binary(max_size=200))
def test_the_lane_agrees_with_wsproto_on_any_bytes(role, sizes, data):
    fuzz.check_against_wsproto(role, data, sizes)


@pytest.mark.parametrize("seed", fuzz.SEEDS, ids=range(len(fuzz.SEEDS)))
def test_damaged_input_never_raises(seed):
    chance = random.Random(0)
    fuzz.run(seed)
    for _ in range(200):
        damaged = bytearray(seed)
        for _ in range(chance.randint(1, 3)):
            damaged[chance.randrange(1, len(seed))] = chance.randrange(256)
        fuzz.run(bytes(damaged))


@pytest.mark.parametrize("sizes", [[1 << 20], [65_536], [1, 2, 3, 40_000]])
def test_whole_messages_of_any_size_stay_in_the_lane(peer, either_masker, sizes, monkeypatch):
    sent = []
    for size in EDGES:
        sent += ["好" * (size // 3) + "x" * (size % 3), random.Random(size).randbytes(size)]
    stream = b"".join(
        peer.frame(TEXT, item.encode()) if isinstance(item, str) else peer.frame(BINARY, item)
        for item in sent
    )
    monkeypatch.delattr(Connection, "receive_data")
    assert feed(peer.ours, stream, sizes) == sent


def test_a_read_longer_than_the_window_loses_no_text(peer):
    sent = [f"{number} 词" * (number % 40) for number in range(2000)]
    stream = b"".join(peer.frame(TEXT, text.encode()) for text in sent)
    assert peer.ours.receive_data(stream, 0) == sent


def test_wsproto_reads_what_the_lane_writes(peer, role, either_masker):
    texts = ["x" * size for size in EDGES]
    blobs = [random.Random(size).randbytes(size) for size in EDGES]
    peer.ours.send_texts([text.encode() for text in texts])
    for blob in blobs:
        peer.ours.send_binary(blob[:16], memoryview(blob)[16:])
    other = "client" if role == "server" else "server"
    assert wsproto_verdict(other, peer.ours.data_to_send()) == (texts + blobs, [], None)


@pytest.mark.parametrize(("width", "size"), [(2, 125), (8, 65_535), (8, 1 << 63)])
def test_a_length_in_the_wrong_form_closes_with_1002(peer, width, size):
    assert peer.send(TEXT, b"x" * 125, width=width, size=size) == []
    assert peer.ours.cause.code == 1002
