"""A `send_file` that is given up, and at once made again, resumes and leaves one copy."""

import asyncio
import random

import pytest
import trio

from jac_proto import FixedWindow
from tests.bindings.support import talk


async def give_up(rt, session, path, ready):
    """Cancels `send_file`, as a timeout would, as soon as its transfer is `ready`."""

    async def wait():
        while not ready():
            await rt.sleep(0)

    if rt.name == "trio":
        async with trio.open_nursery() as nursery:
            nursery.start_soon(session.send_file, path)
            await wait()
            nursery.cancel_scope.cancel()
    else:
        task = asyncio.create_task(session.send_file(path))
        await wait()
        task.cancel()
        await asyncio.wait([task])


@pytest.mark.parametrize(
    ("size", "offset"), [(2_000_000, 300_000), (2_000_000, 0), (100, 100), (100, 0)]
)
async def test_it_resumes_with_no_orphan_or_second_copy(rt, tmp_path, size, offset):
    if rt.blocking:
        pytest.skip("a blocking call has no timeout")
    data, seen = random.Random(0).randbytes(size), {}

    def note(event):
        seen[event.transfer.name] = event.transfer.offset

    server = {"files": tmp_path / "in", "on_transfer": note, "window": lambda: FixedWindow(65536)}
    names = ["a", "b", "c"]
    async with talk(rt, server=server) as session:
        for name in names:
            (path := tmp_path / name).write_bytes(data)
            await give_up(rt, session, path, lambda name=name: seen.get(name, -1) >= offset)
            assert (await session.send_file(path)).resumed_at >= offset
    folder = tmp_path / "in" / "default"
    assert {path.name: path.read_bytes() for path in folder.glob("[!.]*")} == dict.fromkeys(
        names, data
    )
    assert list(folder.glob(".jac/*.jacpart")) == []
