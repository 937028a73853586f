"""Each file that a model yields is in its own turn's result, or that turn raises."""

import errno
import hashlib
import io
import threading
import time

import pytest

from jac_bindings.store import disk
from jac_proto import (
    AssistantDone,
    FileStarted,
    Limits,
    MemoryInbox,
    MemorySource,
    SendFile,
    TurnError,
)
from tests.bindings.client.jac.foreign import foreign_server
from tests.bindings.support import KEY, answer, talk


def sender(request):
    yield SendFile(request.message.text.encode(), request.message.text)
    yield "Here it is."


async def test_a_turn_has_its_file_while_many_uploads_run(rt, tmp_path):
    done, results = [], []

    async def upload():
        try:
            for batch in range(4):
                await session.send_files([SendFile(b"up", f"{batch}.{n}") for n in range(40)])
        finally:
            done.append(True)

    async def ask():
        while not done or not results:
            results.append(await session.ask(f"report{len(results)}").result())

    async with talk(rt, sender, {"files": tmp_path / "up"}, files=tmp_path / "down") as session:
        await rt.gather(upload, ask)
    files = [[file.path.read_bytes() for file in result.files] for result in results]
    assert files == [[b"report%d" % number] for number in range(len(results))]
    assert len(list(tmp_path.glob("up/default/[!.]*"))) == 160


def two_files(client, content):
    """The second file has the fault that `content` names, after the end of its turn."""
    client.say("Here they are.")
    for number, name in (2, "good"), (4, "bad"):
        client.send("file.offer", transfer_id=number, name=name, size=number - 2)
        client.until("file.accept")
    client.send("file.complete", transfer_id=2, sha256=hashlib.sha256().hexdigest())
    client.until("file.complete")
    client.send("assistant.done")
    if content != "file_timeout":
        client.send("file.data", transfer_id=4, offset=0, data="YWI=")
        data = b"ab" if content == "no_space" else b"other"
        client.send("file.complete", transfer_id=4, sha256=hashlib.sha256(data).hexdigest())
    client.until("user.message")
    client.say("Still here.")


@pytest.mark.parametrize("iterate", [False, True], ids=["result", "iteration"])
@pytest.mark.parametrize("fault", ["checksum_mismatch", "no_space", "file_timeout"])
async def test_a_failed_download_raises_with_what_did_come(
    rt, tmp_path, monkeypatch, fault, iterate
):
    def write_all(fd, data, write_all=disk.write_all):
        if fault == "no_space" and data == b"ab":
            raise OSError(errno.ENOSPC, "No space left on device")
        write_all(fd, data)

    monkeypatch.setattr(disk, "write_all", write_all)
    limits, events = Limits(stall_timeout=0.5 if fault == "file_timeout" else 30), []
    with foreign_server(two_files) as url:
        async with rt.connect(url, api_key=KEY, files=tmp_path, limits=limits) as session:
            turn = session.ask(fault)
            with pytest.raises(TurnError, match="bad did not arrive") as caught:
                if iterate:
                    async for event in turn:
                        events.append(event)
                else:
                    await turn.result()
            assert await answer(session, "next") == "Still here."
    partial = caught.value.partial
    assert (caught.value.code, partial.text) == (fault, "Here they are.")
    assert [file.name for file in partial.files] == ["good"]
    assert not iterate or isinstance(events[-1], AssistantDone)
    assert [path.name for path in tmp_path.glob("[!.]*")] == ["good"]


async def test_a_file_that_the_server_cannot_open_raises_too(rt, tmp_path):
    def model(request):
        yield SendFile(tmp_path / "gone.txt")

    async with talk(rt, model, files=MemoryInbox()) as session:
        with pytest.raises(TurnError, match=r"gone\.txt did not arrive") as caught:
            await answer(session, "send")
    assert str(tmp_path) not in str(caught.value)


@pytest.mark.parametrize("how", ["no folder", "accept_file", "cancel_transfer"])
async def test_a_file_that_the_caller_declines_is_no_failure(rt, how):
    def model(request):
        yield SendFile(bytes(100_000), "report")
        yield "Here it is."

    def cancel(event):
        if isinstance(event, FileStarted):
            session.cancel_transfer(event.transfer)

    options = {
        "no folder": {},
        "accept_file": {"files": MemoryInbox(), "accept_file": lambda offer: False},
        "cancel_transfer": {"files": MemoryInbox(), "on_transfer": cancel},
    }[how]
    async with talk(rt, model, limits=Limits(max_window_size=16), **options) as session:
        turn = session.ask("send")
        assert isinstance([event async for event in turn][-1], AssistantDone)
        result = await turn.result()
    assert (result.text, result.files, len(result.transfers)) == ("Here it is.", [], 1)


@pytest.mark.parametrize("kind", ["path", "file", "BytesIO"])
async def test_a_file_that_its_model_reuses_never_arrives_with_later_bytes(rt, tmp_path, kind):
    reused = threading.Event()

    def model(request):
        yield SendFile(b"", "first")  # The others queue behind it.
        with io.BytesIO() if kind == "BytesIO" else open(tmp_path / "out", "w+b", 0) as file:
            for name in "ab":
                file.seek(0)
                file.write(name.encode())
                yield SendFile(tmp_path / "out" if kind == "path" else file, name)
            reused.set()
            time.sleep(0.2 * (kind == "file"))

    server, accept = {"limits": Limits(max_transfers=1)}, lambda offer: reused.wait(30)
    async with talk(rt, model, server, files=MemoryInbox(), accept_file=accept) as session:
        try:
            result = await session.ask("send").result()
        except TurnError as error:
            assert kind != "BytesIO" and "a did not arrive" in str(error)
            result = error.partial
    assert all(file.data == file.name.encode() for file in result.files[1:])
    arrived = {"path": ["first", "b"], "BytesIO": ["first", "a", "b"]}
    assert kind == "file" or [file.name for file in result.files] == arrived[kind]


@pytest.mark.parametrize("in_memory", [False, True], ids=["folder", "memory"])
async def test_two_sessions_with_one_inbox_both_get_the_same_file(rt, tmp_path, in_memory):
    class Slow(MemorySource):
        def read(self, offset, size):
            time.sleep(0.02 * (len(started) < 2))
            return super().read(offset, size)

    async def fetch(after):
        await rt.until(lambda: len(started) == after and (source.token or not after))
        async with rt.connect(server.ws_url, api_key=KEY, **options) as session:
            [file] = (await session.ask("send").result()).files
            return file.data or file.path.read_bytes()

    def note(event):
        if isinstance(event, FileStarted):
            started.append(event)

    source, started = Slow("report", data := bytes(20_000)), []
    files = MemoryInbox() if in_memory else tmp_path
    options = {"files": files, "on_transfer": note, "limits": Limits(max_window_size=100)}
    async with rt.serve(lambda request: [SendFile(source)], keys=KEY) as server:
        assert await rt.gather(lambda: fetch(0), lambda: fetch(1)) == [data, data]
