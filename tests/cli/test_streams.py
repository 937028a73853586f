"""Standard streams that are closed, full or narrow."""

import os
import subprocess

import pytest

from tests.commands import COMMAND, command, environment

pytestmark = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs Linux")


@pytest.fixture(params=["ask", "send"])
def words(request, server, tmp_path):
    (path := tmp_path / "化石.txt").write_text("shale")
    return [request.param, server.ws_url, str(path)]


def run(words, redirect="", stdout=subprocess.DEVNULL):
    return subprocess.run(
        ["sh", "-c", f'exec "$@" {redirect}', "sh", *COMMAND, *words],
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
        env=environment(PYTHONUNBUFFERED=None),
    )


def test_a_closed_pipe_fails_the_command(words):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        alone, shared = run(words, stdout=pipe), run(words, "2>&1", stdout=pipe)
    assert (alone.returncode, shared.returncode) == (1, 1)
    assert alone.stderr.endswith("jac-proto: the output's reader has closed the pipe\n")


def test_a_full_disk_fails_the_command(words):
    done = run(words, ">/dev/full")
    assert done.returncode == 1 and done.stderr.endswith("jac-proto: No space left on device\n")


def test_a_command_runs_without_standard_streams(words):
    assert run(words, "<&- >&- 2>&-").returncode == 0


def test_text_that_stdout_cannot_encode_is_spelled_out(words):
    done = command(*words, PYTHONIOENCODING="ascii")
    assert done.status == 0 and "\\u5316\\u77f3" in done.out
