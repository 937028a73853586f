"""Bare clients of either protocol, which ask a question and collect the bytes of its answer."""

import json

from benchmarks import bare
from benchmarks.hosting import KEY, dial, receive


class Asker:
    END = b""

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if self.sock:
            self.sock.close()

    def answer(self):
        pieces, tail = [], b""
        while self.END not in tail:
            pieces.append(receive(self.sock))
            tail = tail[-300:] + pieces[-1][-600:]
            assert b'"type":"error"' not in tail, tail
        return b"".join(pieces)


class Jac(Asker):
    END = b"assistant.done"
    TOKEN = b"assistant.chunk"

    def __init__(self, port, tls=None):
        self.peer = bare.connect(port, tls, reasoning={"expose": "always"})
        self.sock = self.peer.sock
        self.peer.reader.close()

    def ask(self, text):
        self.peer.send("user.message", content=text)


class Responses(Asker):
    END = b"\r\n0\r\n\r\n"
    TOKEN = b'"delta":'

    def __init__(self, port, tls=None):
        self.port, self.tls, self.sock = port, tls, None

    def ask(self, text):
        # Not sooner: a server closes connections that are slow to show a key, if there are many.
        if not self.sock:
            self.sock = dial(self.port)
            if self.tls:
                self.sock = self.tls.wrap_socket(self.sock, server_hostname="127.0.0.1")
        body = json.dumps({"input": text, "stream": True, "reasoning": {}}).encode()
        self.sock.sendall(
            b"POST /v1/responses HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer %b\r\n"
            b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%b"
            % (KEY.encode(), len(body), body)
        )
