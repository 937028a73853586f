"""A loopback HTTP server that follows a script, and a loopback proxy. Both use plain threads."""

import contextlib
import json
import select
import socket
import socketserver
import threading


class _Server(socketserver.ThreadingTCPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), None)
        self.port = self.server_address[1]
        self.accepted = 0
        self.open = set()
        self._thread = threading.Thread(target=self.serve_forever, args=(0.005,))

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self._thread.join()
        self.hang_up()
        self.server_close()

    def hang_up(self):
        for sock in self.open.copy():
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def verify_request(self, sock, address):
        self.accepted += 1
        self.open.add(sock)
        return True

    def finish_request(self, sock, address):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError):
            self.talk(sock)
        self.open.discard(sock)


def read_head(file):
    """The first line and the headers; or None, at the end of the connection."""
    if lines := list(iter(lambda: file.readline().decode().strip(), "")):
        pairs = (line.split(": ", 1) for line in lines[1:])
        return lines[0], {name.lower(): value for name, value in pairs}
    return None


def then_close(data):
    def step(sock, request):
        sock.sendall(data)
        sock.shutdown(socket.SHUT_RDWR)

    return step


class Scripted(_Server):
    """Each request takes the next step, and the last step repeats.

    A step is bytes to send, or a function of the socket and the request's JSON.
    """

    def __init__(self, *steps, tls=None):
        super().__init__()
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self.port}"
        self.requests = []
        self.lines = []
        self.headers = []
        self._steps = list(steps)
        self._tls = tls

    def talk(self, sock):
        # A duplicate, since wrapping would take the socket away from `hang_up`.
        sock = self._tls.wrap_socket(sock.dup(), server_side=True) if self._tls else sock
        with sock, sock.makefile("rb") as file:
            while head := read_head(file):
                size = int(head[1].get("content-length", 0))
                if len(body := file.read(size)) < size:
                    return
                step = self._steps.pop(0) if self._steps[1:] else self._steps[0]
                self.lines.append(head[0].removesuffix(" HTTP/1.1"))
                self.headers.append(head[1])
                self.requests.append(request := json.loads(body or "null"))
                step(sock, request) if callable(step) else sock.sendall(step)


class Proxy(_Server):
    """Joins each CONNECT to the same port on loopback, whatever host it names."""

    def __init__(self, reply=b"HTTP/1.1 200 OK\r\n\r\n"):
        super().__init__()
        self.heads = []
        self.carried = b""
        self._reply = reply

    def talk(self, client):
        with client.makefile("rb") as file:
            self.heads.append(head := read_head(file))
        client.sendall(self._reply)
        port = int(head[0].split()[1].rpartition(":")[2])
        with socket.create_connection(("127.0.0.1", port)) as server:
            while True:
                source = select.select([client, server], [], [])[0][0]
                if not (data := source.recv(65536)):
                    return
                self.carried += data
                (server if source is client else client).sendall(data)
