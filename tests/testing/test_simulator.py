"""The simulator: its link, its clock and its scripted server. Every time here is virtual."""

import math
from random import Random

import pytest

from jac_bindings.models import echo
from jac_proto import (
    ClientConnection,
    Closed,
    ConnectionLost,
    FileProgress,
    FixedWindow,
    Limits,
    LocalProtocolError,
    MemorySource,
    ModelError,
    SendFile,
    Thinking,
    ToolCall,
    ToolError,
    ToolResult,
)
from jac_proto.testing import Link, Pair, Pause, ScriptedServer, Zeros, discard, script
from jac_proto.testing.network import Network, Pipe

DATA = Random(0).randbytes(300_000)


def arrivals(pipe):
    """The time and bytes of each piece that is on the way."""
    found = []
    while (now := pipe.next_arrival()) < math.inf:
        found += [(now, bytes(piece)) for piece in pipe.take(now)]
    return found


def pipe_of(**link):
    return Pipe(Link(**link), Network(), Random(0), up=True)


def carry(data, **link):
    pipe = pipe_of(**link)
    pipe.put(data, 0.0)
    return arrivals(pipe)


def timed(pair, action):
    start = pair.now
    action()
    return pair.now - start


# The link


def test_bytes_arrive_at_the_rate_after_the_delay():
    received = 0
    for at, piece in carry(DATA, rate=100_000, delay=0.5):
        received += len(piece)
        assert at == pytest.approx(0.5 + received / 100_000)
    assert received == len(DATA)


def test_a_write_waits_behind_earlier_ones_and_idle_time_is_not_saved_up():
    pipe = pipe_of(rate=100)
    for now in 0, 0.5, 10:
        pipe.put(bytes(100), now)
    assert [at for at, _ in arrivals(pipe)] == [1, 2, 11]


def test_a_full_buffer_makes_the_sender_wait():
    pair = Pair(link=Link(delay=0.5, buffer=50_000), server={"window": FixedWindow()})
    # Six buffers at half a second each, and a round trip each for the offer and the verdict.
    assert timed(pair, lambda: pair.upload(MemorySource("a", DATA))) == pytest.approx(5, abs=0.5)


def test_a_chat_takes_one_round_trip_and_a_change_applies_at_once():
    pair = Pair()
    pair.ask("hi")
    assert pair.now == 0
    pair.link.delay = 0.25
    assert timed(pair, lambda: pair.ask("hi")) == 0.5


def test_each_direction_has_the_whole_rate():
    ample = {"window": FixedWindow()}
    pair = Pair(link=Link(rate=100_000), client=ample, server=ample)
    both = [end.send_file(MemorySource("a", DATA), 0) for end in (pair.client, pair.server)]
    pair.run_until(lambda: all(transfer.file for transfer in both))
    assert 3 < pair.now < 3.3
    assert pair.uploads[0].data == pair.downloads[0].data == DATA


def test_jitter_spreads_over_its_range():
    pair = Pair(link=Link(delay=0.1, jitter=0.05))
    times = [timed(pair, lambda: pair.ask("hi")) for _ in range(200)]
    assert 0.2 <= min(times) < 0.22
    assert 0.28 < max(times) <= 0.3


@pytest.mark.parametrize("split", [1, 7])
def test_pieces_have_every_size_up_to_split_and_stay_in_order(split):
    pieces = [piece for _, piece in carry(DATA[:2000], split=split, jitter=1)]
    assert {len(piece) for piece in pieces} == set(range(1, split + 1))
    assert b"".join(pieces) == DATA[:2000]


def test_a_session_works_one_byte_at_a_time():
    pair = Pair(link=Link(rate=10_000, split=1))
    assert pair.ask("三叶虫🦕").text == "三叶虫🦕"
    pair.upload(MemorySource("a", DATA[:500]))
    assert pair.uploads[0].data == DATA[:500]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("rate", rate) for rate in (0, -1, math.nan, {}, {1: 5}, {0: 5, 1: 0}, {-1: 5, 0: 5})],
        *[("loss", loss) for loss in (1, -0.1, math.nan)],
        *[("down", down) for down in (1000, Link(down=Link()))],
        *[("delay", -1), ("jitter", math.nan), ("split", 0), ("buffer", 0)],
    ],
)
def test_an_impossible_link_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=name):
        Link(**{name: value})
    with pytest.raises(ValueError, match=name):
        setattr(Link(), name, value)


# Stalls and cuts


