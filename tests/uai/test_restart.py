"""The example's lab, as a process of its own that is killed."""

import contextlib
import json
import os
import subprocess
import sys
import time
from http.client import HTTPConnection

import pytest
from jwcrypto import jwk

from jac_proto import uai
from tests.uai.test_examples import EXAMPLES, run

CURATOR = uai.Author(uai.Party("agent", "curator"))
KEY = jwk.JWK.generate(kty="EC", crv="P-256")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "lab.jwk").write_text(jwk.JWK.generate(kty="EC", crv="P-256").export())
    (tmp_path / "curator.jwk").write_text(KEY.export_public())
    (tmp_path / "curator.token").write_text("secret\n")
    return tmp_path


@contextlib.contextmanager
def lab(folder, seconds_for_a_step, started):
    """Gives a way to call the lab. Afterwards, `started` has a line for each task that it ran."""

    def call(method, path, body=None, headers=()):
        with contextlib.closing(HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
            connection.request(method, path, body, dict(headers))
            reply = connection.getresponse()
            return reply.status, reply.headers["location"], reply.read()

    command = [sys.executable, EXAMPLES / "uai_lab.py", folder, str(seconds_for_a_step)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            port = int(process.stdout.readline().split()[-1])
            yield call
        finally:
            process.kill()
        started += process.stdout.read().splitlines()


def outcome(call, location):
    deadline = time.monotonic() + 30
    while (answer := call("GET", location))[0] == 202 and time.monotonic() < deadline:
        time.sleep(0.01)
    return answer


def test_a_task_survives_sigkill_and_a_replay_never_runs_it_again(folder):
    body = uai.IntentRequest(intent="date", subject="trilobite")
    request = CURATOR.packet(uai.Party("service", "lab"), body, time.time(), mode="async")
    _, post = uai.HttpClient(uai.Endpoint(CURATOR), key=uai.Key(KEY.export())).post(
        request, time.time()
    )
    by_a_stranger = "POST", "/uai", post.body, post.headers
    by_the_curator = "POST", "/uai", post.body, post.headers | {"authorization": "Bearer secret"}
    first, second, third = [], [], []

    with lab(folder, 3600, first) as call:
        status, location, _ = accepted = call(*by_the_curator)
    assert status == 202
    assert os.name != "posix" or (folder / "lab.state").stat().st_mode & 0o077 == 0

    with lab(folder, 0, second) as call:  # The first was killed in the middle of the task.
        assert call(*by_a_stranger)[:2] == (409, None)
        assert call(*by_the_curator) == accepted
        status, _, result = outcome(call, location)
    assert (status, json.loads(result)["body"]["result"]["million_years"]) == (200, 508)

    with lab(folder, 0, third) as call:  # The second was killed after the task.
        assert call(*by_a_stranger)[:2] == (409, None)
        assert call(*by_the_curator) == accepted
        assert call("GET", location) == (200, None, result)
    assert (first, second, third) == (["working on trilobite"], ["working on trilobite"], [])


def test_the_lab_does_not_start_on_damaged_state(folder):
    (folder / "lab.state").write_bytes(b"")
    done = run("uai_lab.py", folder)
    assert (done.returncode, done.stdout) == (1, b"")
    assert b"the saved state is damaged" in done.stderr
