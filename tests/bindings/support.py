"""Models, tools and short cuts that the bindings' tests share."""

import contextlib
import json
import threading

from websockets.sync.client import connect as websocket

from jac_bindings.models import echo

KEY = "test-key"


@contextlib.asynccontextmanager
async def talk(rt, model=echo, server=None, **options):
    """A client session with a server of its own, which `server` gives options to."""
    async with (
        rt.serve(model, keys=KEY, **(server or {})) as running,
        rt.connect(running.ws_url, api_key=KEY, **options) as session,
    ):
        yield session


async def answer(session, text, **options):
    return (await session.ask(text, **options).result()).text


def silence(relay):
    """Makes the relay's open connections carry nothing more, and tells neither side."""
    for connection in relay._connections:
        connection._broken.set()


class Endless:
    """A plain model that talks until it is stopped, if asked "go"; else it repeats the question."""

    def __init__(self, piece="word " * 20):
        self.piece = piece
        self.count = 0
        self.stopped = threading.Event()

    def __call__(self, request):
        if request.message.text != "go":
            yield request.message.text
            return
        try:
            while True:
                self.count += 1
                yield self.piece
        finally:
            self.stopped.set()


class Gated:
    """A plain model that repeats what the user has said so far, with a `+` between messages.

    If the last message starts with "wait", it then waits for `go` and adds " done". If it is
    "silent", the model waits before it says anything.
    """

    def __init__(self):
        self.go = threading.Event()
        self.running = []

    def __call__(self, request):
        text = request.message.text
        self.running.append(text)
        try:
            if text != "silent":
                said = [item for item in request.conversation if item.role == "user"]
                yield "+".join(item.text for item in said)
            if text.startswith(("wait", "silent")):
                while not self.go.wait(0.01):
                    yield ""  # A plain model can be stopped only where it yields.
                yield " done"
        finally:
            self.running.remove(text)


async def settled(rt, value):
    """Waits until `value()` has stopped changing, and returns it."""
    last = None
    while (now := value()) != last or not now:
        last = now
        await rt.sleep(0.15)
    return now


class RawClient:
    """A blocking JAC client that says whatever a test wants."""

    def __init__(self, server, key=KEY, **options):
        options.setdefault("subprotocols", ["jac.v1"])
        self.socket = websocket(
            server.ws_url + "/jac/v1/session",
            additional_headers={"Authorization": f"Bearer {key}"},
            compression=None,
            proxy=None,
            **options,
        )

    def __enter__(self):
        self.socket.__enter__()
        return self

    def __exit__(self, *error):
        self.socket.__exit__(None, None, None)

    def send(self, type, **fields):
        self.socket.send(json.dumps({"type": type, **fields}))

    def receive(self):
        return json.loads(self.socket.recv(timeout=30))

    def declare(self, **fields):
        self.send("session.declare", **fields)
        return self.receive()

    def until(self, type):
        while (message := self.receive())["type"] != type:
            pass
        return message
