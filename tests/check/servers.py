"""Runs a check on a virtual clock, against our server with chosen parts broken."""

import json
from types import SimpleNamespace

from jac_bindings.models import echo
from jac_proto import (
    ConnectionLost,
    Limits,
    MemoryInbox,
    ReplyWanted,
    ResumeWanted,
    ServerSession,
    SessionTable,
)
from jac_proto._support.machine import earliest
from jac_proto._transport.http.url import parse_url
from jac_proto._transport.websocket import ServerWebSocket
from jac_proto.check import Check

KEY = 'sk-the/real"key'
LATENCY = 0.02
DETACHED = SessionTable()


class Server:
    """One connection of our server. Each option breaks something.

    `hears` and `says` get this object and a message as a dict (a binary one as bytes). They may
    change it, or return a list of messages to take its place. `wire` rewrites outgoing bytes.
    """

    def __init__(self, now, inbox, **options):
        self.options = {"inbox": inbox, "resumable": True, **options}
        self.hears = self.options.pop("hears", lambda server, message: None)
        self.says = self.options.pop("says", lambda server, message: None)
        self.wire = self.options.pop("wire", bytes)
        self.closes = self.options.pop("closes", lambda server, code: code)
        self.model = self.options.pop("model", echo)
        self.socket = ServerWebSocket(
            now,
            path="/jac/v1/session",
            subprotocol=self.options.pop("subprotocol", "jac.v1"),
            authenticate=self.options.pop("authenticate", {KEY: "user"}.get),
            limits=Limits(ping_interval=1000),
        )
        self.session = None
        self.heard = []
        self.gone = False

    def receive_data(self, data, now):
        messages = self.socket.receive_data(data, now)
        if self.socket.opened and not self.session:
            self.session = ServerSession(now, **self.options)
        for raw in messages:
            message = json.loads(raw) if raw[:1] == "{" else raw
            self.heard.append(message)
            for each in self._filtered(self.hears, message):
                self.session.receive_message(each, now)
            self._work(now)

    def receive_eof(self, now):
        if self.session:
            cut = self.socket.peer_close_code is None
            self.session.receive_close(ConnectionLost("cut") if cut else None, now)
            if self.session.detached:
                DETACHED.add(self.session.user, self.session.resume_token, self.session)
            self.session.run_jobs(now)

    def handle_timer(self, now):
        if self.session:
            self.session.handle_timer(now)
            self._work(now)

    def next_deadline(self):
        return self.session and self.session.next_deadline()

    def data_to_send(self):
        return b"" if self.gone else self.wire(bytes(self.socket.data_to_send()))

    def say(self, type, **fields):
        self.socket.send_texts([json.dumps({"type": type, **fields}).encode()])
        return []

    def _filtered(self, hook, message):
        instead = hook(self, message)
        messages = instead if isinstance(instead, list) else [message]
        return [json.dumps(each) if isinstance(each, dict) else each for each in messages]

    def _work(self, now):
        for event in self.session.events():
            if isinstance(event, ReplyWanted):
                for output in self.model(event.reply.request):
                    event.reply.add(output, now)
                event.reply.finish(now)
            elif isinstance(event, ResumeWanted):
                if (earlier := DETACHED.find(event)) and earlier.take_over(event, now):
                    DETACHED.remove(earlier.user, earlier.resume_token)
                    self.session = earlier
                else:
                    self.session.refuse_resume(now)
        self.session.run_jobs(now)
        for text in self.session.messages_to_send():
            texts = self._filtered(self.says, json.loads(text))
            self.socket.send_texts([each.encode() for each in texts])
        if self.session.closed and (code := self.closes(self, self.session.close_code)):
            self.socket.close(code, "", now)


def on(type, action):
    """A hook that calls `action(server, message)` for one type of message."""

    def hook(server, message):
        if isinstance(message, dict) and message["type"] == type:
            return action(server, message)

    return hook


def change(type, **fields):
    return on(type, lambda server, message: message.update(fields))


def without(type, field):
    return on(type, lambda server, message: [{k: v for k, v in message.items() if k != field}])


def drop(type):
    return on(type, lambda server, message: [])


def recode(old, new):
    return on("error", lambda _, error: error["code"] == old and error.update(code=new))


def run(make=Server, key=KEY, model_name=None, latency=LATENCY, **options):
    """Gives `results` by name, the names that `failed` or were `skipped`, and more."""
    now, inbox, pairs, servers, most = 0.0, MemoryInbox(), [], [], 0
    check = Check(parse_url("ws://127.0.0.1"), now, api_key=key, model=model_name)
    while True:
        for probe in check.start(now):
            servers.append(make(now, inbox, **options))
            pairs.append((probe, servers[-1]))
        if not pairs:
            break
        most = max(most, sum(not probe.finished for probe, _ in pairs))
        flying = [(b, a.data_to_send()) for pair in pairs for a, b in (pair, pair[::-1])]
        ending = [(probe, server) for probe, server in pairs if probe.finished or server.gone]
        if ending or any(data for _, data in flying):
            now += latency
        else:
            now = max(now, earliest(*(end.next_deadline() for pair in pairs for end in pair)))
        for end, data in flying:
            if data:
                end.receive_data(data, now)
        for pair in ending:
            pairs.remove(pair)
            for end in pair:
                end.receive_eof(now)
        for pair in pairs:
            for end in pair:
                end.handle_timer(now)
    results = {result.rule.name: result for result in check.results()}
    return SimpleNamespace(
        results=results,
        failed={name for name, result in results.items() if result.verdict == "fail"},
        skipped={name for name, result in results.items() if result.verdict == "skip"},
        evidence="\n".join(result.evidence for result in results.values()),
        seconds=now,
        servers=servers,
        most_at_once=most,
        inbox=inbox,
    )
