"""Measures a client's CPU for a token that arrives in a packet of its own, on many streams.

A step writes one token to each socket and waits until every reader has had it. The CPU of the
writing is left out. Each measurement has a process of its own, which it leaves without cleaning up.
"""

import asyncio
import multiprocessing
import os
import re
import socket
import statistics
import threading
import time
import traceback
from functools import partial

from wsproto.utilities import generate_accept_token

from benchmarks import bare
from benchmarks.harness import Timed


def upgrade(peer):
    """Accepts a WebSocket."""
    head = peer.read_head()
    nonce = re.search(rb"(?i)sec-websocket-key: *(\S+)", head)[1]
    protocol = b"Sec-WebSocket-Protocol: jac.v1\r\n" if b"jac.v1" in head else b""
    peer.sock.sendall(
        b"HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n%b"
        b"Sec-WebSocket-Accept: %b\r\n\r\n" % (protocol, generate_accept_token(nonce))
    )


def fail(error):
    traceback.print_exception(error)
    os._exit(1)


class Load:
    """`script` is the server's part. It has `scheme`, `greet(peer)` and `token(number)`."""

    def __init__(self, script, streams, steps, secure, pause):
        self.script, self.streams, self.steps = script, streams, steps
        self.client_tls = bare.client_tls() if secure else None
        self.server_tls = bare.server_tls() if secure else None
        self.listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.url = f"{script.scheme}{'s' * secure}://127.0.0.1:{self.listener.getsockname()[1]}/"
        self.peers, self.costs, self.characters, self.left = [], [], 0, 0
        self.done, self.pause = None, pause

    def accept_all(self):
        for _ in range(self.streams):
            sock = self.listener.accept()[0]
            if self.server_tls:
                sock = self.server_tls.wrap_socket(sock, server_side=True)
            self.peers.append(bare.Peer(sock, client=False))
            self.script.greet(self.peers[-1])
        time.sleep(0.1)

    def tick(self, text):
        """A reader calls this with the text of each token."""
        self.characters += len(text)
        self.left -= 1
        if not self.left:
            self.done()

    def write(self, step, done):
        data, self.left, self.done = self.script.token(step), self.streams, done
        self.start, before = time.process_time(), time.thread_time()
        for peer in self.peers:
            peer.sock.sendall(data)
        self.start += time.thread_time() - before

    def stop(self):
        self.costs.append((time.process_time() - self.start) / self.streams)

    async def on_asyncio(self, read):
        self.tasks = [asyncio.create_task(read()) for _ in range(self.streams)]
        for task in self.tasks:
            task.add_done_callback(lambda task: fail(task.exception()))
        await asyncio.to_thread(self.accept_all)
        for step in range(self.steps):
            self.write(step, (event := asyncio.Event()).set)
            await event.wait()
            if self.pause:
                await asyncio.sleep(self.pause)
            self.stop()
        self.report()

    async def on_trio(self, read):
        import trio

        async with trio.open_nursery() as nursery:
            for _ in range(self.streams):
                nursery.start_soon(read)
            await trio.to_thread.run_sync(self.accept_all)
            for step in range(self.steps):
                self.write(step, (event := trio.Event()).set)
                await event.wait()
                self.stop()
            self.report()

    def on_threads(self, read):
        lock, tick = threading.Lock(), self.tick

        def locked_tick(text):
            with lock:
                tick(text)

        for _ in range(self.streams):
            threading.Thread(target=partial(read, tick=locked_tick), daemon=True).start()
        self.accept_all()
        for step in range(self.steps):
            self.write(step, (event := threading.Event()).set)
            event.wait()
            self.stop()
        self.report()

    def run(self, loop, reader, pipe):
        self.pipe = pipe
        read = partial(reader, self.url, self.client_tls, tick=self.tick)
        try:
            if loop == "threads":
                self.on_threads(read)
            elif loop == "trio":
                __import__(loop).run(self.on_trio, read)
            else:
                __import__(loop).run(self.on_asyncio(read))
        except BaseException as error:
            fail(error)

    def report(self):
        average = statistics.mean if self.pause else statistics.median
        self.pipe.send(Timed(average(self.costs), self.characters))
        os._exit(0)


def measure(script, loop, reader, streams, steps, secure=False, pause=0):
    """The seconds of CPU for one token, and the characters that the readers got.

    With a `pause` after each step, work that is put off counts too.
    """
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    load = Load(script, streams, steps, secure, pause)
    process = context.Process(target=load.run, args=(loop, reader, theirs), daemon=True)
    process.start()
    theirs.close()
    with load.listener, ours:
        try:
            if not ours.poll(60):
                raise TimeoutError(f"{reader} on {loop}")
            return ours.recv()
        finally:
            process.kill()
            process.join()
