"""Interrupted files resume in a new session, both ways, over real sockets and the real store."""

import contextlib
import errno
import os
from random import Random

import pytest

from benchmarks.relay import Relay
from jac_bindings.store import disk, tokens
from jac_proto import FileFailed, FileStarted, FixedWindow, JacError, Limits, SendFile
from jac_proto.limits import KIB
from tests.bindings.asgi_hosts import until
from tests.bindings.support import KEY, answer

DATA = Random(0).randbytes(1024 * KIB)
WINDOW = 64 * KIB
CUT = 600 * KIB


class Way:
    """Moves the file `source` "up" or "down", through a relay that keeps the address the same."""

    def __init__(self, rt, direction, relay, folder):
        self.rt, self.direction, self.relay, self.folder = rt, direction, relay, folder
        self.url = f"ws://127.0.0.1:{relay.port}"
        self.inbox = folder / ("store/ann" if direction == "up" else "downloads")
        self.source = folder / "三叶虫.bin"
        self.source.write_bytes(DATA)
        self.events = []
        """The receiver's."""

    def model(self, request):
        if request.message.text == "send":
            yield SendFile(self.source)
        yield "ok"

    @contextlib.asynccontextmanager
    async def server(self, **options):
        """A new server, which shares only the disk with earlier ones."""
        async with self.rt.serve(
            self.model,
            keys={"ann": KEY, "bob": "bobs-key"},
            files=self.folder / "store",
            window=lambda: FixedWindow(WINDOW),
            on_transfer=self._note,
            **options,
        ) as server:
            self.relay.target = server.port
            yield
            self.relay.cut()

    def connect(self, key=KEY):
        return self.rt.connect(
            self.url,
            api_key=key,
            reconnect=False,
            files=self.folder / "downloads",
            tokens=self.folder / "tokens",
            window=FixedWindow(WINDOW),
            on_transfer=self._note,
        )

    async def move(self, session):
        if self.direction == "up":
            return await session.send_file(self.source)
        transfer = (await session.ask("send").result()).transfers[-1]
        if transfer.error:
            raise transfer.error
        return transfer

    async def send(self, key=KEY):
        """In a new session: where it resumed, and the bytes that the link carried for it."""
        async with self.connect(key) as session:
            before = self.relay.carried[self.direction]
            transfer = await self.move(session)
            return transfer.resumed_at, self.relay.carried[self.direction] - before

    async def interrupt(self, tell_server=True):
        self.relay.cut_after(CUT, self.direction, tell_server=tell_server)
        with pytest.raises(JacError):
            await self.send()
        if tell_server:
            await self.failure()
        assert self.files() == {}

    async def failure(self):
        """The receiver's reason, once it has cleaned up."""
        await self.rt.until(lambda: self.events and isinstance(self.events[-1], FileFailed))
        return self.events[-1].error.reason

    def files(self):
        return {path.name: path.read_bytes() for path in self.inbox.iterdir() if path.is_file()}

    def partials(self):
        return list(self.inbox.glob(".jac/*.jacpart"))

    def assert_arrived(self, data=DATA):
        assert self.files() == {self.source.name: data}
        assert self.partials() == []

    def _note(self, event):
        if not event.transfer.sending:
            self.events.append(event)


@pytest.fixture(params=["up", "down"])
def way(request, rt, tmp_path):
    with Relay(None) as relay:
        yield Way(rt, request.param, relay, tmp_path)


def assert_only_the_rest_was_sent(resumed_at, carried):
    assert CUT - 2 * WINDOW <= resumed_at < CUT
    assert 0 < carried - (len(DATA) - resumed_at) < 8 * KIB


async def test_it_resumes_across_a_reconnect(rt, way):
    async with way.server():
        await way.interrupt()
        assert_only_the_rest_was_sent(*await way.send())
    way.assert_arrived()


async def test_it_resumes_across_a_restart_of_both_sides(rt, way):
    async with way.server():
        await way.interrupt()
    tokens._memory.clear()  # A new process would have none.
    async with way.server():
        assert_only_the_rest_was_sent(*await way.send())
    way.assert_arrived()


async def test_a_reconnect_takes_over_from_a_session_that_seems_alive(rt, way):
    async with way.server():
        await way.interrupt(tell_server=False)
        await way.send()
    way.assert_arrived()


async def test_sending_a_finished_file_again_confirms_it_even_after_a_restart(rt, way):
    async with way.server():
        await way.send()
    async with way.server():
        resumed_at, carried = await way.send()
    assert (resumed_at, carried < KIB) == (len(DATA), True)
    way.assert_arrived()


@pytest.mark.parametrize("now", [b"!" + DATA[1:], DATA[:1000]], ids=["edited", "shortened"])
async def test_a_source_that_changed_between_attempts_arrives_as_it_is_now(rt, way, now):
    async with way.server():
        await way.interrupt()
        way.source.write_bytes(now)
        assert (await way.send())[0] == 0
    way.assert_arrived(now)


async def test_a_damaged_partial_is_sent_again_from_the_start(rt, way):
    async with way.server():
        await way.interrupt()
        with way.partials()[0].open("r+b") as partial:
            partial.write(b"rot")
        assert (await way.send())[0] == 0
    way.assert_arrived()


async def test_a_full_disk_ends_the_transfer_alone_and_it_resumes(rt, way, monkeypatch):
    def write_all(fd, data, write_all=disk.write_all):
        if os.fstat(fd).st_size + len(data) > CUT:
            raise OSError(errno.ENOSPC, "No space left on device")
        write_all(fd, data)

    async with way.server(), way.connect() as session:
        with monkeypatch.context() as patch:
            patch.setattr(disk, "write_all", write_all)
            with pytest.raises(JacError, match="no_space"):
                await way.move(session)
            assert await way.failure() == "no_space"
        assert await answer(session, "still there?") == "ok"
        assert CUT - WINDOW <= (await way.move(session)).resumed_at <= CUT
    way.assert_arrived()


@pytest.mark.parametrize("way", ["up"], indirect=True)
async def test_another_users_token_starts_from_zero(rt, way):
    async with way.server():
        await way.interrupt()
        assert (await way.send("bobs-key"))[0] == 0
    assert (way.folder / "store" / "bob" / way.source.name).read_bytes() == DATA
    assert (way.files(), len(way.partials())) == ({}, 1)


@pytest.mark.parametrize("way", ["up"], indirect=True)
async def test_upload_goes_on_by_itself_with_a_server_that_has_lost_its_session(rt, way):
    def key():
        if way.relay.carried["up"]:
            until(lambda: any(isinstance(event, FileFailed) for event in way.events))
        return KEY

    async with way.server(limits=Limits(detached_lifetime=0.001)):
        way.relay.cut_after(CUT, "up")
        [file] = await rt.upload(way.url, [way.source], api_key=key)
    assert (file.name, file.size) == (way.source.name, len(DATA))
    first, second = [event.offset for event in way.events if isinstance(event, FileStarted)]
    assert first == 0 and CUT - 2 * WINDOW <= second < CUT
    way.assert_arrived()
