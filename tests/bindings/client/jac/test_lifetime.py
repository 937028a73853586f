"""A session or server that is inherited by a forked child, or dropped without being closed."""

import contextlib
import gc
import os
import subprocess
import sys
import weakref

import pytest

from jac_proto import MemoryInbox, ModelError, TurnError
from tests.bindings.runtimes import RUNTIMES, our_threads, sockets
from tests.bindings.support import KEY, talk

FORK = """
import os, signal, sys
from jac_bindings.models import echo
from jac_proto import LocalProtocolError
from tests.bindings.runtimes import RUNTIMES

async def read(events):
    return [event async for event in events]

async def misuse(session, turn):
    signal.alarm(10)
    for call in (
        lambda: session.ask("child").result(),
        lambda: session.send_file(b"", "child"),
        lambda: read(session.events()),
        lambda: read(turn),
        turn.result,
    ):
        try:
            await call()
        except LocalProtocolError as error:
            print("forked" in str(error), flush=True)
    turn.cancel()

async def main():
    async with rt.serve(echo, keys="key") as server:
        async with rt.connect(server.ws_url, api_key="key") as session:
            turn = session.ask("word " * 3000)
            if not (child := os.fork()):
                await misuse(session, turn)
                if rt.blocking:
                    sys.exit()
                await session.close()
                await server.close()
                os._exit(0)  # An event loop does not survive being unwound in two processes.
            print(os.waitpid(child, 0)[1], len((await turn.result()).text.split()))
        async with rt.connect(server.ws_url, api_key="key") as session:
            print((await session.ask("again").result()).text)

rt = RUNTIMES[sys.argv[1]]()
rt.run(main)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("name", RUNTIMES)
def test_a_forked_child_is_refused_and_its_exit_leaves_the_parent_alone(name):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", FORK, name]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (ended.stdout.split(), ended.stderr) == (["True"] * 5 + ["0", "3000", "again"], "")


def moody(request):
    if request.message.text == "fail":
        raise ModelError("no")
    yield "yes"


@pytest.mark.parametrize("last", ["turn", "failed turn", "upload"])
async def test_a_session_that_is_dropped_closes_and_warns(rt, tmp_path, last):
    async def use():
        session = rt.connect(server.ws_url, api_key=KEY, trace=tmp_path / "trace")
        await session.open()
        if last == "upload":
            await session.send_file(b"up", "up.txt")
        else:
            with contextlib.suppress(TurnError):
                await session.ask("hi" if last == "turn" else "fail").result()

    def is_gone():
        gc.collect()
        return sockets() <= opened and our_threads() <= threads

    async with rt.serve(moody, keys=KEY, files=MemoryInbox()) as server:
        opened, threads = sockets(), our_threads()
        with pytest.warns(ResourceWarning, match="not closed"):
            await use()
            await rt.until(is_gone, 5)


async def test_a_session_keeps_no_finished_turn(rt):
    async with talk(rt) as session:
        results = [weakref.ref(await session.ask("hi", timeout=60).result()) for _ in range(3)]
        await rt.until(lambda: not any(result() for result in results), 3)
