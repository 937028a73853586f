"""uvloop hands over its reads in another way than asyncio's own loops do."""

import pytest

from benchmarks.relay import Relay
from jac_bindings.asyncio import Responses, connect, serve
from jac_bindings.models import echo
from jac_proto import MemoryInbox
from tests.bindings.runtimes import Asyncio
from tests.bindings.server.test_takeover import take_a_closed_socket


def test_both_protocols_and_a_file_work_on_uvloop():
    uvloop = pytest.importorskip("uvloop")
    inbox, data = MemoryInbox(), bytes(range(256)) * 20_000

    async def main():
        async with serve(echo, keys="k", files=inbox) as server:
            async with connect(server.ws_url, api_key="k") as session:
                await session.send_file(data, "a.bin")
                turn = await session.ask("a b").result()
            async with Responses(server.url, api_key="k") as client:
                return turn.text, (await client.stream(input="c d").result()).text

    assert uvloop.run(main()) == ("a b", "c d")
    assert inbox.files[0].data == data


def test_a_socket_changes_hands_on_uvloop():
    uvloop, text = pytest.importorskip("uvloop"), "word " * 2000

    async def main():
        async with serve(echo, keys="k") as server:
            with Relay(server.port) as relay:
                async with connect(f"ws://127.0.0.1:{relay.port}", api_key="k") as session:
                    relay.cut_after(5000, "down", tell_server=False)
                    return [(await session.ask(each).result()).text for each in (text, "more")]

    assert uvloop.run(main()) == [text, "more"]


def test_a_socket_that_is_closed_already_changes_hands_on_uvloop():
    uvloop = pytest.importorskip("uvloop")
    uvloop.run(take_a_closed_socket(Asyncio()))
