"""The study of window policies, in a short form."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

STUDY = Path(__file__).parents[2] / "docs" / "examples" / "window_study.py"

# For each scene: the fewest Mbit/s, and the most that chat may wait at first and later.
GOOD = {
    "256 kbit/s": (0.23, 1.5, 0.25),
    "100 then 10 Mbit/s": (20, 0.25, 1.1),
    "steady 50 Mbit/s": (45, 0.25, 0.25),
    "1% loss": (0.8, 1.5, 1.5),
    "four sessions, 20 Mbit/s": (18, 0.25, 0.25),
}


@pytest.mark.usefixtures("uncovered")
def test_only_the_adaptive_window_is_good_on_every_link(tmp_path):
    done = subprocess.run(
        [sys.executable, STUDY, tmp_path / "plot.png", "8"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    rows = [re.split(r" {2,}", line) for line in done.stdout.splitlines()[2:]]
    assert len(rows) == 20
    failed = set()
    for scene, policy, *figures in rows:
        (rate, first, later, fairness), good = map(float, figures), GOOD[scene]
        if rate < good[0] or first > good[1] or later > good[2] or fairness < 0.95:
            failed.add(policy)
    assert failed == {"fixed 64 KiB", "fixed 2 MiB", "by rate"}
