"""A raw peer for each role. It reads and writes plain JSON, and shares no code with the engine."""

import hashlib
import json

from wsproto import ConnectionType, WSConnection
from wsproto.events import AcceptConnection, BytesMessage, CloseConnection, Request, TextMessage

from jac_proto import (
    ClientConnection,
    ClientSession,
    Closed,
    ConnectionLost,
    ConnectionWanted,
    Keys,
    Limits,
    RemoteProtocolError,
    ReplyWanted,
    ServerConnection,
    ServerSession,
    ToolCall,
)
from jac_proto.testing import Pair

CAPS = ["file.transfer", "turn.cancel", "tool.attachments"]
LATER_CAPS = ["session.history", "session.instructions", "session.history.parts"]
LATER_CAPS += ["session.options", "session.compact", "message.attachments"]
KEY = "jac-the-key-of-ann"


def tool(name, **fields):
    return {"type": "function", "function": {"name": name, **fields}}


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


class Raw:
    """Talks to `ours` in whole messages."""

    def __init__(self, ours):
        self.ours = ours
        self.session = getattr(ours, "session", ours)
        self.now = 0.0
        self.close_code = None
        self._events = []

    def send(self, type, **fields):
        """Send one message, and return the answers."""
        return self.send_raw(json.dumps({"type": type, **fields}))

    def send_raw(self, data):
        self.put(data)
        return self.read()

    def put(self, data):
        self.ours.receive_message(data, self.now)

    def read(self):
        self.ours.run_jobs(self.now)
        return [json.loads(m) if isinstance(m, str) else m for m in self._take()]

    def wait(self, seconds):
        self.now += seconds
        self.ours.handle_timer(self.now)
        return self.read()

    def events(self):
        events, self._events = self._events + self.ours.events(), []
        return events

    def broke(self, answers, code, naming=""):
        """Check that `answers` end the session as a broken rule does."""
        assert summary(answers) == [(code, "session")]
        assert naming in answers[0]["message"]
        assert self.close_code == code
        events = self.events()
        assert [isinstance(event, Closed) for event in events].count(True) == 1
        assert type(events[-1].cause) is RemoteProtocolError
        assert events[-1].cause.code == code
        return True

    def _take(self):
        if self.ours.closed:
            self.close_code = self.ours.close_code
        return self.ours.messages_to_send()


class OverBytes(Raw):
    """The same through wsproto. Pings go unanswered, so keep them away with long limits."""

    def put(self, data):
        message = TextMessage(data) if isinstance(data, str) else BytesMessage(data)
        self.ours.receive_data(self.socket.send(message), self.now)

    def _take(self):
        while data := self.ours.data_to_send():
            self.socket.receive_data(bytes(data))
        messages = []
        for event in self.socket.events():
            if isinstance(event, CloseConnection):
                self.close_code = event.code
            elif hasattr(event, "message_finished"):
                messages.append(event.data)
        return messages


class ClientMoves:
    def declare(self, **fields):
        (self.ready,) = self.send("session.declare", **fields)
        self.events()
        return self

    def ask(self, content="hi", **fields):
        assert self.send("user.message", content=content, **fields) == []
        return self.reply()

    def reply(self):
        """The model reply that the server wants now."""
        (reply,) = [event.reply for event in self.events() if isinstance(event, ReplyWanted)]
        return reply

    def model(self, reply, *outputs):
        """Play the model to its end, and return what the client gets."""
        for output in outputs:
            reply.add(output, self.now)
        reply.finish(self.now)
        return self.read()

    def in_round(self, *ids):
        """Open a turn whose model calls a tool for each id."""
        self.model(self.ask(), *[ToolCall("dig", {}, call_id) for call_id in ids])
        return self

    def upload(self, transfer_id, name="a.txt"):
        self.send("file.offer", transfer_id=transfer_id, name=name, size=0)
        done = self.send("file.complete", transfer_id=transfer_id, sha256=EMPTY_SHA256)
        assert summary(done) == ["file.complete"]


