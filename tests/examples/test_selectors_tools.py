"""The example that runs tools on the core alone, over both protocols."""

import subprocess
import sys
from pathlib import Path

import pytest

from jac_bindings.models import echo
from jac_bindings.threads import serve
from tests.commands import KEY, environment

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "selectors_tools.py"


@pytest.fixture(params=["jac", "responses"])
def ask(request):
    def run(question, **env):
        words = [sys.executable, EXAMPLE, request.param, server.ws_url, question]
        return subprocess.run(
            words, env=environment(**env), capture_output=True, text=True, timeout=60
        )

    with serve(echo, keys=KEY) as server:
        yield run


def test_it_has_at_most_80_lines_and_uses_no_binding():
    text = EXAMPLE.read_text("utf-8")
    assert len(text.splitlines()) <= 80 and "jac_bindings" not in text


@pytest.mark.parametrize(
    "question, answer",
    [
        ('/call refund {"euros": "20"}', "paid 20"),
        ('/call refund {"euros": 900}', "refund was not run, because the call was not approved"),
        ("/loop 3 refund", "invalid arguments for refund: euros is missing"),
    ],
)
def test_a_tool_runs_only_with_checked_and_approved_arguments(ask, question, answer):
    done = ask(question)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.endswith(answer)


def test_a_wrong_key_is_named(ask):
    done = ask("hi", JAC_API_KEY="wrong")
    assert done.returncode == 1 and "HTTP 401" in done.stderr
