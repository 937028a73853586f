"""The example page, and the rules for origins, in headless Chromium."""

import contextlib
import functools
import http.server
import json
import os
import subprocess
import threading
from pathlib import Path

import pytest
from websockets.sync.client import connect

from benchmarks.relay import Relay
from jac_bindings.threads import serve
from tests.bindings.asgi_hosts import serve_asgi, until
from tests.bindings.http_support import need

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
KEY = "key-of-the-page"
MARKUP = "<img src=x onerror=document.title='run'> 恐龙"
FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--no-proxy-server"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--remote-debugging-port=0",
]


def echo(request):
    yield from (request.message.text, *[file.name for file in request.attachments])


class Tab:
    """One page, driven through the DevTools protocol."""

    def __init__(self, socket):
        self._socket = socket

    def call(self, method, **params):
        self._socket.send(json.dumps({"id": 1, "method": method, "params": params}))
        while "id" not in (message := json.loads(self._socket.recv(60))):
            pass
        return message.get("result", {})

    def run(self, code):
        result = self.call(
            "Runtime.evaluate", expression=code, awaitPromise=True, returnByValue=True
        )
        assert "exceptionDetails" not in result, result
        return result.get("result", {}).get("value")

    def open(self, url):
        self.call("Page.navigate", url=url)
        until(lambda: self.run(f"location.href == '{url}' && !!window.chat?.onsubmit"))

    def submit(self, form, **values):
        for name, value in values.items():
            self.run(f"document.getElementById('{name}').value = {json.dumps(value)}")
        self.run(f"{form}.requestSubmit()")

    def log_in(self, origin, port):
        self.open(origin + "/chat.html")
        self.submit("login", url=f"ws://127.0.0.1:{port}", key=KEY)
        until(lambda: self.run("!controls.disabled"))

    def pick_file(self, name, size):
        self.run(
            f"""{{const picked = new DataTransfer();
            picked.items.add(new File([new Uint8Array({size}).map((_, i) => i % 251)], "{name}"));
            file.files = picked.files}}"""
        )

    def ask(self, text):
        self.submit("chat", text=text)
        until(lambda: self.run("!controls.disabled"))

    def lines(self):
        return self.run("[...log.children].map(line => line.textContent)")


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    profile = tmp_path_factory.mktemp("chromium")
    command = [need("chromium"), *FLAGS, f"--user-data-dir={profile}", "about:blank"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.insert(1, "--no-sandbox")  # It does not start as root otherwise.
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as browser:
        try:
            address = profile / "DevToolsActivePort"
            until(lambda: address.exists() and len(address.read_text().split()) == 2, 120)
            port, path = address.read_text().split()
            with connect(f"ws://127.0.0.1:{port}{path}", proxy=None) as socket:
                target = Tab(socket).call("Target.createTarget", url="about:blank")["targetId"]
            with connect(f"ws://127.0.0.1:{port}/devtools/page/{target}", proxy=None) as socket:
                yield Tab(socket)
        finally:
            browser.terminate()


@pytest.fixture(scope="module")
def origins():
    """Two origins that serve the examples."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=EXAMPLES)
    with contextlib.ExitStack() as stack:
        found = []
        for _ in range(2):
            web = stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler))
            threading.Thread(target=web.serve_forever, args=[0.02]).start()
            stack.callback(web.shutdown)
            found.append(f"http://127.0.0.1:{web.server_port}")
        yield found


@pytest.fixture(params=[serve, serve_asgi])
def server(request, origins, tmp_path):
    records = []
    options = {"files": tmp_path / "files", "traces": tmp_path / "traces"}
    with request.param(
        echo, keys=KEY, origins=origins[:1], on_record=records.append, **options
    ) as it:
        it.records = records
        yield it


def ask_responses(tab, server, key=KEY):
    return tab.run(
        f"""fetch("{server.url}/v1/responses", {{
            method: "POST",
            headers: {{"Authorization": "Bearer {key}", "Content-Type": "application/json"}},
            body: '{{"input": "hello", "stream": true}}',
        }}).then(async reply => [reply.status, await reply.text()], error => error.name)"""
    )


def test_the_page_chats_and_uploads_from_a_listed_origin(tab, origins, server, tmp_path, caplog):
    caplog.set_level("DEBUG", "jac_proto")
    tab.log_in(origins[0], server.port)
    tab.ask(MARKUP)
    assert tab.lines() == [MARKUP, MARKUP]
    assert tab.run("[document.title, document.images.length]") == ["JAC chat", 0]
    for name, size in (("化石.bin", 1_500_000), ("empty.bin", 0)):
        tab.pick_file(name, size)
        tab.ask("what is this?")
        assert name in tab.lines()[-1]
        [stored] = tmp_path.rglob(name)
        assert stored.read_bytes() == (bytes(range(251)) * 6000)[:size]
    tab.call("Page.navigate", url="about:blank")
    server.close()
    [trace] = (tmp_path / "traces").iterdir()
    assert KEY.encode() not in trace.read_bytes() and KEY not in caplog.text


def test_the_page_resumes_in_mid_answer_and_sends_a_lost_question_again(tab, origins):
    # This is more than a server sends without an ack.
    words, asked = [f"{number:04} " * 1000 for number in range(300)], []

    def model(request):
        asked.append(request.message.text)
        yield from words if len(asked) == 1 else ["again"]

    with serve(model, keys=KEY, origins=origins[:1]) as server, Relay(server.port) as relay:
        tab.log_in(origins[0], relay.port)
        relay.cut_after(12_345, "down")
        tab.submit("chat", text="one")
        until(lambda: tab.run("state.textContent") == "Reconnecting…")
        tab.run("log.hidden = true")  # Laying out so much text again and again would be slow.
        until(lambda: tab.run("!controls.disabled"))
        relay.cut_after(20, "up", tell_server=False)
        tab.ask("two")
        assert tab.run(
            "[...log.children].map(line => line.textContent.replace(/(.{5})\\1+/g, '$1'))"
        ) == ["one", "".join(word[:5] for word in words), "two", "again"]
        assert tab.run("[log.children[1].textContent.length, state.textContent]") == [1_500_000, ""]
        tab.call("Page.navigate", url="about:blank")
    assert asked == ["one", "two"]


@pytest.mark.parametrize("size", [40_000, 1_500_000], ids=["after its end", "midway"])
def test_the_page_resumes_an_upload(tab, origins, tmp_path, size):
    options = {"keys": KEY, "origins": origins[:1], "files": tmp_path}
    with serve(echo, **options) as server, Relay(server.port) as relay:
        tab.log_in(origins[0], relay.port)
        tab.pick_file("cut.bin", size)
        relay.cut_after(size // 2, "up")
        tab.ask("see ")
        assert tab.lines() == ["see ", "see cut.bin"]
        tab.call("Page.navigate", url="about:blank")
    [stored] = tmp_path.rglob("cut.bin")
    assert stored.read_bytes() == (bytes(range(251)) * 6000)[:size]


def test_the_page_says_so_when_the_server_has_lost_its_session(tab, origins):
    options = {"keys": KEY, "origins": origins[:1]}
    with serve(echo, **options) as old, serve(echo, **options) as new, Relay(old.port) as relay:
        tab.log_in(origins[0], relay.port)
        relay.target = new.port
        relay.cut()
        until(lambda: tab.run("controls.disabled"))
        assert "(4907). The conversation is over." in tab.lines()[-1]
        tab.submit("login")
        until(lambda: tab.run("!controls.disabled"))
        tab.ask("hello")
        assert tab.lines()[-2:] == ["hello", "hello"]
        tab.call("Page.navigate", url="about:blank")


def test_a_listed_page_reads_a_responses_reply_and_a_refusal(tab, origins, server):
    tab.open(origins[0] + "/chat.html")
    status, events = ask_responses(tab, server)
    assert status == 200 and '"text":"hello"' in events
    assert ask_responses(tab, server, "wrong")[0] == 401


def test_an_unlisted_page_can_neither_read_a_reply_nor_open_a_session(tab, origins, server):
    tab.open(origins[1] + "/chat.html")
    assert ask_responses(tab, server) == "TypeError"
    tab.submit("login", url=server.ws_url, key=KEY)
    until(tab.lines)
    assert "closed (1006)" in tab.lines()[0]
    until(lambda: len(server.records) == 2)
    assert {record.outcome for record in server.records} == {"origin_not_allowed"}
