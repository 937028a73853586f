"""TLS, failing links and cancellation."""

import asyncio
import contextlib
import hashlib
import os
import socket

import pytest
import trio

from benchmarks.relay import Relay
from jac_bindings.models import echo
from jac_proto import (
    ConnectionLost,
    HandshakeError,
    Limits,
    LocalProtocolError,
    MemoryInbox,
    SendFile,
    ToolCall,
    ToolResult,
)
from tests.bindings.support import KEY, Endless, answer, talk


async def test_64_mib_each_way_at_once_over_tls(rt, tls, tmp_path):
    data = os.urandom(1024 * 1024 + 1) * 64
    digest = hashlib.sha256(data).hexdigest()

    def model(request):
        yield SendFile(data, "down.bin")

    async def up():
        return await session.send_file(data, "up.bin")

    async def down():
        return await session.ask("hi").result()

    server = {"ssl": tls[0], "files": tmp_path / "server"}
    async with talk(rt, model, server, ssl=tls[1], files=tmp_path / "client") as session:
        await rt.gather(up, down)
    paths = list(tmp_path.rglob("*.bin"))
    assert sorted(path.name for path in paths) == ["down.bin", "up.bin"]
    for path in paths:
        assert hashlib.sha256(path.read_bytes()).hexdigest() == digest
        path.unlink()


async def test_certificates_are_verified_by_default(rt, tls):
    async with rt.serve(echo, keys=KEY, ssl=tls[0]) as server:
        with pytest.raises(HandshakeError, match="certificate was refused"):
            await rt.connect(server.ws_url, api_key=KEY).open()


async def test_a_key_goes_in_the_clear_only_to_loopback(rt):
    with pytest.raises(LocalProtocolError, match="--allow-cleartext"):
        rt.connect("ws://service.invalid", api_key=KEY)


async def test_a_closed_port_is_named(rt):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(ConnectionLost, match=f"cannot connect to {address}"):
            await rt.connect(f"ws://{address}").open()


async def test_a_server_that_never_answers_runs_into_a_deadline(rt):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        url = f"ws://127.0.0.1:{mute.getsockname()[1]}"
        with pytest.raises(ConnectionLost, match="head_timeout"):
            await rt.connect(url, limits=Limits(head_timeout=0.05)).open()


async def test_a_cut_turn_fails_after_what_did_arrive(rt):
    async with rt.serve(model := Endless(), keys=KEY) as server:
        with Relay(server.port) as relay:
            url = f"ws://127.0.0.1:{relay.port}"
            async with rt.connect(url, api_key=KEY, reconnect=False) as session:
                numbers = []
                with pytest.raises(ConnectionLost, match="without a WebSocket Close"):
                    async for event in session.ask("go"):
                        numbers.append(event.seq)
                        if len(numbers) == 10:
                            relay.cut()
                with pytest.raises(ConnectionLost):
                    session.ask("again")
                with pytest.raises(ConnectionLost):
                    [event async for event in session.events()]
            await rt.until(model.stopped.is_set)
    assert numbers == list(range(1, len(numbers) + 1))


async def test_a_client_that_vanishes_without_a_word_is_found_out_by_pings(rt):
    limits = Limits(ping_interval=0.2, ping_timeout=0.5, close_timeout=0.2)
    async with rt.serve(model := Endless(), keys=KEY, limits=limits) as server:
        with Relay(server.port) as relay:
            url = f"ws://127.0.0.1:{relay.port}"
            async with rt.connect(url, api_key=KEY, reconnect=False) as session:
                with pytest.raises(ConnectionLost):
                    async for event in session.ask("go"):
                        if event.seq == 1:
                            relay.cut(tell_server=False)
            await rt.until(model.stopped.is_set)
            await rt.until(lambda: not server._lobby.clients)


async def test_pings_keep_an_idle_session_open(rt):
    limits = Limits(ping_interval=0.05, ping_timeout=0.5)
    async with talk(rt, echo, {"limits": limits}, limits=limits) as session:
        await rt.sleep(0.8)
        assert await answer(session, "hi") == "hi"


class CancelAt:
    """Awaits a coroutine, and has it cancelled at its suspension number `count`."""

    def __init__(self, coroutine, count, cancel):
        self.coroutine, self.count, self.cancel = coroutine, count, cancel

    def __await__(self):
        step, value = self.coroutine.send, None
        while True:
            try:
                request = step(value)
            except StopIteration:
                return
            if self.count == 0:
                self.cancel()
            self.count -= 1
            try:
                step, value = self.coroutine.send, (yield request)
            except BaseException as error:
                step, value = self.coroutine.throw, error


async def cancel_at_each_await(rt, function, check):
    """Runs `function` again and again, cancelled one await later each time, until it finishes."""
    for count in range(1000):
        if rt.name == "trio":
            with trio.CancelScope() as scope:
                await (run := CancelAt(function(), count, scope.cancel))
        else:
            run = CancelAt(function(), count, lambda: asyncio.current_task().cancel())
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.ensure_future(run)
        await check()
        if run.count >= 0:
            return count
    raise AssertionError("it never finished")


def busy_model(request):
    if isinstance(request.conversation[-1], ToolResult):
        yield from (SendFile(bytes(300_000), "down.bin"), "done")
    elif request.message.text == "work":
        yield from ("hm", ToolCall("tool"))
    else:
        yield request.message.text


def tool():
    return 1


async def work(session):
    upload = await session.send_file(os.urandom(300_000), "up.bin")
    turn = session.ask("work", [upload])
    async for _ in turn:
        pass
    assert len((await turn.result()).files) == 1


@pytest.mark.parametrize("rt", ["asyncio", "trio"], indirect=True)
async def test_cancelling_a_whole_session_at_any_await_leaves_nothing_behind(rt, tls):
    async def whole():
        options = {"tools": [tool], "files": MemoryInbox(), "ssl": tls[1]}
        async with rt.connect(server.ws_url, api_key=KEY, **options) as session:
            await work(session)

    # A client that is cancelled before it has read `session.ready` leaves a detached session.
    options = {"files": MemoryInbox(), "ssl": tls[0], "limits": Limits(detached_lifetime=0.01)}
    async with rt.serve(busy_model, keys=KEY, **options) as server:
        awaits = await cancel_at_each_await(
            rt, whole, lambda: rt.until(lambda: not server._snapshot())
        )
    assert awaits >= 6


@pytest.mark.parametrize("rt", ["asyncio", "trio"], indirect=True)
async def test_cancelling_a_call_at_any_await_leaves_the_session_usable(rt):
    async def check():
        assert await answer(session, "still here") == "still here"

    server = {"files": MemoryInbox()}
    async with talk(rt, busy_model, server, tools=[tool], files=MemoryInbox()) as session:
        assert await cancel_at_each_await(rt, lambda: work(session), check) >= 2


async def test_a_bug_on_the_reading_path_ends_the_session_and_hangs_no_caller(rt, monkeypatch):
    async with rt.serve(echo) as server, rt.connect(server.ws_url, api_key=server.key) as session:
        monkeypatch.setattr("jac_proto.wire.chunk.ChunkReader.read", lambda *_: 1 / 0)
        with pytest.raises(ConnectionLost):
            await session.ask("hello").result()
