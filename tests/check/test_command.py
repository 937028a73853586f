"""`jac-proto check` over real sockets."""

import contextlib
import json
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve as websocket_server

from jac_bindings.cli import main
from jac_bindings.models import echo
from jac_bindings.threads import serve
from jac_proto import Limits
from jac_proto.check import RULES, plan
from tests.bindings.asgi_hosts import serve_asgi
from tests.bindings.runtimes import leftovers
from tests.commands import KEY, command


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Whole runs wait out the 5 seconds for a declare, so they share that wait."""

    def one(host, *flags, **options):
        with host(echo, keys=KEY, files=tmp_path_factory.mktemp("files"), **options) as server:
            return command("check", server.ws_url, *flags)

    tmp_path_factory.getbasetemp()
    with ThreadPoolExecutor(3) as pool:
        return {
            "direct": pool.submit(one, serve),
            "asgi": pool.submit(one, serve_asgi, "--json"),
            "broken": pool.submit(one, serve, limits=Limits(max_tool_rounds=3)),
        }


def test_our_server_passes_with_one_line_a_rule(runs):
    done = runs["direct"].result()
    lines = re.findall(r"^(pass|fail|skip)  (\S+)", done.out, re.M)
    assert lines == [("pass", rule.name) for rule in RULES], done.out
    assert "A second declare gets an error and a close (4002): error 4002, then" in done.out
    assert (done.status, done.err) == (0, "")


def test_our_server_passes_through_asgi(runs):
    done = runs["asgi"].result()
    report = json.loads(done.out)
    assert [rule for rule in report["rules"] if rule["verdict"] != "pass"] == []
    assert report["ok"] is True and done.status == 0
    assert {
        "name": "declare-twice",
        "source": "guide",
        "rule": "A second declare gets an error and a close",
        "code": 4002,
        "verdict": "pass",
        "evidence": "error 4002, then closed with code 4002",
    } in report["rules"]


def test_a_broken_rule_of_the_guide_fails_the_command(runs):
    done = runs["broken"].result()
    assert re.findall(r"^fail  (\S+)", done.out, re.M) == ["tool-depth"]
    assert done.err == "jac-proto: the server breaks the guide's rules: tool-depth\n"
    assert done.status == 1


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr(plan, "DURATION", 1.5)
    monkeypatch.setenv("JAC_API_KEY", KEY)
    with leftovers():
        yield


@contextlib.contextmanager
def scripted(handler):
    with websocket_server(handler, "127.0.0.1", 0, subprotocols=["jac.v1"]) as server:
        (thread := threading.Thread(target=server.serve_forever)).start()
        yield f"ws://127.0.0.1:{server.socket.getsockname()[1]}"
    thread.join()


def test_a_wrong_key_gets_one_line(brief, capsys):
    with serve(echo, keys="another-key") as server:
        assert main(["check", server.url]) == 1
    out, err = capsys.readouterr()
    assert out == "" and re.fullmatch("jac-proto: .*HTTP 401.*\n", err)


def test_a_closed_port_gets_one_line(brief, capsys):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert main(["check", f"ws://127.0.0.1:{unused.getsockname()[1]}"]) == 1
    assert re.fullmatch("jac-proto: cannot connect to 127.0.0.1:.*\n", capsys.readouterr().err)


@pytest.mark.parametrize("scheme", ["ws", "wss"])
def test_a_listener_that_never_speaks_is_given_up(brief, capsys, scheme, monkeypatch):
    monkeypatch.setattr(plan, "DURATION", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert main(["check", f"{scheme}://127.0.0.1:{listener.getsockname()[1]}"]) == 1
    assert capsys.readouterr() == ("", "jac-proto: no answer came\n")


def test_a_server_that_floods_escapes_and_the_key_is_survived(brief, capsys):
    def flood(peer):
        text = f"\x1b[2J\npass  forged {peer.request.headers['Authorization']}"
        with contextlib.suppress(ConnectionClosed):
            peer.send(json.dumps({"type": "session.ready", "accepted_tools": text}))
            while True:
                peer.send(json.dumps({"type": "noise", "text": text * 999}))

    with scripted(flood) as url:
        assert main(["check", url]) == 1
    out, err = capsys.readouterr()
    assert "Bearer [secret]" in out and KEY not in out + err
    assert "\x1b" not in out and "\npass  forged" not in out


def test_the_manual_counts_every_rule():
    page = (Path(__file__).parents[2] / "docs" / "check.md").read_text("utf-8")
    assert f"lists all {len(RULES)}," in page
