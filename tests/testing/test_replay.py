"""A fresh engine says what the recorded one said, and an edit is caught where it shows."""

import random

import attrs
import pytest

from jac_proto import (
    Finish,
    FixedWindow,
    Limits,
    Memo,
    MemorySource,
    ModelError,
    Module,
    SendFile,
    Thinking,
    ToolCall,
    ToolSpec,
    TraceError,
    Usage,
)
from jac_proto.session.trace import encode_record
from jac_proto.testing import Link, Pause, Zeros, discard, replay, script
from tests.traces import (
    DATA,
    ROLES,
    Recorded,
    assert_replays,
    dig,
    full_session,
    joined,
    opening,
    records,
)

RESUME = '{"type":"session.resume","resume_token":"","received":0}'


@pytest.fixture(scope="module")
def pair():
    return full_session()


@pytest.mark.parametrize("role", ROLES)
def test_a_session_with_tools_and_a_resumed_file_has_no_difference(pair, role):
    result = replay(pair.trace(role))
    assert attrs.astuple(result) == (2, len(pair.written[role]), None, False)


def test_a_trace_cut_short_replays_as_far_as_it_goes(pair):
    result = replay(pair.trace("server")[:-1])
    assert attrs.astuple(result) == (2, len(pair.written["server"]) - 1, None, True)


def test_what_is_no_trace_raises():
    with pytest.raises(TraceError):
        replay(b"no trace at all")


@pytest.mark.parametrize(
    "role, kind, old, new, recorded, replayed",
    [
        ("server", "out", b"fossils", b"fissile", "fissile", "fossils"),
        ("server", "text", b"fossils", b"fissile", "fossils", "fissile"),
        ("server", "in", b"always", b"wrongs", "`", "close with code 4900"),
        ("server", "in", b"call_1", b"call_2", "`text`", "no such open reply"),
        ("server", "result", b"token-1", b"token-9", "token-1", "token-9"),
        ("client", "send", b"count", b"mount", "count", "mount"),
        ("client", "in", b'"credit":20000', b'"credit":10000', "1400 bytes", "200 bytes"),
        ("client", "closed", b"\x19\x03\xe8", b"\x19\x03\xe9", "code 1001", "code 1000"),
    ],
)
def test_an_edit_is_caught(pair, role, kind, old, new, recorded, replayed):
    written = pair.written[role].copy()
    at = next(
        record.number - 1
        for record in records(pair.trace(role), kind)
        if old in written[record.number - 1]
    )
    written[at] = written[at].replace(old, new)
    found = replay(b"".join(written)).difference
    assert found.number > at and recorded in found.recorded and replayed in found.replayed
    assert str(found).startswith(f"record {found.number}: the trace has ")


def test_an_edited_digest_is_caught(pair):
    trace, digest = pair.trace("server"), pair.uploads[0].sha256.encode()
    found = replay(trace.replace(digest, digest[::-1], 1)).difference
    assert "checksum_mismatch" in found.replayed


@pytest.mark.parametrize("role", ROLES)
def test_a_missing_record_is_caught(pair, role):
    whole = records(pair.trace(role))
    for kind in {"send", "file", "result", "yield", "finish", "transport", "closed", "out"}:
        for gone in records(pair.trace(role), kind)[:1]:
            assert replay(joined(r for r in whole if r != gone)).difference, kind


def test_the_order_of_keys_is_no_difference(pair):
    trace = pair.trace("client")
    edited = trace.replace(b'"call_id":"call_1","output":3', b'"output":3,"call_id":"call_1"')
    assert edited != trace and replay(edited).difference is None


