"""Turns, events and backpressure through `connect`."""

import threading

import pytest

from jac_bindings.models import echo
from jac_proto import (
    AssistantChunk,
    AssistantDone,
    FileDone,
    FileProgress,
    FileStarted,
    LimitExceeded,
    Limits,
    LocalProtocolError,
    MemoryInbox,
    ModelError,
    SendFile,
    TransferError,
    TurnError,
)
from jac_proto.testing import Zeros
from tests.bindings.support import KEY, Endless, answer, settled, talk

PIECE = "x" * 1000


def counter(request):
    for number in range(int(request.message.text)):
        yield f"{number:>999},"


async def test_a_turn_yields_thinking_content_and_its_end(rt):
    async with talk(rt, expose="always", effort="low") as session:
        assert session.ready.reasoning.depth == 2
        thought, *chunks, done = [event async for event in session.ask("one two")]
    assert thought.thinking and not thought.content
    assert chunks == [AssistantChunk("one ", seq=2), AssistantChunk("two", seq=3)]
    assert isinstance(done, AssistantDone) and done.usage.input_tokens == 2


async def test_an_error_is_raised_after_the_events_before_it(rt):
    def model(request):
        yield "so far"
        raise ModelError("no more")

    events = []
    async with talk(rt, model) as session:
        with pytest.raises(TurnError, match="no more"):
            async for event in session.ask("hi"):
                events.append(event)
    assert events == [AssistantChunk("so far", seq=1)]


async def test_leaving_the_loop_early_stops_the_model(rt):
    async with talk(rt, model := Endless()) as session:
        async for _ in session.ask("go"):
            break
        await rt.until(model.stopped.is_set)
        assert await answer(session, "next") == "next"


async def test_a_turn_that_was_left_but_kept_is_cancelled_by_the_next_ask(rt):
    async with talk(rt, Endless()) as session:
        turn = session.ask("go")
        async for _ in turn:
            break
        assert await answer(session, "next") == "next"
        assert (await turn.result()).finish_reason == "cancelled"


async def test_a_turn_that_was_left_but_kept_can_be_read_on(rt):
    async with talk(rt, counter) as session:
        turn, seen = session.ask("3000"), []
        for _ in range(2):
            async for event in turn:
                seen.append(getattr(event, "seq", None))
                if len(seen) == 5:
                    break
    assert seen == [*range(1, 3001), None]


async def test_asks_from_several_tasks_take_turns(rt):
    async with talk(rt) as session:
        texts = [f"question {number} " * 200 for number in range(6)]
        assert await rt.gather(*[lambda t=text: answer(session, t) for text in texts]) == texts


async def test_a_turn_cancelled_while_it_waits_is_never_sent(rt):
    seen = []

    def model(request):
        seen.append(request.message.text)
        yield from Endless()(request)

    async with talk(rt, model) as session:
        first, second = session.ask("go"), session.ask("never")
        second.cancel()
        with pytest.raises(LocalProtocolError, match="before it was sent"):
            await second.result()
        first.cancel()
        assert await answer(session, "third") == "third"
    assert "never" not in seen


async def test_a_slow_reader_loses_nothing_and_is_not_timed_out(rt):
    limits = Limits(event_queue_size=10_000, ping_interval=0.1, ping_timeout=2, silence_timeout=1)
    async with talk(rt, counter, limits=limits) as session:
        pieces = []
        async for event in session.ask("20000"):
            if not pieces:
                await rt.sleep(1.2)
            pieces.append(getattr(event, "content", ""))
    assert "".join(pieces) == "".join(f"{number:>999}," for number in range(20000))


async def test_a_file_can_be_sent_from_inside_a_turn_with_unread_events(rt):
    inbox = MemoryInbox()
    async with talk(rt, counter, {"files": inbox}) as session:
        count = 0
        async for _ in session.ask("5000"):
            if not count:
                await session.send_file(bytes(2_000_000), "a.bin")
            count += 1
    assert (count, inbox.files[0].size) == (5001, 2_000_000)


async def test_a_call_that_must_read_past_the_hard_cap_fails_by_name(rt):
    model, hold = Endless(PIECE), threading.Event()
    server = {"files": MemoryInbox(), "accept_file": lambda offer: hold.wait(20)}
    async with talk(rt, model, server, limits=Limits(max_event_queue_size=2_000_000)) as session:
        turn = session.ask("go")
        with pytest.raises(LimitExceeded, match="max_event_queue_size"):
            await session.send_file(b"data", "a.bin")
        hold.set()
        turn.cancel()
        numbers = [event.seq async for event in turn if isinstance(event, AssistantChunk)]
    assert numbers == list(range(1, len(numbers) + 1))


