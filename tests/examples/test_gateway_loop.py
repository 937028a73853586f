"""The example that runs the gateway with the core alone."""

import contextlib
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from jac_bindings.threads import Responses
from jac_proto.responses import RetryPolicy, StatusError, TextDelta
from tests.bindings.scripted import Scripted
from tests.commands import KEY, environment
from tests.responses.support import SSE_HEAD, answer, chunk, delta, plain

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "gateway_loop.py"


@contextlib.contextmanager
def client_of_example(upstream):
    command = [sys.executable, EXAMPLE, "0", upstream.url, "their-model"]
    env = environment(JAC_UPSTREAM_KEY="the-upstreams-key")
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = f"http://127.0.0.1:{process.stdout.readline().split()[-1]}"
            with Responses(url, api_key=KEY, retry=RetryPolicy(retries=0)) as client:
                yield client
        finally:
            process.terminate()


def test_the_example_is_short_and_needs_no_bindings():
    source = EXAMPLE.read_text()
    assert len(source.splitlines()) <= 60 and "jac_bindings" not in source


def test_a_chain_goes_upstream_whole_under_the_operators_key_and_model():
    with Scripted(answer("one"), answer("two")) as upstream, client_of_example(upstream) as client:
        first = client.create(model="mine", input="a")
        second = client.stream(input="b", previous_response_id=first.id).result()
    assert (first.text, second.text) == ("one", "two")
    request = upstream.requests[1]
    assert [item["role"] for item in request["input"]] == ["user", "assistant", "user"]
    assert (request["model"], request["store"]) == ("their-model", False)
    assert upstream.headers[1]["authorization"] == "Bearer the-upstreams-key"


def test_the_walls_hold():
    with Scripted(answer("ok")) as upstream, client_of_example(upstream) as client:
        with pytest.raises(StatusError) as caught:
            client.create(input="a", extra_body={"priority": 1})
        assert (caught.value.code, caught.value.param) == ("not_allowed", "priority")
        assert upstream.requests == []


def test_a_compaction_falls_back_to_a_summary():
    steps = plain(404, b""), answer("in short")
    with Scripted(*steps) as upstream, client_of_example(upstream) as client:
        compaction = client.compact(model="mine", input="a long story")
    assert [item["type"] for item in compaction.output] == ["compaction"]
    assert upstream.lines == ["POST /v1/responses/compact", "POST /v1/responses"]


def test_a_client_is_told_of_an_upstream_that_refuses_or_is_gone():
    upstream = Scripted(plain(429, {"error": {"message": "slow down"}}))
    with client_of_example(upstream) as client:
        with upstream, pytest.raises(StatusError, match="slow down") as caught:
            client.create(input="a")
        assert caught.value.status == 429
        with pytest.raises(StatusError, match="no upstream"):
            client.create(input="a")


def test_a_token_comes_at_once_and_leaving_closes_the_upstream_request():
    closed = threading.Event()

    def stall(sock, request):
        sock.sendall(SSE_HEAD + chunk(delta("so far")))
        if not sock.recv(1):
            closed.set()

    with Scripted(stall) as upstream, client_of_example(upstream) as client:
        with client.stream(input="a") as stream:
            assert next(e.delta for e in stream if isinstance(e, TextDelta)) == "so far"
        assert closed.wait(15)
