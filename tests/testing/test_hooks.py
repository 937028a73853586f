"""Hooks that make one end of a pair misbehave."""

from random import Random

import pytest

from jac_proto import LocalProtocolError, MemorySource, Unknown
from jac_proto.testing import Link, Pair, Pause, script

DATA = Random(0).randbytes(100_000)


def on(kind, change):
    """A hook that gives messages of one type to `change`, and lets the others pass."""
    return lambda message: change(message) if message["type"] == kind else [message]


@pytest.mark.parametrize("text_data", [False, True])
def test_a_hook_that_passes_everything_sees_all_and_changes_nothing(text_data):
    seen = []

    def watch(message):
        seen.append(message["type"])
        yield message

    link = Link(rate=50_000, buffer=999)  # The small buffer cuts frames in two.
    pair = Pair(link=link, from_client=watch, from_server=watch, client={"text_data": text_data})
    pair.upload(MemorySource("a", DATA))
    assert pair.ask("三叶虫🦕").text == "三叶虫🦕"
    pair.run(100)  # Pings pass too.
    pair.client.end(pair.now)
    pair.run(1)
    assert pair.uploads[0].data == DATA
    assert pair.client.closed.cause is pair.server.closed.cause is None
    assert seen[:4] == ["session.declare", "session.ready", "file.offer", "file.accept"]
    assert {"file.data", "file.ack", "user.message"} < set(seen) and seen[-1] == "session.end"


def test_dropped_acks_stall_a_transfer():
    pair = Pair(from_server=on("file.ack", lambda message: []))
    assert pair.upload(MemorySource("a", 10 * DATA)).error.reason == "timeout"
    assert pair.now == 60


def test_a_pause_delays_one_message_and_others_overtake_it():
    def late(message):
        if message["delta"]["content"] == "a":
            yield Pause(2)
        yield message

    pair = Pair(script(["a", Pause(1), "b", Pause(5)]), from_server=on("assistant.chunk", late))
    turn = pair.client.send_message("go", 0)
    pair.run(1.9)
    assert turn.text == "b"
    pair.run(0.2)
    assert turn.text == "ba"


def test_an_altered_byte_fails_the_checksum():
    hook = on("file.data", lambda message: [message | {"data": message["data"][::-1]}])
    pair = Pair(from_client=hook)
    assert pair.upload(MemorySource("a", DATA)).error.reason == "checksum_mismatch"
    assert pair.uploads == []


def test_an_injected_message_arrives_at_its_time():
    hook = on("session.ready", lambda message: [message, Pause(3), {"type": "x.weather"}])
    pair = Pair(from_server=hook)
    pair.run_until(lambda: isinstance(pair.client_events[-1], Unknown))
    assert (pair.now, pair.client_events[-1].type) == (3, "x.weather")


@pytest.mark.parametrize(("raw", "complaint"), [("{", "not JSON"), (b"\0", "16-byte header")])
def test_text_and_bytes_go_as_they_are(raw, complaint):
    pair = Pair(from_client=on("user.message", lambda message: [raw]))
    assert complaint in str(pair.ask("hi").error)


def test_a_hook_that_raises_fails_the_run_with_its_own_traceback():
    def broken(message):
        yield message["no such field"]

    with pytest.raises(KeyError, match="no such field") as caught:
        Pair(from_server=broken)
    assert caught.traceback[-1].name == "broken"


async def waiting(message):
    yield message


@pytest.mark.parametrize(
    ("hook", "complaint"),
    [
        (lambda message: message, "must yield messages"),
        (lambda message: None, "must yield messages"),
        (lambda message: [5], "not 5"),
        (waiting, "async hook"),
        ("drop", "must be a generator function"),
    ],
)
def test_what_is_no_hook_is_refused(hook, complaint):
    with pytest.raises(LocalProtocolError, match=complaint):
        Pair(from_client=hook)


def test_a_pause_cannot_go_back_in_time():
    with pytest.raises(ValueError, match="seconds"):
        Pause(-1)
