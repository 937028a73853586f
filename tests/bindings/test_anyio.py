"""`jac_bindings.anyio`, under each of anyio's backends."""

import anyio
import pytest

import jac_bindings.anyio
import jac_bindings.asyncio
from jac_bindings.anyio import Responses, connect, serve, upload
from jac_bindings.models import echo
from jac_proto import MemoryInbox, SendFile
from tests.bindings.runtimes import leftovers
from tests.bindings.support import KEY, answer


@pytest.fixture(params=["asyncio", "trio"])
def backend(request):
    with leftovers():
        yield request.param


def test_it_has_the_names_of_the_other_bindings():
    assert jac_bindings.anyio.__all__ == jac_bindings.asyncio.__all__


def test_both_protocols_run_tools_that_use_anyio(backend):
    async def nap() -> str:
        with anyio.move_on_after(0.001):
            await anyio.sleep_forever()
        return "rested"

    server = serve(echo, keys=KEY, files=MemoryInbox())  # No loop is running yet.

    async def main():
        async with server:
            async with connect(server.ws_url, api_key=KEY, tools=[nap]) as session:
                assert await answer(session, "/call nap") == "rested"
            async with Responses(server.url, api_key=KEY) as client:
                assert (await client.run(input="/call nap", tools=[nap]).result()).text == "rested"
            [file] = await upload(server.ws_url, [SendFile(b"abc", "a.txt")], api_key=KEY)
            assert file.size == 3

    anyio.run(main, backend=backend)


@pytest.mark.parametrize("protocol", ["jac", "responses"])
def test_a_cancel_scope_leaves_nothing_running(backend, protocol):
    steps = []

    async def main():
        async def stuck():
            scope.cancel()
            try:
                await anyio.sleep_forever()
            finally:
                with anyio.CancelScope(shield=True):
                    await anyio.sleep(0.02)
                steps.append("the tool has ended")

        with anyio.CancelScope() as scope:
            async with serve(echo, keys=KEY) as server:
                if protocol == "jac":
                    async with connect(server.ws_url, api_key=KEY, tools=[stuck]) as session:
                        await answer(session, "/call stuck")
                else:
                    async with Responses(server.url, api_key=KEY) as client:
                        await client.run(input="/call stuck", tools=[stuck]).result()
        assert scope.cancelled_caught and steps == ["the tool has ended"]

    anyio.run(main, backend=backend)
