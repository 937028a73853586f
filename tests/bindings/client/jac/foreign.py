"""A JAC server that shares no code with ours, and says whatever a test wants."""

import contextlib
import json
import threading

from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve


class Client:
    """The client, as the server sees it."""

    def __init__(self, socket):
        self.socket = socket

    def send(self, type, **fields):
        self.socket.send(json.dumps({"type": type, **fields}))

    def say(self, *pieces):
        for piece in pieces:
            self.send("assistant.chunk", delta={"content": piece})

    def until(self, type):
        while (message := json.loads(self.socket.recv(timeout=30)))["type"] != type:
            pass
        return message


@contextlib.contextmanager
def foreign_server(on_message):
    """Gives its URL. `on_message(client, content)` plays each turn, up to `assistant.done`."""

    def session(socket):
        client = Client(socket)
        with contextlib.suppress(ConnectionClosed):
            client.until("session.declare")
            client.send("session.ready", server_caps=["file.transfer"])
            while True:
                on_message(client, client.until("user.message")["content"])
                client.send("assistant.done")

    with serve(session, "127.0.0.1", 0, subprotocols=["jac.v1"], compression=None) as server:
        (thread := threading.Thread(target=server.serve_forever)).start()
        try:
            yield f"ws://127.0.0.1:{server.socket.getsockname()[1]}"
        finally:
            server.shutdown()
            thread.join()
