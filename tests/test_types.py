"""A type checker catches a misspelt field or value in a user's program."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PROGRAM = """\
from jac_bindings.threads import Responses, connect
client = Responses("http://127.0.0.1")
client.create(input="hi", temperature=0.2, reasoning={"effort": "high"}, extra_body={"top_k": 3})
client.create(input="hi", temprature=0.2)
client.stream(input="hi", reasoning={"effort": "hgih"})
connect("ws://127.0.0.1", effort="high")
connect("ws://127.0.0.1", effort="hgih")
"""


def test_mypy_reports_each_mistake_and_nothing_else(tmp_path):
    pytest.importorskip("mypy")
    (program := tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--no-error-summary", str(program)]
    lines = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.splitlines()
    errors = [line.partition("program.py:")[2] for line in lines if ": error:" in line]
    assert [error.partition(":")[0] for error in errors] == ["4", "5", "7"], lines
