"""The races of a resume, each forced by playing the ASGI server or the socket's peer."""

import asyncio
import contextlib
import importlib
import json
import socket
from time import monotonic

import pytest

from jac_bindings._driver.link import SocketLink
from jac_bindings.asgi import App
from jac_proto import ClientConnection, Limits
from tests.bindings.support import KEY, Endless, settled

on_asyncio = pytest.mark.parametrize("rt", ["asyncio"], indirect=True)


class Call:
    """One WebSocket of an ASGI server, whose client sends `first` and then what a test says."""

    def __init__(self, app, first):
        self.incoming, self.sent = asyncio.Queue(), []
        self.incoming.put_nowait({"type": "websocket.connect"})
        self.say(**first)
        scope = {"type": "websocket", "path": "/jac/v1/session", "subprotocols": ["jac.v1"]}
        scope["headers"] = [(b"authorization", f"Bearer {KEY}".encode())]
        self.task = asyncio.create_task(app(scope, self.incoming.get, self._send))

    def say(self, **message):
        self.incoming.put_nowait({"type": "websocket.receive", "text": json.dumps(message)})

    async def leave(self, code):
        self.incoming.put_nowait({"type": "websocket.disconnect", "code": code})
        await self.task

    async def _send(self, event):
        if event["type"] == "websocket.send":
            self.sent.append(json.loads(event["text"]))


@contextlib.asynccontextmanager
async def detached(rt, model):
    """An app whose model has filled a session's backlog, and the request that would resume it."""
    app = App(model, keys=KEY)
    async with app.lifespan():
        call = Call(app, {"type": "session.declare", "client_caps": ["session.resume"]})
        call.say(type="user.message", content="go")
        await settled(rt, lambda: model.count)
        await call.leave(1006)
        ready, *rest = [each for each in call.sent if each["type"] != "session.ack"]
        request = {"type": "session.resume", "resume_token": ready["resume_token"], "attempt": 1}
        yield app, request | {"received": len(rest)}
    await rt.until(model.stopped.is_set)
    await rt.until(lambda: not app._service.budget.held())


@on_asyncio
async def test_a_paused_model_goes_on_when_a_resume_confirms_all_its_output(rt):
    async with detached(rt, model := Endless("x" * 10_000)) as (app, request):
        before, call = model.count, Call(app, request)
        await rt.until(lambda: model.count > before, timeout=2)  # A timer would wake it after 3 s.
        await call.leave(1000)


@on_asyncio
async def test_of_two_resumes_that_come_together_only_the_later_is_served(rt):
    async with detached(rt, Endless("x" * 10_000)) as (app, request):
        first, second = Call(app, request), Call(app, request | {"attempt": 2})
        await asyncio.wait_for(first.task, 5)
        await rt.until(lambda: len(second.sent) > 1)
        assert (first.sent, second.sent[0]["type"]) == ([], "session.resumed")
        await second.leave(1000)


@on_asyncio
async def test_a_call_that_is_cancelled_as_it_resumes_ends_the_session(rt):
    async with detached(rt, model := Endless("x" * 10_000)) as (app, request):
        [home], call = app._service.sessions.owners(), Call(app, request)
        while home.stopped:
            await asyncio.sleep(0)
        call.task.cancel()
        await asyncio.wait([call.task])
        await rt.until(model.stopped.is_set, timeout=5)


async def test_a_link_that_takes_a_socket_whose_peer_has_hung_up_is_closed(rt):
    await take_a_closed_socket(rt)


async def take_a_closed_socket(rt):
    runtime = importlib.import_module(f"jac_bindings.{rt.name}").Session.runtime()
    home, dialled = SocketLink(runtime, Limits()), SocketLink(runtime, Limits())
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for link in home, dialled:
            await link.open(socket.create_connection(listener.getsockname()))
            listener.accept()[0].close()
            await rt.until(lambda link=link: link.stopped)
    with dialled.lock, home.lock:
        home.machine = connection = ClientConnection("ws://127.0.0.1", now := monotonic())
        home.take_socket(dialled, now)
        home.advance(now)
        assert home.stopped and connection.finished
    await runtime.join(monotonic() + 5)
