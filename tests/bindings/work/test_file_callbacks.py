"""`accept_file`, `on_transfer` and inboxes, plain and async, in both roles."""

import errno
import os

import pytest

from jac_bindings.store import disk
from jac_proto import FileStarted, MemoryInbox, SendFile, TransferError
from tests.bindings.support import talk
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
