"""A JAC server and client on Twisted. They move files between disks, and resume after a cut.

JAC_API_KEY=secret python twisted_files.py serve 8765 uploads
JAC_API_KEY=secret python twisted_files.py send ws://127.0.0.1:8765 big.bin
"""

import os
import sys
from time import monotonic

from twisted.internet import defer, endpoints, protocol, reactor, task, threads

import jac_proto as jac
from jac_bindings.store import Store, Tokens, as_source, state_folder


class Driver(protocol.Protocol):
    """Runs a connection of either role, and passes its events to `react`."""

    def __init__(self, conn, react):
        self.conn, self.react = conn, react
        self.full, self.timer = False, None

    def connectionMade(self):
        self.transport.setTcpNoDelay(True)
        self.transport.registerProducer(self, streaming=True)
        self.step()

    def dataReceived(self, data):
        self.conn.receive_data(data, monotonic())
        self.step()

    def connectionLost(self, reason):
        self.conn.receive_eof(monotonic())
        self.step()

    def pauseProducing(self):
        self.full = True

    stopProducing = pauseProducing

    def resumeProducing(self):
        self.full = False
        self.step()

    def job_done(self, _, job):
        self.conn.finish_job(job, monotonic())
        self.step()

    def step(self):
        conn, now = self.conn, monotonic()
        conn.handle_timer(now)
        while True:
            while job := conn.next_job(now):
                threads.deferToThread(job.run).addCallback(self.job_done, job)
            if not (events := conn.events()):
                break
            for event in events:
                self.react(conn, event, now)
        while not self.full and (data := conn.data_to_send()):
            self.transport.write(bytes(data))
        if conn.finished and not self.full:
            self.transport.loseConnection()
        if self.timer and self.timer.active():
            self.timer.cancel()
        if (deadline := conn.next_deadline()) is not None:
            self.timer = reactor.callLater(max(0, deadline - now), self.step)


def serve(_, port, folder):
    keys, store = jac.Keys({"default": os.environ["JAC_API_KEY"]}), Store(folder)

    def inbox(offer):
        return store.folder(offer.user)(offer)

    def react(conn, event, now):
        if isinstance(event, jac.ReplyWanted):
            event.reply.add("I only take files.", now)
            event.reply.finish(now)

    def accept():
        return Driver(jac.ServerConnection(keys, monotonic(), inbox=inbox), react)

    listener = reactor.listenTCP(int(port), protocol.Factory.forProtocol(accept), 50, "127.0.0.1")
    print(f"ws://127.0.0.1:{listener.getHost().port}", flush=True)
    return defer.Deferred()  # Serve until interrupted.


async def send(_, url, path):
    conn = jac.ClientConnection(url, monotonic(), api_key=os.environ["JAC_API_KEY"])
    if conn.url.secure:
        sys.exit("this example has no TLS; give it a ws:// URL")
    source = as_source(path, None, Tokens(state_folder(), url))
    closed, stored = defer.Deferred(), []

    def react(conn, event, now):
        match event:
            case jac.SessionReady():
                conn.send_file(source, now)
            case jac.FileStarted(offset=offset):
                print(f"starting at {offset}")
            case jac.FileDone(file=file):
                print(file.sha256, file.name)
                stored.append(file)
                conn.end(now)
            case jac.FileFailed(error=error):
                print(error, file=sys.stderr)
                conn.end(now)
            case jac.Closed(cause):
                closed.callback(cause)

    server = endpoints.HostnameEndpoint(reactor, conn.url.host, conn.url.port)
    await endpoints.connectProtocol(server, Driver(conn, react))
    cause = await closed
    if not stored:
        sys.exit(str(cause or "the file was not sent"))


task.react({"serve": serve, "send": send}[sys.argv[1]], sys.argv[2:])
