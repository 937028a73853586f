import asyncio
import runpy
from pathlib import Path

import httpx
import pytest

from jac_bindings import asyncio as binding
from jac_bindings.models import Upstream
from jac_bindings.threads import Responses, connect, serve
from jac_proto import Message, ModelError, ModelRequest, TurnError, Usage
from jac_proto.responses import RetryPolicy, StatusError
from tests.bindings.scripted import Scripted
from tests.responses.support import (
    SSE_HEAD,
    answer,
    chunk,
    delta,
    event,
    plain,
    streamed,
)

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
KEYS = {"ann": "key-ann", "bob": "key-bob"}


def load(file, name):
    assert len((EXAMPLES / file).read_text().splitlines()) <= 30
    return runpy.run_path(str(EXAMPLES / file))[name]


def upstream(server):
    return Upstream(server.url, "m", retry=RetryPolicy(retries=0))


def test_a_quota_counts_both_protocols_for_each_user():
    async def main(model):
        async with (
            binding.serve(model, port=0, keys=KEYS) as front,
            binding.connect(front.ws_url, api_key="key-ann") as session,
            binding.Responses(front.url, api_key="key-ann") as ann,
            binding.Responses(front.url, api_key="key-bob") as bob,
        ):
            assert (await session.ask("1").result()).text == "ok"
            assert (await ann.create(input="2")).text == "ok"
            with pytest.raises(StatusError) as caught:
                await ann.stream(input="3").result()
            assert (caught.value.status, caught.value.code) == (429, "insufficient_quota")
            with pytest.raises(TurnError, match="today's tokens"):
                await session.ask("4").result()
            assert (await bob.create(input="5")).text == "ok"

    with Scripted(answer("ok")) as behind:  # Each answer takes 368 tokens.
        asyncio.run(main(load("quota.py", "with_quota")(upstream(behind), 1000, 400)))
    assert len(behind.requests) == 3


def test_fifty_requests_at_once_stay_within_the_quota():
    async def model(request):
        await asyncio.sleep(0)  # Every request is admitted or refused before the first one ends.
        yield "ok"
        yield Usage(1, 399)

    async def tokens_of(limited):
        request = ModelRequest(user="ann", conversation=(Message("user", ("hi",)),))
        try:
            *_, usage = [output async for output in limited(request)]
        except ModelError as error:
            return error.code
        return usage.input_tokens + usage.output_tokens

    async def main(limited):
        return await asyncio.gather(*(tokens_of(limited) for _ in range(50)))

    spent = asyncio.run(main(load("quota.py", "with_quota")(model, 1000, 400)))
    assert spent == [400] * 2 + ["insufficient_quota"] * 48


@pytest.mark.parametrize(("question", "pieces"), [("1", 20), ("long " * 20, 1)], ids=["out", "in"])
def test_cancelling_does_not_get_round_the_quota(question, pieces):
    async def main(model):
        async with (
            binding.serve(model, port=0) as front,
            binding.connect(front.ws_url, api_key=front.key) as session,
        ):
            turn = session.ask(question)
            async for _ in turn:
                turn.cancel()
            with pytest.raises(TurnError, match="today's tokens"):
                await session.ask("2").result()

    with Scripted(SSE_HEAD + chunk(delta("on ") * pieces)) as behind:
        asyncio.run(
            main(load("quota.py", "with_quota")(upstream(behind), 40, 30 if pieces > 1 else 15))
        )


@pytest.mark.parametrize(
    ("failure", "falls_back"),
    [
        (plain(503, b""), True),
        (streamed(event("created", response={}), event("error", code="insufficient_quota")), True),
        (plain(400, b""), False),
        (streamed(delta("so far"), event("error", code="server_error")), False),
    ],
    ids=["down", "out of credit", "bad input", "in mid-answer"],
)
def test_a_route_falls_back_unless_that_would_not_help(failure, falls_back):
    with Scripted(failure) as first, Scripted(answer("spare")) as spare:
        routes = {"smart": [upstream(first), upstream(spare)], "fast": [upstream(spare)]}
        with (
            serve(load("fallback.py", "routed")(routes), port=0, keys=KEYS) as front,
            connect(front.ws_url, api_key="key-ann") as session,
            Responses(front.url, api_key="key-ann") as client,
        ):
            if falls_back:
                assert session.ask("q").result().text == "spare"
                assert client.stream(model="smart", input="q").result().text == "spare"
            else:
                with pytest.raises(TurnError):
                    session.ask("q").result()
                assert not spare.requests
            assert client.create(model="fast", input="q").text == "spare"
            with pytest.raises(StatusError, match="no such model"):
                client.create(model="other", input="q")
            listed = httpx.get(
                f"{front.url}/v1/models", headers={"Authorization": "Bearer key-ann"}
            )
            assert [entry["id"] for entry in listed.json()["data"]] == ["smart", "fast"]
