"""Finalisers, Ctrl-C, odd exceptions and callers that share a session."""

import asyncio
import socket
import subprocess
import sys
import threading
import time

import pytest

from jac_bindings._driver.runtime.base import run_sync
from jac_bindings._driver.runtime.threads import ThreadsRuntime
from jac_bindings.models import echo
from jac_proto import (
    AssistantChunk,
    ConnectionLost,
    FileDone,
    LimitExceeded,
    Limits,
    MemoryInbox,
    ToolContext,
    ToolError,
    TurnError,
)
from jac_proto.session.mailbox import Backpressure
from tests.bindings.support import KEY, Endless, answer, talk

on_threads = pytest.mark.parametrize("rt", ["threads"], indirect=True)
on_loops = pytest.mark.parametrize("rt", ["asyncio", "trio"], indirect=True)
odd_errors = pytest.mark.parametrize("error", [SystemExit, asyncio.CancelledError])
IMPATIENT = Limits(tool_timeout=3, silence_timeout=3)


@odd_errors
async def test_a_plain_tool_or_model_that_exits_has_only_failed(rt, error):
    def tool():
        raise error

    def model(request):
        yield tool()

    async with talk(rt, echo, {"limits": IMPATIENT}, tools=[tool]) as session:
        assert "the tool failed" in await answer(session, "/call tool")
    async with talk(rt, model, limits=IMPATIENT) as session:
        with pytest.raises(TurnError, match="the model failed"):
            await answer(session, "hi")


@pytest.mark.parametrize(
    ("rt", "error"),
    [("asyncio", asyncio.CancelledError), ("asyncio", SystemExit), ("trio", SystemExit)],
    indirect=["rt"],
)
async def test_so_has_an_async_one(rt, error):
    async def tool():
        raise error

    async def model(request):
        yield await tool()

    async with talk(rt, echo, {"limits": IMPATIENT}, tools=[tool]) as session:
        assert error.__name__ in await answer(session, "/call tool")
    async with talk(rt, model, limits=IMPATIENT) as session:
        with pytest.raises(TurnError, match="the model failed"):
            await answer(session, "hi")


async def test_an_abandoned_tool_cannot_send_a_file(rt):
    contexts, release, inbox = [], threading.Event(), MemoryInbox()

    def slow(context: ToolContext):
        contexts.append(context)
        release.wait(30)

    async with talk(rt, echo, {"files": inbox}, tools=[slow]) as session:
        turn = session.ask("/call slow")
        await rt.until(lambda: contexts)
        turn.cancel()
        await turn.result()
        release.set()
        with pytest.raises(ToolError, match="turn has ended"):
            await rt.in_thread(contexts[0].send_file, b"late", "late.txt")
    assert not inbox.files


def test_a_process_can_exit_in_mid_turn_without_closing():
    script = """
import time
from jac_bindings.threads import connect, serve
# A model in this module would keep its globals, and so the turn, alive to the end.
model = eval("lambda request: map(sleep, [60])", {"sleep": time.sleep})
server = serve(model).open()
turn = connect(server.ws_url, api_key=server.key).open().ask("hi")
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=15)
    assert (ended.returncode, ended.stderr) == (0, b"")


def test_a_finaliser_on_a_thread_that_is_just_starting_does_not_deadlock(monkeypatch):
    rt, called, start = ThreadsRuntime(), threading.Event(), threading.Thread.start
    in_time = []

    def start_with_a_collection(thread):
        monkeypatch.undo()
        threading.Thread(target=rt.call_soon, args=[called.set]).start()
        in_time.append(called.wait(5))
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_with_a_collection)
    rt.start_thread(lambda: None)
    run_sync(rt.join(time.monotonic() + 5))
    assert in_time == [True]


@on_threads
@pytest.mark.parametrize("reconnect", [False, True])
async def test_ctrl_c_inside_a_write_drops_the_link_rather_than_garble_it(
    rt, monkeypatch, reconnect
):
    def interrupted(sock, data):
        monkeypatch.undo()
        sock.send(data[:5])
        raise KeyboardInterrupt

    async with talk(rt, limits=IMPATIENT, reconnect=reconnect) as session:
        monkeypatch.setattr(socket.socket, "send", interrupted)
        with pytest.raises(KeyboardInterrupt):
            session.ask("hi")
        if reconnect:
            assert await answer(session, "again") == "again"
        else:
            assert session.closed
            with pytest.raises(ConnectionLost):
                session.ask("again")


@on_threads
async def test_a_server_that_once_gets_no_thread_goes_on_accepting(rt, monkeypatch, caplog):
    start = threading.Thread.start

    def refuse(thread):
        if threading.current_thread() is threading.main_thread():
            return start(thread)
        monkeypatch.undo()
        raise RuntimeError("can't start new thread")

    async with rt.serve(echo, keys=KEY) as server:
        monkeypatch.setattr(threading.Thread, "start", refuse)
        with socket.create_connection(("127.0.0.1", server.port), timeout=5) as unlucky:
            assert unlucky.recv(1) == b""
        async with rt.connect(server.ws_url, api_key=KEY) as session:
            assert await answer(session, "hi") == "hi"
    assert "can't start new thread" in caplog.text


@on_threads
async def test_a_callback_that_blocks_does_not_hold_up_its_session(rt):
    sent, inbox = threading.Event(), MemoryInbox()

    def send_another(event):
        if isinstance(event, FileDone) and event.file.name == "a":
            for name in "bcdef":
                session.send_file(b"more", name)
            sent.set()

    async with talk(rt, echo, {"files": inbox}, on_transfer=send_another) as session:
        await session.send_file(b"first", "a")
        assert sent.wait(5)
    assert [file.name for file in inbox.files] == [*"abcdef"]


async def test_two_readers_of_a_turn_share_its_events_and_lose_none(rt):
    async def read():
        numbers = []
        async for event in turn:
            if isinstance(event, AssistantChunk):
                numbers.append(event.seq)
                if event.seq % 100 == 0:
                    await rt.sleep(0.001)
        return numbers

    async with talk(rt) as session:
        turn = session.ask("word " * 10_000)
        one, other = await rt.gather(read, read)
    assert sorted(one + other) == list(range(1, 10_001))


@on_loops
@pytest.mark.parametrize("call", [answer, lambda session, name: session.send_file(b"", name)])
async def test_queued_calls_are_not_polled_while_they_wait(rt, call, monkeypatch):
    polls, unread = [], Backpressure._unread
    monkeypatch.setattr(Backpressure, "_unread", lambda client: polls.append(0) or unread(client))
    async with talk(rt, echo, {"files": MemoryInbox()}) as session:
        await rt.gather(*[lambda n=n: call(session, str(n)) for n in range(300)])
    assert len(polls) < 300 * 100


async def test_a_turn_queued_behind_an_unread_one_fails_by_name(rt):
    limits = Limits(max_event_queue_size=2_000_000)
    async with talk(rt, Endless("x" * 1000), limits=limits) as session:
        first, second = session.ask("go"), session.ask("next")
        with pytest.raises(LimitExceeded, match="max_event_queue_size"):
            await second.result()
        del first