class ServerMoves:
    def accept(self, caps=CAPS):
        (self.declared,) = self.read()
        self.send("session.ready", server_caps=caps)
        self.events()
        return self

    def turn(self):
        """Have the client open a turn."""
        result = self.ours.send_message("hi", self.now)
        assert summary(self.read()) == ["user.message"]
        return result

    def say(self, content):
        return self.send("assistant.chunk", delta={"content": content})

    def call(self, call_id):
        return self.send("tool.call", call_id=call_id, name="dig", arguments={})


class RawClient(ClientMoves, Raw):
    def __init__(self, limits=None, **options):
        super().__init__(ServerSession(0, "ann", limits=Limits(**limits or {}), **options))


class RawServer(ServerMoves, Raw):
    def __init__(self, limits=None, **options):
        super().__init__(ClientSession(0, limits=Limits(**limits or {}), **options))


def _quiet(limits):
    return Limits(**{"ping_interval": 1e6, **(limits or {})})


class ByteClient(ClientMoves, OverBytes):
    def __init__(self, limits=None, **options):
        super().__init__(ServerConnection(Keys({"ann": KEY}), 0, limits=_quiet(limits), **options))
        self.socket = WSConnection(ConnectionType.CLIENT)
        self.ours.receive_data(self.socket.send(upgrade()), 0)
        assert self._take() == []


class ByteServer(ServerMoves, OverBytes):
    def __init__(self, limits=None, **options):
        super().__init__(
            ClientConnection("ws://127.0.0.1", 0, api_key=KEY, limits=_quiet(limits), **options)
        )
        self.socket = WSConnection(ConnectionType.SERVER)
        self.socket.receive_data(bytes(self.ours.data_to_send()))
        (self.request,) = self.socket.events()
        self.ours.receive_data(self.socket.send(AcceptConnection("jac.v1")), 0)


def upgrade(key=KEY, subprotocols=("jac.v1",), target="/jac/v1/session"):
    headers = [(b"Authorization", f"Bearer {key}".encode())]
    return Request("127.0.0.1", target, extra_headers=headers, subprotocols=list(subprotocols))


EMPTY_SHA256 = hashlib.sha256().hexdigest()


def summary(messages):
    """Each message's type, or an error's code and scope."""
    return [(m["code"], m["scope"]) if m["type"] == "error" else m["type"] for m in messages]


def refused(answers, code, scope, naming):
    assert summary(answers) == [(code, scope)]
    assert naming in answers[0]["message"]
    return True


TOKEN = "the-secret-token-of-a-session"


def resumable_client(limits=None, **options):
    """A raw client of our server, in a session that can be resumed."""
    return RawClient(limits, resumable=True, **options).declare(client_caps=["session.resume"])


def resumable_server(limits=None, caps=(*CAPS, *LATER_CAPS), **options):
    """A raw server for our client, in a session that can be resumed."""
    raw = RawServer(limits, **{"reconnect": True, **options})
    raw.read()
    raw.send("session.ready", server_caps=[*caps, "session.resume"], resume_token=TOKEN)
    raw.events()
    return raw


def redial(raw, seconds=5):
    """Cut a raw server's link, and return what the client says first on its next connection."""
    raw.ours.receive_close(ConnectionLost("cut"), raw.now)
    raw.wait(seconds)
    assert isinstance(raw.events()[-1], ConnectionWanted)
    raw.ours.open(raw.now)
    return raw.read()


def seen(pair, kind):
    """A simulated client's events of this kind."""
    return [event for event in pair.client_events if isinstance(event, kind)]


def finish(pair, turn):
    pair.run_until(lambda: turn.ended)
    return turn


def assert_same_conversation(pair):
    """Check that the next model gets the same from this session as from its client's history."""
    inbox = pair._server_options["inbox"]
    twin = Pair(client={"history": pair.client.history}, server={"inbox": inbox})
    asked = len(pair.server.requests)
    twin.ask("next"), pair.ask("next")
    assert twin.server.requests[0].conversation == pair.server.requests[asked].conversation