@pytest.mark.parametrize(
    "trace, why",
    [
        (opening() + encode_record("cancel", 0), "only a client"),
        (opening() + encode_record("stop", 0, True, 0, False), "no such file"),
        (opening() + encode_record("result", 0, 1, {}), "no such job"),
        (opening() + encode_record("in", 0, [{"id": 1, "size": 2**31}]), "more file data"),
        (opening() + encode_record("resume", 0, '{"type":"error"}'), "not a session.resume"),
        (opening() + encode_record("resume", 0, RESUME), "cannot be resumed"),
        (opening(session_id="xyz"), "cannot be read"),
        (opening(limits={"max_tools": -1}), "must be positive"),
        (opening("client", declare='{"type":"error"}'), "starts with session.declare"),
        (
            opening("client", declare='{"type":"session.declare"}')
            + encode_record("send", 0, '{"type":"error"}'),
            "no command sends",
        ),
    ],
)
def test_a_record_that_no_session_could_write_is_a_difference(trace, why):
    assert why in replay(trace).difference.replayed


def test_a_window_of_ones_own_has_to_be_passed():
    class Doubling(FixedWindow):
        def on_written(self, count, now):
            self.size *= 2

    pair = Recorded(server={"window": Doubling(5000)})
    pair.upload(MemorySource("a", DATA))
    assert "in place of Doubling" in replay(pair.trace("server")).difference.replayed
    assert replay(pair.trace("server"), lambda: Doubling(5000)).difference is None


def test_the_adaptive_window_is_replayed():
    link = Link(rate=4e6, delay=0.02, jitter=0.005)
    pair = Recorded(link=link, server={"inbox": discard}, job_time=0.001)
    assert pair.upload(Zeros(6_000_000)).file
    assert_replays(pair)


def test_timeouts_and_limits_are_replayed():
    limits = Limits(tool_timeout=3, silence_timeout=9, max_conversation_size=5000.0)
    model = script(ToolCall("dig"), ["a", "b" * 5000], Pause(10))
    context = {"modules": [Module("a", "b")], "environment": {"os": None}, "depth": 3, "model": "m"}
    pair = Recorded(model, both={"limits": limits}, client=context)
    errors = [pair.ask("go").error for _ in range(3)]
    assert [error.code for error in errors[:2]] == [4905, 4904] and errors[2] is None
    assert_replays(pair)


class Failing(MemorySource):
    def read(self, offset, size):
        raise OSError("the disk is gone")


@pytest.mark.parametrize("seed", range(40))
def test_any_session_replays(seed):
    rng = random.Random(seed)

    def model(request):
        for _ in range(rng.randrange(6)):
            step = rng.choice(steps)
            if isinstance(step, ModelError):
                raise step
            yield step

    steps = ["a", "化", Thinking("b"), Pause(0.03), ToolCall("dig", {"era": "x"}), ToolCall("no")]
    steps += [SendFile(DATA, "down"), Memo({}), Usage(1, 2), Finish("length"), ModelError("no")]
    steps += [{"type": "function_call", "call_id": "c", "name": "dig", "arguments": "{broken"}]
    pair = Recorded(
        model,
        Link(rate=500_000, delay=0.005, jitter=0.002),
        tools=[dig],
        client={"expose": rng.choice(["always", "on_done", "never"])},
        both={"limits": Limits(max_transfers=2, checkpoint_interval=0.02)},
        job_time=rng.choice([0, 0.004]),
        seed=seed,
    )
    sources, transfers, turn = [MemorySource("up", DATA), Failing("bad", b"x")], [], None
    for _ in range(30):
        client, now, dice = pair.client, pair.now, rng.randrange(9)
        if dice < 3 and (turn is None or turn.ended):
            turn = client.send_message("go", now)
        elif dice == 3:
            transfers.append(client.send_file(rng.choice(sources), now))
        elif dice == 4 and (known := transfers + (turn.transfers if turn else [])):
            client.cancel_transfer(rng.choice(known), now, keep=rng.random() < 0.5)
        elif dice == 5:
            client.cancel_turn(now)
        elif dice == 6:
            client.update_tools(now, [ToolSpec("more")])
        elif dice == 7:
            client.hold(rng.random() < 0.5, now)
        pair.run(rng.random() / 20)
    rng.choice([pair.cut, lambda: pair.server.end(pair.now), lambda: client.end(pair.now)])()
    pair.run(5)
    assert_replays(pair)