@pytest.mark.parametrize("on_the_way", [False, True])
def test_a_stall_delays_and_loses_nothing(on_the_way):
    pair = Pair(link=Link(delay=0.25))
    start, turn = pair.now, pair.client.send_message("hi", pair.now)
    if on_the_way:
        pair.run(0.125)
    pair.stall(3)
    pair.run_until(lambda: turn.ended)
    assert (turn.text, pair.now - start) == ("hi", 3.5)


def test_a_cut_loses_what_is_on_the_way_and_tells_both_ends():
    pair = Pair(link=Link(delay=1), client={"reconnect": False})
    turn = pair.client.send_message("hi", pair.now)
    pair.run(0.5)
    assert timed(pair, pair.cut) == 0
    assert isinstance(turn.error, ConnectionLost)
    assert pair.server.closed
    pair.run(10)
    assert pair.server.requests == []


def test_only_their_timers_tell_the_ends_of_a_silent_cut():
    limits = {"limits": Limits(ping_interval=3, ping_timeout=4)}
    pair = Pair(client={**limits, "reconnect": False}, server=limits)
    pair.cut(silent=True)
    pair.run(6.9)
    assert not (pair.client.closed or pair.server.closed)
    pair.run(0.2)
    assert pair.client.closed and pair.server.closed


def test_after_a_silent_cut_the_old_server_lives_beside_the_new_one():
    pair = Pair(client={"reconnect": False})
    old = pair.server
    pair.cut(silent=True)
    pair.reconnect()
    assert (pair.ask("hi").text, old.closed) == ("hi", None)
    pair.run(60)
    assert old.closed and not pair.server.closed


def test_a_graceful_end_reaches_the_other_side():
    pair = Pair(link=Link(delay=0.1))
    pair.client.end(pair.now)
    pair.run(1)
    for events in pair.client_events, pair.server_events:
        assert isinstance(events[-1], Closed) and events[-1].cause is None


# The clock and the seed


def test_waiting_in_vain_times_out_on_the_virtual_clock():
    pair = Pair()
    with pytest.raises(TimeoutError, match="90 simulated seconds"):
        pair.run_until(lambda: False, timeout=90)
    assert pair.now == 90


@pytest.mark.parametrize("seconds", [-1, math.inf, math.nan])
def test_time_only_moves_forward_and_not_for_ever(seconds):
    with pytest.raises(ValueError, match="cannot run"):
        Pair().run(seconds)


def test_a_slow_disk_slows_a_transfer():
    pair = Pair(server={"inbox": discard, "window": FixedWindow(1000)}, job_time=0.5)
    # Each of the ten windows is read, and then written.
    assert 10 <= timed(pair, lambda: pair.upload(Zeros(10_000))) <= 13


def history(seed):
    """All that can be seen of a rough session, with its times."""
    pair = Pair(link=Link(rate=200_000, delay=0.02, jitter=0.03, split=3000, loss=0.01), seed=seed)
    source, seen = MemorySource("a", DATA), []

    def note(until):
        seen.append((pair.now, len(pair.client_events), len(pair.server_events)))
        return until

    first = pair.client.send_file(source, pair.now)
    pair.ask("hi")
    pair.stall(0.3)
    pair.run_until(lambda: note(first.offset > 100_000))
    pair.reconnect()
    second = pair.client.send_file(source, pair.now)
    pair.run_until(lambda: note(second.ended))
    assert second.resumed_at and pair.uploads[0].data == DATA
    offsets = [event.offset for event in pair.client_events if isinstance(event, FileProgress)]
    return seen, offsets, source.token, pair.client.session.ready


def test_a_seed_repeats_a_run_exactly_and_another_changes_it():
    first = history(1)
    assert history(1) == first
    assert history(2)[0] != first[0]


# The scripted server


def test_a_script_gives_its_replies_in_order_and_then_fails():
    pair = Pair(script("one", ["t", "wo"]))
    assert [pair.ask(text).text for text in "ab"] == ["one", "two"]
    assert "no more replies" in str(pair.ask("c").error)
    assert [request.message.text for request in pair.server.requests] == ["a", "b", "c"]


def test_a_pause_takes_virtual_time_and_a_cancel_ends_it():
    pair = Pair(script(["a", Pause(2), "b", Pause(100), "c"], "next"))
    turn = pair.client.send_message("go", pair.now)
    pair.run(1.9)
    assert turn.text == "a"
    pair.run(0.2)
    pair.client.cancel_turn(pair.now)
    pair.run()
    assert (turn.text, turn.finish_reason) == ("ab", "cancelled")
    assert (pair.ask("again").text, pair.now) == ("next", 2.1)


