"""A slow, long or failing link between two loopback ports.

    with Relay(server_port, rate=12_500_000, delay=0.05) as relay: ...   # on threads
    python -m benchmarks.relay SERVER_PORT --rate 12500000 --delay 0.05  # prints its own port

It accepts bytes as fast as they come until `buffer` of them are on the way, as a kernel's send
buffer does, so a sender that overfills the link pays for it in delay. It drops no packets.
"""

import argparse
import collections
import contextlib
import math
import socket
import sys
import threading
import time

LOOPBACK = "127.0.0.1"
BUFFER = 4 * 1024 * 1024  # The most that Linux gives a TCP socket for sending, by default.


class Relay:
    """`rate` is bytes a second and `delay` is seconds, both for each direction.

    `carried["up"]` and `carried["down"]` count the bytes delivered to the server and to clients.
    `target` may be changed, for a server that has come back on another port.
    """

    def __init__(self, target, *, rate=math.inf, delay=0.0, buffer=BUFFER):
        self.target, self.rate, self.delay, self.buffer = target, rate, delay, buffer
        self.carried = {"up": 0, "down": 0}
        self._cut_at = {"up": math.inf, "down": math.inf}
        self._tell_server = True
        self._free_at = {"up": 0.0, "down": 0.0}
        self._lock = threading.Lock()
        self._connections = []
        self._closing = False
        self._listener = socket.create_server((LOOPBACK, 0))
        self.port = self._listener.getsockname()[1]
        self._acceptor = _start(self._accept)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._closing = True
        socket.create_connection((LOOPBACK, self.port)).close()  # Wakes the acceptor.
        self._acceptor.join()
        self._listener.close()
        self.cut()
        for connection in self._connections:
            connection.thread.join()

    def cut(self, *, tell_server=True):
        """Break every open connection, losing what is on the way."""
        for connection in list(self._connections):
            connection.cut(tell_server)

    def cut_after(self, count, direction, *, tell_server=True):
        """Cut once, when exactly `count` more bytes have been delivered "up" or "down"."""
        self._cut_at[direction] = self.carried[direction] + count
        self._tell_server = tell_server

    def _accept(self):
        while True:
            client, _ = self._listener.accept()
            if self._closing:
                return client.close()
            try:
                server = socket.create_connection((LOOPBACK, self.target))
            except OSError:
                client.close()
                continue
            alive = [each for each in self._connections if each.thread.is_alive()]
            with self._lock:  # No byte passes before `cut` can find the connection.
                self._connections = [*alive, _Connection(self, client, server)]

    def _arrival(self, direction, count):
        """When `count` bytes that enter now reach the far end. Connections share the link."""
        with self._lock:
            start = max(self._free_at[direction], time.monotonic())
            self._free_at[direction] = start + count / self.rate
            return self._free_at[direction] + self.delay

    def _deliver(self, direction, data, destination):
        with self._lock:
            room = self._cut_at[direction] - self.carried[direction]
            if cut := len(data) >= room:
                data, self._cut_at[direction] = data[:room], math.inf
            self.carried[direction] += len(data)
        destination.sendall(data)
        if cut:
            self.cut(tell_server=self._tell_server)


class _Connection:
    def __init__(self, relay, client, server):
        self._relay, self._client, self._server = relay, client, server
        self._changed = threading.Condition()
        self._broken = threading.Event()
        self._server_told = threading.Event()
        self._queues = {"up": collections.deque(), "down": collections.deque()}
        self._queued = {"up": 0, "down": 0}
        self.thread = _start(self._run)

    def cut(self, tell_server=True):
        with self._changed:
            self._broken.set()
            self._changed.notify_all()
        for sock in (self._client, self._server) if tell_server else (self._client,):
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
        if tell_server:
            self._server_told.set()

    def _run(self):
        with self._client as client, self._server as server:
            threads = []
            for direction, source, destination in ("up", client, server), ("down", server, client):
                destination.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threads.append(_start(self._read, direction, source))
                threads.append(_start(self._write, direction, destination))
            for thread in threads:
                thread.join()
            if self._broken.is_set():
                self._server_told.wait()

    def _read(self, direction, source):
        relay, data = self._relay, True
        piece = int(min(max(relay.rate / 500, 1024), 256 * 1024))  # 2 ms of the link
        while data and not self._broken.is_set():
            try:
                data = source.recv(piece)
            except OSError:
                data = b""
            with self._changed:
                self._queues[direction].append((relay._arrival(direction, len(data)), data))
                self._queued[direction] += len(data)
                self._changed.notify_all()
                while self._queued[direction] >= relay.buffer and not self._broken.is_set():
                    self._changed.wait()

    def _write(self, direction, destination):
        queue = self._queues[direction]
        while True:
            with self._changed:
                self._changed.wait_for(lambda: queue or self._broken.is_set())
                if self._broken.is_set():
                    return
                arrival, data = queue.popleft()
                self._queued[direction] -= len(data)
                self._changed.notify_all()
            if self._broken.wait(max(0, arrival - time.monotonic())):
                return
            try:
                if not data:
                    return destination.shutdown(socket.SHUT_WR)
                self._relay._deliver(direction, data, destination)
            except OSError:
                return None if self._broken.is_set() else self.cut()


def _start(function, *args):
    thread = threading.Thread(target=function, args=args, name="relay", daemon=True)
    thread.start()
    return thread


def main():
    parser = argparse.ArgumentParser(description="Relay until standard input ends.")
    parser.add_argument("target", type=int, help="the server's port on 127.0.0.1")
    parser.add_argument("--rate", type=float, default=math.inf, help="bytes a second, each way")
    parser.add_argument("--delay", type=float, default=0.0, help="seconds, each way")
    parser.add_argument("--buffer", type=int, default=BUFFER, help="bytes on the way, at most")
    with Relay(**vars(parser.parse_args())) as relay:
        print(relay.port, flush=True)
        sys.stdin.read()
    print(relay.carried["up"], relay.carried["down"])


if __name__ == "__main__":
    main()
