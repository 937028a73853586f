"""The study of dropped connections, in a short form."""

import math
import runpy
from pathlib import Path
from statistics import mean

import pytest

STUDY = runpy.run_path(Path(__file__).parents[2] / "docs" / "examples" / "drop_study.py")


def test_with_resume_an_answer_is_paid_for_once_and_is_hardly_late(capsys):
    STUDY["main"](4)
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[2:]]
    assert [row[:2] for row in rows] == [
        [kind, gap] for kind in ("reset", "silent") for gap in ("300", "60", "30")
    ]
    for kind, gap, *figures in rows:
        paid_without, wait_without, paid, wait = map(float, figures)
        assert paid == 60
        assert wait < (61 if kind == "reset" else 75)
        assert gap != "30" or min(paid_without, wait_without) > 75


def test_without_resume_the_cost_is_that_of_a_task_which_restarts_at_random():
    """A task of length T that fails every M on average takes M * (exp(T / M) - 1)."""
    paid = [STUDY["answer"](60, silent=False, resume=False, seed=seed)[0] for seed in range(60)]
    assert mean(paid) == pytest.approx(60 * (math.e - 1), rel=0.15)