def test_a_model_error_fails_the_turn_at_that_point():
    pair = Pair(script([Thinking("hm"), "so far", ModelError("overloaded")], "fine"))
    turn = pair.ask("go")
    assert (turn.text, turn.error.code, turn.error.message) == ("so far", 4906, "overloaded")
    assert pair.ask("again").text == "fine"


def test_a_script_can_send_a_file():
    pair = Pair(script([SendFile(DATA, "a.bin"), "here"]))
    turn = pair.ask("go")
    pair.run_until(lambda: turn.files)
    assert [(file.name, file.data) for file in pair.downloads] == [("a.bin", DATA)]


def divide(a: int, b: int) -> float:
    """Divide."""
    assert a >= 0, "the test's own check"
    if a > 100:
        raise ToolError("too big")
    return a / b


@pytest.mark.parametrize(
    ("a", "b", "output", "is_error"),
    [(6, 4, "1.5", False), (101, 1, "too big", True), (1, 0, "ZeroDivisionError", True)],
)
def test_the_client_answers_calls_to_its_tools(a, b, output, is_error):
    pair = Pair(script(ToolCall("divide", {"a": a, "b": b}), "done"), tools=[divide])
    assert pair.ask("go").text == "done"
    result = pair.server.requests[1].conversation[-1]
    assert isinstance(result, ToolResult)
    assert (output in result.output, result.is_error) == (True, is_error)


def test_the_echo_model_runs_here_too():
    pair = Pair(echo, tools=[divide])
    assert pair.ask("two words").text == "two words"
    assert pair.ask('/call divide {"a": 6, "b": 4}').text == "1.5"


def test_an_assertion_in_a_model_or_a_tool_reaches_the_test():
    def model(request):
        assert request.message.text == "expected", "the test's own check"
        yield ToolCall("divide", {"a": -1, "b": 1})

    for text in "expected", "unexpected":
        with pytest.raises(AssertionError, match="own check"):
            Pair(model, tools=[divide]).ask(text)


def test_an_async_tool_is_refused():
    async def wait() -> None:
        """Wait."""

    with pytest.raises(LocalProtocolError, match="async tool"):
        Pair(tools=[wait])


def test_an_async_model_is_refused():
    async def model(request):
        yield "hi"

    class Model:
        async def __call__(self, request):
            yield "hi"

    for each in model, Model():
        with pytest.raises(LocalProtocolError, match="async model"):
            Pair(each)


def test_async_code_behind_a_lambda_is_refused_when_it_is_called():
    async def model(request):
        yield "hi"

    async def wait():
        pass

    def hidden() -> None:
        """Wait."""
        return wait()

    with pytest.raises(LocalProtocolError, match="async model"):
        Pair(lambda request: model(request)).ask("go")
    with pytest.raises(LocalProtocolError, match="async tool"):
        Pair(script(ToolCall("hidden", {})), tools=[hidden]).ask("go")


def test_an_output_that_cannot_be_sent_is_an_error_for_the_model():
    def odd() -> float:
        """Not JSON."""
        return math.nan

    pair = Pair(script(ToolCall("odd", {}), "done"), tools=[odd])
    assert pair.ask("go").text == "done"
    result = pair.server.requests[1].conversation[-1]
    assert result.is_error and result.output.startswith("the output cannot be sent")


@pytest.mark.parametrize("method", ["on_written", "on_round_trip"])
@pytest.mark.parametrize("receiver", ["client", "server"])
def test_a_policy_that_raises_fails_the_run_with_its_own_traceback(method, receiver):
    def broken(self, value, now):
        raise KeyError("my bug")

    window = type("Mine", (FixedWindow,), {method: broken})()
    pair = Pair(**{receiver: {"window": window}})
    (pair.server if receiver == "client" else pair.client).send_file(Zeros(100), 0)
    with pytest.raises(KeyError, match="my bug") as caught:
        pair.run(1)
    assert caught.traceback[-1].name == "broken"


def test_the_server_needs_only_bytes_and_the_time():
    client = ClientConnection("ws://127.0.0.1", 0, api_key="any")
    server = ScriptedServer(script([Pause(5), "late"]))

    def exchange(now):
        for _ in range(3):
            server.handle_timer(now)
            server.receive_data(client.data_to_send(), now)
            client.receive_data(server.data_to_send(), now)

    exchange(0)
    turn = client.send_message("hi", 0)
    exchange(0)
    assert (turn.ended, server.next_deadline()) == (False, 5)
    exchange(5)
    assert (turn.ended, turn.text) == (True, "late")
