"""Standard streams that are closed, full or narrow."""

import os
import subprocess
import sys

import pytest

from tests.commands import COMMAND, command, environment

needs_sh = pytest.mark.skipif(os.name != "posix", reason="needs a POSIX shell")


@pytest.fixture(params=["ask", "send"])
def words(request, server, tmp_path):
    (path := tmp_path / "化石.txt").write_text("shale")
    return [request.param, server.ws_url, str(path)]


def run(words, redirect="", stdout=subprocess.DEVNULL, stderr=subprocess.PIPE):
    shell = ["sh", "-c", f'exec "$@" {redirect}', "sh"] if redirect else []
    return subprocess.run(
        [*shell, *COMMAND, *words],
        stdout=stdout,
        stderr=stderr,
        encoding="utf-8",
        env=environment(PYTHONUNBUFFERED=None),
    )


def test_a_closed_pipe_fails_the_command(words):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        alone, shared = run(words, stdout=pipe), run(words, stdout=pipe, stderr=pipe)
    assert (alone.returncode, shared.returncode) == (1, 1)
    assert alone.stderr.endswith("jac-proto: the output's reader has closed the pipe\n")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_fails_the_command(words):
    done = run(words, ">/dev/full")
    assert done.returncode == 1 and done.stderr.endswith("jac-proto: No space left on device\n")


@needs_sh
def test_a_command_runs_without_standard_streams(words):
    assert run(words, "<&- >&- 2>&-").returncode == 0


def test_text_that_stdout_cannot_encode_is_spelled_out(words):
    done = command(*words, PYTHONIOENCODING="ascii")
    assert done.status == 0 and "\\u5316\\u77f3" in done.out


def test_a_pipe_gets_utf_8_and_the_same_line_ends_whatever_the_locale(server):
    narrow = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONIOENCODING": None}
    done = command("ask", server.ws_url, stdin="化石 🦖\né".encode(), **narrow)
    assert (done.status, done.out) == (0, "化石 🦖\né\n")
