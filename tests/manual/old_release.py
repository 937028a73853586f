"""Runs this tree against release 0.2.0, which cannot resume, as its client and as its server.

    python -m tests.manual.old_release PATH_TO_THE_TREE_OF_0.2.0

The old release runs this same file in a subprocess, so the file imports only what both have.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jac_proto
from benchmarks.relay import Relay
from jac_bindings.models import echo
from jac_bindings.threads import connect, serve, upload
from jac_proto import ConnectionLost, Image, JacError, LocalProtocolError, SendFile

KEY = "a-key"
DATA = os.urandom(3_000_000)
IS_OLD = not hasattr(jac_proto, "Reconnected")


def model(request):
    while request.message.text == "for ever":
        time.sleep(0.001)
        yield "word "
    yield from echo(request)


def add(a: int, b: int) -> int:
    return a + b


@contextlib.contextmanager
def fails(kind, what):
    started = time.monotonic()
    try:
        yield
    except kind as error:
        print(f"  {what}, after {time.monotonic() - started:.1f} s: {error!r}", flush=True)
    else:
        raise AssertionError(f"{what} did not fail")


def behaves_as_before(port, folder):
    with Relay(port) as relay:
        url = f"ws://127.0.0.1:{relay.port}"
        with connect(url, api_key=KEY, tools=[add], files=folder) as session:
            assert session.ask('/call add {"a": 1, "b": 2}').result().text == "3"
            sent = session.send_file(DATA, "a.bin")
            assert session.ask("/send a.bin", [sent]).result().files[0].path.read_bytes() == DATA
        with connect(url, api_key=KEY, history=session.history) as session:
            assert session.ask("hello").result().text == "hello"
            relay.cut_after(2000, "down")
            with fails(ConnectionLost, "a cut turn"):
                session.ask("for ever").result()
            assert session.closed
        before = relay.carried["up"]
        relay.cut_after(2_000_000, "up")
        [file] = upload(url, [SendFile(DATA[::-1], "b.bin")], api_key=KEY)
        assert file.size == len(DATA) < relay.carried["up"] - before < len(DATA) + 2_000_000
        print(f"  a cut upload resumed, and carried {relay.carried['up'] - before} bytes")
    return file


def lacks_what_is_new(url, file):
    with connect(url, api_key=KEY) as session:
        with fails(LocalProtocolError, "compact"):
            session.compact()
        with fails(LocalProtocolError, "a turn's options"):
            session.ask("hi", options={"temperature": 0})
        for attachment in Image("data:image/png;base64,AAAA"), file:
            with fails(LocalProtocolError, f"attaching {type(attachment).__name__}"):
                session.ask("hi", [attachment])
        assert session.ask("hi").result().text == "hi"
    with fails(LocalProtocolError, "a session's options"):
        connect(url, api_key=KEY, options={"temperature": 0}).open()
    with serve(lambda request: iter("."), keys=KEY) as ours:
        with connect(ours.ws_url, api_key=KEY) as pictured:
            pictured.ask("look", [Image("data:image/png;base64,AAAA")]).result()
        with connect(ours.ws_url, api_key=KEY) as huge:
            for _ in range(5):
                huge.ask("x" * 4_000_000).result()
    for what, session in ("a history with an image", pictured), ("a huge history", huge):
        with fails(JacError, what):
            connect(url, api_key=KEY, history=session.history).open()


def main(folder, role, *arguments):
    if role == "--serve":
        assert IS_OLD
        with serve(model, keys=KEY, files=folder / "store") as server:
            print(server.port, flush=True)
            sys.stdin.read()
        return
    if role == "--client":
        assert IS_OLD
        behaves_as_before(int(arguments[0]), folder)
        return
    old = Path(role).resolve()
    options = {"env": {**os.environ, "PYTHONPATH": f"{old}{os.pathsep}{old / 'bindings'}"}}
    print("The old client, with our server:", flush=True)
    with serve(model, keys=KEY, files=folder / "store") as server:
        subprocess.run(
            [sys.executable, __file__, "--client", str(server.port)], check=True, **options
        )
        assert not server.service.sessions.owners()
    print("Our client, with the old server:")
    options |= {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, __file__, "--serve"], **options) as process:
        port = int(process.stdout.readline())
        lacks_what_is_new(f"ws://127.0.0.1:{port}", behaves_as_before(port, folder))
        with connect(f"ws://127.0.0.1:{port}", api_key=KEY) as session:
            process.stdin.close()
            assert list(session.events()) == []
            with fails(ConnectionLost, "asking after a shutdown"):
                session.ask("hi")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), *sys.argv[1:])
