"""The Twisted example, which drives the bare core in both roles."""

import hashlib
import random
import re
import subprocess
import sys

import pytest

from benchmarks.relay import Relay
from jac_bindings.threads import upload
from tests.commands import KEY, environment
from tests.examples.test_jac_examples import EXAMPLES

PROGRAM = [sys.executable, EXAMPLES / "twisted_files.py"]
DATA = random.Random(0).randbytes(6_000_000)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("uploads")
    words = [*PROGRAM, "serve", "0", folder]
    with subprocess.Popen(words, env=environment(), stdout=subprocess.PIPE, text=True) as process:
        try:
            yield int(process.stdout.readline().rpartition(":")[2]), folder / "default"
        finally:
            process.terminate()


def test_a_cut_upload_resumes_from_the_disk(server, tmp_path):
    port, folder = server
    (path := tmp_path / "big.bin").write_bytes(DATA)
    with Relay(port) as relay:
        relay.cut_after(4_000_000, "up")
        words = [*PROGRAM, "send", f"ws://127.0.0.1:{relay.port}", path]
        cut, whole = [
            subprocess.run(words, env=environment(), capture_output=True, text=True, timeout=60)
            for _ in range(2)
        ]
    assert (cut.returncode, cut.stdout) == (1, "starting at 0\n")
    assert "interrupted" in cut.stderr and "Traceback" not in cut.stderr
    assert (whole.returncode, whole.stderr) == (0, "")
    digest = hashlib.sha256(DATA).hexdigest()
    assert re.fullmatch(rf"starting at [1-9]\d+\n{digest} big.bin\n", whole.stdout)
    assert (folder / "big.bin").read_bytes() == DATA


def test_its_server_takes_a_file_from_the_bindings(server):
    port, folder = server
    [file] = upload(f"ws://127.0.0.1:{port}", [__file__], api_key=KEY)
    assert (folder / file.name).stat().st_size == file.size > 0
