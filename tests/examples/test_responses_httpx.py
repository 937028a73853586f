import os
import subprocess
import sys
from pathlib import Path

from jac_bindings.models import echo
from jac_bindings.threads import serve

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "responses_httpx.py"


def run_example(key):
    with serve(echo, keys="secret") as server:
        return subprocess.run(
            [sys.executable, EXAMPLE, f"{server.url}/v1/responses", "hello there"],
            env=os.environ | {"JAC_API_KEY": key},
            capture_output=True,
            text=True,
        )


def test_the_example_prints_the_answer_and_the_names_of_its_events():
    answer, usage, *names = run_example("secret").stdout.splitlines()
    assert answer == "hello there" and usage.startswith("Usage(input_tokens=2,")
    assert names[0] == "response.created" and names.count("response.output_text.delta") == 2


def test_a_wrong_key_gives_one_line():
    done = run_example("another-key")
    assert (
        done.returncode == 1 and done.stderr.startswith("HTTP 401") and done.stderr.count("\n") == 1
    )
