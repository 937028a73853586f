"""`accept_file`, `on_transfer` and inboxes, plain and async, in both roles."""

import contextlib
import errno
import os
import threading
from functools import partial

import pytest

from jac_bindings import threads
from jac_bindings._driver.runtime.base import run_sync
from jac_bindings.models import echo
from jac_bindings.store import disk
from jac_proto import (
    FileDone,
    FileStarted,
    Limits,
    LocalProtocolError,
    MemoryInbox,
    SendFile,
    TransferError,
)
from tests.bindings.support import KEY, talk
from tests.store.support import failing


def sender(request):
    yield SendFile(b"down", "down.txt")


def needs_a_loop(rt):
    if rt.blocking:
        pytest.skip("async functions are refused on threads")


@pytest.mark.parametrize("answer", [True, False, None, 1, "no"])
@pytest.mark.parametrize("awaited", [False, True], ids=["plain", "async"])
async def test_only_true_accepts_a_file(rt, answer, awaited, caplog):
    async def decide(offer):
        await rt.sleep(0)
        return answer

    if awaited:
        needs_a_loop(rt)
    ours, theirs = MemoryInbox(), MemoryInbox()
    accept = {"accept_file": decide if awaited else lambda offer: answer}
    async with talk(rt, sender, {"files": theirs, **accept}, files=ours, **accept) as session:
        await session.ask("send").result()
        try:
            await session.send_file(b"up", "up.txt")
        except TransferError as error:
            reason = error.reason
        else:
            reason = None
    assert (len(ours.files), len(theirs.files), reason) == (
        (1, 1, None) if answer is True else (0, 0, "refused")
    )
    assert ("must return True or False" in caplog.text) == (not isinstance(answer, bool))


async def test_a_coroutine_behind_a_lambda_never_counts_as_yes(rt):
    async def decide():
        return False

    inbox = MemoryInbox()
    async with talk(rt, server={"files": inbox, "accept_file": lambda _: decide()}) as session:
        with pytest.raises(TransferError, match="io_error" if rt.blocking else "refused"):
            await session.send_file(b"up", "up.txt")
    assert inbox.files == []


async def test_an_async_inbox_and_on_transfer_are_awaited_in_order(rt):
    needs_a_loop(rt)
    inbox, seen = MemoryInbox(), []

    async def files(offer):
        await rt.sleep(0)
        return inbox(offer)

    async def on_transfer(event):
        await rt.sleep(0.02 * isinstance(event, FileStarted))
        seen.append(type(event).__name__)

    async with talk(rt, server={"files": files, "on_transfer": on_transfer}) as session:
        await session.send_file(b"up", "up.txt")
    assert (inbox.files[0].data, seen) == (b"up", ["FileStarted", "FileProgress", "FileDone"])


@pytest.mark.parametrize("code", [errno.EROFS, errno.EMFILE, errno.ENOLCK])
async def test_a_disk_that_fails_at_the_offer_is_an_io_error_and_is_logged(
    rt, tmp_path, monkeypatch, caplog, code
):
    monkeypatch.setattr(disk, "try_lock", failing(code))
    async with talk(rt, server={"files": tmp_path}) as session:
        with pytest.raises(TransferError, match="io_error") as caught:
            await session.send_file(b"up", "up.txt")
    assert f"could not receive 'up.txt': {os.strerror(code)}" in caplog.text
    assert os.strerror(code) not in str(caught.value)


@pytest.mark.parametrize("name", ["files", "accept_file", "on_transfer"])
@pytest.mark.parametrize("role", ["client", "server"])
def test_threads_refuse_an_async_function_at_set_up(name, role):
    async def function(_): ...

    start = (
        partial(threads.connect, "ws://127.0.0.1")
        if role == "client"
        else partial(threads.serve, echo)
    )
    with pytest.raises(LocalProtocolError, match=f"an async {name} needs the asyncio or trio"):
        start(**{name: function})


@pytest.mark.parametrize("options", [{"accept_file": True}, {"on_transfer": []}])
def test_what_is_no_function_is_refused_at_set_up(options):
    with pytest.raises(LocalProtocolError, match="must be a function"):
        threads.connect("ws://127.0.0.1", **options)


@pytest.mark.parametrize("role", ["upload", "session", "server"])
async def test_every_callback_is_delivered_before_the_end(rt, role):
    done, files = [], [SendFile(b"", str(number)) for number in range(8)]

    async def slow(event):
        if isinstance(event, FileDone):
            await rt.sleep(0.05)
            done.append(event.file.name)

    options = {
        "on_transfer": (lambda event: run_sync(slow(event))) if rt.blocking else slow,
        "limits": Limits(close_timeout=0.05),
    }
    ours, theirs = ({}, options) if role == "server" else (options, {})
    async with rt.serve(echo, keys=KEY, files=MemoryInbox(), **theirs) as server:
        if role == "upload":
            await rt.upload(server.ws_url, files, api_key=KEY, **ours)
        else:
            async with rt.connect(server.ws_url, api_key=KEY, **ours) as session:
                await session.send_files(files)
        assert role == "server" or len(done) == 8
    assert len(done) == 8


async def test_a_callback_may_close_its_own_session(rt):
    closed = []

    async def close(event):
        if isinstance(event, FileDone):
            await session.close()
            closed.append(session.closed)

    callback = (lambda event: run_sync(close(event))) if rt.blocking else close
    options = {"on_transfer": callback, "limits": Limits(close_timeout=0.2)}
    async with talk(rt, server={"files": MemoryInbox()}, **options) as session:
        await session.send_file(b"", "a")
        await rt.until(lambda: closed)
    assert closed == [True]


async def test_a_job_that_blocks_holds_up_no_other_file(rt):
    inbox, others_arrived = MemoryInbox(), threading.Event()

    def accept(offer):
        return offer.name != "slow" or others_arrived.wait(20)

    def note(event):
        if isinstance(event, FileDone) and len(inbox.files) == 5:
            others_arrived.set()

    server = {"files": inbox, "accept_file": accept}
    async with talk(rt, server=server, on_transfer=note) as session:
        await session.send_files([SendFile(b"x", name) for name in ["a", "slow", *"bcde"]])
    assert inbox.files[-1].name == "slow"


async def test_a_callback_that_raises_is_logged_and_gets_the_next_event(rt, caplog):
    async with talk(rt, server={"files": MemoryInbox()}, on_transfer=lambda _: 1 / 0) as session:
        await session.send_file(b"", "a")
    assert caplog.text.count("on_transfer failed") == 2


def test_a_server_refuses_an_async_maker_of_windows():
    async def window(): ...

    with pytest.raises(LocalProtocolError, match="window must be a plain function"):
        threads.serve(echo, window=window)


def test_ctrl_c_does_not_wait_for_a_callback_that_hangs():
    release, waits = threading.Event(), []
    options = {
        "on_transfer": lambda _: waits.append(release.wait(20)),
        "limits": Limits(close_timeout=0.05),
    }
    with (
        threads.serve(echo, keys=KEY, files=MemoryInbox()) as server,
        contextlib.suppress(KeyboardInterrupt),
        threads.connect(server.ws_url, api_key=KEY, **options) as session,
    ):
        session.send_file(b"", "a")
        raise KeyboardInterrupt
    assert waits == []
    release.set()
