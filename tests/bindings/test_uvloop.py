"""uvloop hands over its reads in another way than asyncio's own loops do."""

import pytest

from jac_bindings.asyncio import Responses, connect, serve
from jac_bindings.models import echo
from jac_proto import MemoryInbox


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