async def test_closing_does_not_hang_on_unread_events(rt):
    async with talk(rt, model := Endless(PIECE)) as session:
        turn = session.ask("go")
        await settled(rt, lambda: model.count)
    assert session.closed and model.stopped.wait(10)
    del turn


async def test_files_have_their_own_stream_of_events(rt):
    def model(request):
        yield SendFile(bytes(3_000_000), "gift.bin")

    async def listen():
        seen = []
        async for event in session.events():
            seen.append(event)
            listening.set()
        return seen

    async def ask():
        await session.send_file(b"first", "a.txt")
        await rt.until(listening.is_set)
        async for _ in session.ask("hi"):
            pass
        await session.close()  # The turn is over, and closing waits for its file.

    listening = threading.Event()
    async with talk(rt, model, {"files": MemoryInbox()}, files=MemoryInbox()) as session:
        events, _ = await rt.gather(listen, ask)
    first, *progress, last = [event for event in events if event.transfer.name == "gift.bin"]
    assert isinstance(first, FileStarted) and isinstance(last, FileDone)
    assert {type(event) for event in progress} == {FileProgress}
    assert last.file.data == bytes(3_000_000)


async def test_events_that_nobody_reads_do_not_pile_up_or_hold_files(rt):
    limits = Limits(event_queue_size=4096)
    async with talk(rt, echo, {"files": MemoryInbox()}, limits=limits) as session:
        await session.send_files([SendFile(b"x", f"{number}.txt") for number in range(30)])
        await session.send_file(b"x", "last.txt")
    events = [event async for event in session.events()]
    assert len(events) == 4 and events[-1].file.name == "last.txt"


async def test_a_failing_callback_is_logged_and_stops_nothing(rt, caplog):
    async with talk(rt, echo, {"files": MemoryInbox()}, on_transfer=lambda event: 1 / 0) as session:
        assert (await session.send_file(b"x", "a")).file.size == 1
    assert "on_transfer failed" in caplog.text


async def test_misuse_raises_and_changes_nothing(rt):
    async with rt.serve(echo, keys=KEY) as server:
        with pytest.raises(TypeError, match="unknown option tool"):
            rt.connect(server.ws_url, tool=[])
        with pytest.raises(LocalProtocolError, match=r"reasoning\.effort"):
            await rt.connect(server.ws_url, api_key=KEY, effort="most").open()
        session = rt.connect(server.ws_url, api_key=KEY)
        with pytest.raises(LocalProtocolError, match="not open"):
            session.ask("hi")
        async with session:
            for wrong in (lambda: session.ask(5), lambda: session.ask("hi", ["a.txt"])):
                with pytest.raises(LocalProtocolError):
                    wrong()
            with pytest.raises(LocalProtocolError, match="a list of files"):
                await session.send_files("a.txt")
            with pytest.raises(LocalProtocolError, match="only once"):
                await session.open()
            assert await answer(session, "hi") == "hi"
        with pytest.raises(LocalProtocolError, match="the session is closed"):
            session.ask("hi")


async def test_a_cancelled_upload_leaves_no_partial_and_the_session_goes_on(rt, tmp_path):
    def cancel(event):
        if isinstance(event, FileStarted):
            session.cancel_transfer(event.transfer)

    async with talk(rt, server={"files": tmp_path}, on_transfer=cancel) as session:
        with pytest.raises(TransferError) as caught:
            await session.send_file(Zeros(2**30))
        assert caught.value.reason == "cancelled"
        await rt.until(lambda: not list(tmp_path.rglob("*.jacpart")))
        assert await answer(session, "next") == "next"


async def test_each_piece_of_a_paced_model_arrives_while_it_still_waits(rt):
    heard = []

    async def paced(request):
        for count, piece in enumerate("abcd", 1):
            yield piece
            await rt.until(lambda count=count: len(heard) == count)

    if rt.blocking:
        pytest.skip("an async model")
    async with talk(rt, paced) as session:
        async for event in session.ask("go"):
            heard += getattr(event, "content", "")
    assert heard == ["a", "b", "c", "d"]
