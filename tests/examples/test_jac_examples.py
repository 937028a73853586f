"""The JAC examples in the manual, run as a reader would run them."""

import random
import subprocess
import sys
from pathlib import Path

import pytest

from jac_bindings.models import echo
from jac_bindings.threads import connect, serve
from jac_proto import Tool, TurnError
from tests.commands import KEY, command, environment

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
CLIENTS = ["selectors_loop.py", "over_websockets.py"]
DATA = random.Random(0).randbytes(9_000_001)  # Enough for the window to reach whole 1 MiB chunks.


@pytest.fixture
def server(tmp_path):
    with serve(echo, keys=KEY, files=tmp_path / "store") as running:
        yield running


@pytest.fixture
def example(server, tmp_path):
    def run(name, question, data=b"ammonite", url=server.ws_url, **env):
        (tmp_path / "notes.txt").write_bytes(data)
        return subprocess.run(
            [sys.executable, EXAMPLES / name, url, tmp_path / "notes.txt", question],
            env=environment(**env),
            capture_output=True,
            text=True,
            timeout=60,
        )

    return run


def test_the_selectors_loop_is_under_80_lines():
    assert len((EXAMPLES / "selectors_loop.py").read_text().splitlines()) < 80


@pytest.mark.parametrize(
    "question, answer", [('/call add {"a": 2, "b": 3}', "5"), ("/call sub {}", "KeyError")]
)
def test_the_selectors_loop_answers_tool_calls(example, question, answer):
    done = example("selectors_loop.py", question)
    assert (done.returncode, done.stdout, done.stderr) == (0, answer, "")


def test_the_selectors_loop_names_a_wrong_key(example):
    done = example("selectors_loop.py", "hi", JAC_API_KEY="wrong")
    assert done.returncode == 1 and "HTTP 401" in done.stderr


def test_the_selectors_loop_does_not_take_wss_for_plain_tcp(example, server):
    done = example("selectors_loop.py", "hi", url=f"wss://127.0.0.1:{server.port}")
    assert done.returncode == 1 and "no TLS" in done.stderr


@pytest.mark.parametrize("name", CLIENTS)
def test_a_large_file_goes_up_and_comes_back(example, name, tmp_path):
    done = example(name, "/send notes.txt", DATA)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout == f"Here is notes.txt.\nreceived notes.txt, {len(DATA)} bytes\n"
    assert (tmp_path / "store" / "default" / "notes.txt").read_bytes() == DATA


@pytest.mark.parametrize("name", CLIENTS)
def test_a_failed_turn_is_reported(example, name):
    done = example(name, "/send missing.txt")
    assert (done.returncode, done.stderr) == (1, "you have uploaded no file named 'missing.txt'\n")


@pytest.fixture(scope="module")
def curator():
    words = [sys.executable, EXAMPLES / "custom_model.py", "0"]
    with subprocess.Popen(words, env=environment(), stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.terminate()


def test_the_custom_model_thinks_calls_a_tool_and_sends_a_file(curator, tmp_path):
    def search_fossil(era: str) -> str:
        return {"Permian": "Dimetrodon"}[era]

    options = dict(api_key=KEY, tools=[Tool(search_fossil)], files=tmp_path, expose="always")
    with connect(curator, **options) as session:
        result = session.ask("Permian").result()
        with pytest.raises(TurnError, match="the search failed"):
            session.ask("Tuesday").result()
    assert result.thinking == "The client has a catalogue, so I will ask it."
    assert result.text == "Fossils of the Permian: Dimetrodon"
    assert (tmp_path / "fossils.txt").read_text() == "Dimetrodon"


def test_the_custom_model_answers_the_responses_api_on_the_same_port(curator):
    done = command("ask", curator, "Triassic")
    assert (done.status, done.out) == (0, "Fossils of the Triassic: Coelophysis, Plateosaurus\n")
