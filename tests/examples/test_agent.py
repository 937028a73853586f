"""The agent example, across a cut connection, a killed server and a full context."""

import contextlib
import signal
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE

import pytest

from benchmarks.relay import Relay
from jac_bindings.models import echo
from jac_bindings.threads import serve
from jac_proto import Message, ModelError, ToolResult
from tests.commands import KEY, environment

AGENT = Path(__file__).parents[2] / "docs" / "examples" / "agent.py"
SERVER = """
import os, sys
from jac_bindings.models import echo
from jac_bindings.threads import serve
from jac_proto import ToolResult

def model(request):
    if request.message.text != "recall":
        yield from echo(request)
        return
    results = [item for item in request.conversation if isinstance(item, ToolResult)]
    yield repr([(r.is_error, [image.url[:14] for image in r.attachments]) for r in results])

with serve(model, port=int(sys.argv[1]), keys=os.environ["JAC_API_KEY"]) as server:
    print(server.port, flush=True)
    server.wait()
"""


@contextlib.contextmanager
def running(*arguments):
    command = [sys.executable, *map(str, arguments)]
    pipes = {"stdin": PIPE, "stdout": PIPE, "stderr": PIPE}
    with subprocess.Popen(command, env=environment(), text=True, bufsize=1, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def test_it_is_at_most_80_lines():
    assert len(AGENT.read_text().splitlines()) <= 80


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGINT")
def test_after_ctrl_c_at_an_approval_the_next_line_is_a_question(tmp_path):
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # `pytest &` ignores it.
    try:
        with running("-c", SERVER, 0) as server:
            port = int(server.stdout.readline())
            with running(AGENT, f"ws://127.0.0.1:{port}", tmp_path / "chat.json") as agent:
                print('/call draw {"chart": {"bars": [3]}}', file=agent.stdin)
                assert agent.stdout.readline().startswith("Run draw")
                agent.send_signal(signal.SIGINT)
                assert agent.stdout.readline() == "Cancelled.\n"
                assert agent.communicate("y\n", timeout=30) == ("y\n", "")
                assert agent.returncode == 0
    finally:
        signal.signal(signal.SIGINT, handler)


def test_its_tool_rounds_and_their_images_survive_a_killed_server(tmp_path):
    def say(line):
        print(line, file=agent.stdin)
        return agent.stdout.readline().strip()

    with running("-c", SERVER, 0) as server:
        port = int(server.stdout.readline())
        with running(AGENT, f"ws://127.0.0.1:{port}", tmp_path / "chat.json") as agent:
            assert "at least 1 item" in say('/call draw {"chart": {"bars": []}}')
            call = '/call draw {"chart": {"bars": ["3", 9]}}'
            assert say(call) == "Run draw with {'chart': {'bars': [3, 9]}}? [y/N]"
            assert "not approved" in say("n")
            say(call)
            assert say("y") == "Drew 2 bars."
            server.kill()
            server.wait()
            print("recall", file=agent.stdin)
            with running("-c", SERVER, port):
                recalled = agent.stdout.readline().strip()
                assert agent.communicate(timeout=30) == ("", "")
                with running(AGENT, f"ws://127.0.0.1:{port}", tmp_path / "chat.json") as agent:
                    assert say("recall") == recalled
    assert recalled == "[(True, []), (True, []), (False, ['data:image/png'])]"


def test_a_cut_during_an_approval_costs_nothing(tmp_path):
    requests = []

    def model(request):
        requests.append(request)
        yield from echo(request)

    with (
        serve(model, keys=KEY) as server,
        Relay(server.port) as relay,
        running(AGENT, f"ws://127.0.0.1:{relay.port}", tmp_path / "chat.json") as agent,
    ):
        print('/call draw {"chart": {"bars": [3]}}', file=agent.stdin)
        assert agent.stdout.readline().startswith("Run draw")
        relay.cut()
        assert agent.communicate("y\n", timeout=30) == ("Drew 1 bars.\n", "")
    assert len(requests) == 2 and len({request.session_id for request in requests}) == 1


def test_it_compacts_when_the_context_is_full_and_runs_no_tool_twice(tmp_path):
    def model(request):
        said = [item.text for item in request.conversation if isinstance(item, Message)]
        if said[-1].startswith("Write a summary"):
            yield "A summary."
        elif "old" in said[:-1] or isinstance(request.conversation[-1], ToolResult):
            raise ModelError("too long", status=400, code="context_length_exceeded")
        else:
            yield from echo(request)

    lines = 'old\nnew\n/call draw {"chart": {"bars": [3]}}\ny\n'
    with (
        serve(model, keys=KEY) as server,
        running(AGENT, server.ws_url, tmp_path / "chat.json") as agent,
    ):
        out, err = agent.communicate(lines, timeout=30)
    approval = "Run draw with {'chart': {'bars': [3]}}? [y/N]"
    assert (out.splitlines(), err) == (["old", "new", approval, "Go on."], "")
    assert "A summary." in (tmp_path / "chat.json").read_text()
