"""Asking and cancelling against a model that blocks."""

import threading

import pytest

from jac_proto.errors import JacError
from jac_proto.limits import Limits
from jac_proto.model import runs
from jac_proto.responses import RetryPolicy

KEYS = {user: f"key-{user}" for user in ("ann", "bob", "eve")}


class Blocking:
    def __init__(self):
        self.entered = 0
        self.release = threading.Event()

    def __call__(self, request):
        yield "hm"
        if request.message.text == "block":
            self.entered += 1
            self.release.wait(60)


async def over_jac(rt, server, user, text, started):
    async with rt.connect(server.ws_url, api_key=KEYS[user]) as session:
        turn = session.ask(text)
        async for _ in turn:
            await rt.until(started)
            turn.cancel()
        await turn.result()


async def over_responses(rt, server, user, text, started):
    async with (
        rt.Responses(server.url, api_key=KEYS[user], retry=RetryPolicy(retries=0)) as client,
        client.stream(input=text) as stream,
    ):
        async for _ in stream:
            await rt.until(started)
            break


@pytest.mark.parametrize("way", [over_jac, over_responses], ids=["jac", "responses"])
async def test_abandoned_runs_are_bounded_for_each_user_and_in_all(rt, way, monkeypatch):
    monkeypatch.setattr(runs, "_MAX_WAIT", 0.05)
    model, limits = Blocking(), Limits(max_user_abandoned_runs=3, max_abandoned_runs=4)

    async def abandon(user):
        before, counts = model.entered, server.service.model.limiter.abandoned
        await way(rt, server, user, "block", lambda: model.entered > before)
        await rt.until(lambda: counts.total() == model.entered)

    async with rt.serve(model, keys=KEYS, limits=limits) as server:
        try:
            for user in ("ann", "ann", "ann", "bob"):
                await abandon(user)
            for user, limit in (("ann", "max_user_abandoned_runs"), ("bob", "max_abandoned_runs")):
                with pytest.raises(JacError, match=limit):
                    await abandon(user)
            await way(rt, server, "eve", "hi", lambda: True)
            assert model.entered == 4
        finally:
            model.release.set()
        await rt.until(lambda: not server.service.model.limiter.abandoned)
        await way(rt, server, "ann", "hi", lambda: True)
