"""A server that does no work: it answers with prepared events, as many as `model` says."""

import contextlib
import functools
import re
import socket
import ssl
import subprocess
import sys
import threading
import urllib.request

import trustme

from benchmarks import streams

HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"


def chunks(events):
    """One HTTP chunk for each event, as real servers send them."""
    return [b"%x\r\n%b\r\n" % (len(data), data) for data in [*events, b""]]


def as_http(events):
    return HEAD + b"".join(chunks(events))


@contextlib.contextmanager
def server():
    """Starts the server in a child. Gives a URL and a TLS context for `http` and `https`."""
    with subprocess.Popen([sys.executable, "-m", __name__], stdout=subprocess.PIPE) as child:
        try:
            plain, secure, *authority = child.stdout.read().decode().splitlines(keepends=True)
            context = ssl.create_default_context(cadata="".join(authority))
            yield {
                "http": (f"http://127.0.0.1:{int(plain)}/v1", None),
                "https": (f"https://127.0.0.1:{int(secure)}/v1", context),
            }
        finally:
            child.kill()


def prepare(url, deltas):
    """Has the server build a reply before anything is timed."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(url, b'{"model":"%d"}' % deltas) as reply:
        reply.read()


@functools.cache
def _reply(deltas):
    return as_http(streams.reply(deltas)[0])


def _answer(sock, context):
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock = context.wrap_socket(sock, server_side=True) if context else sock
    with contextlib.suppress(OSError), sock, sock.makefile("rb") as file:
        while head := b"".join(iter(lambda: file.readline().strip(), b"")):
            body = file.read(int(re.search(rb"(?i)content-length: (\d+)", head)[1]))
            sock.sendall(_reply(int(re.search(rb'"model":"(\d+)"', body[:99] + body[-99:])[1])))


def _accept(listener, context):
    while True:
        threading.Thread(target=_answer, args=(listener.accept()[0], context)).start()


def _main():
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    with open(sys.stdout.fileno(), "w") as out:  # Closing it ends the parent's read.
        for tls in (None, context):
            listener = socket.create_server(("127.0.0.1", 0))
            threading.Thread(target=_accept, args=(listener, tls)).start()
            print(listener.getsockname()[1], file=out)
        out.write(authority.cert_pem.bytes().decode())
    threading.Event().wait()


if __name__ == "__main__":
    _main()
