"""The study of window policies, in a short form."""

import re
import subprocess
import sys
from pathlib import Path

STUDY = Path(__file__).parents[2] / "docs" / "examples" / "window_study.py"


def test_only_the_adaptive_window_both_fills_the_link_and_keeps_chat_quick(tmp_path):
    done = subprocess.run(
        [sys.executable, STUDY, tmp_path / "plot.png", "3"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    rows = re.findall(r"(.+?) +on +(\d+) Mbit/s: +([\d.]+) Mbit/s, chat \+(\d+) ms", done.stdout)
    assert len(rows) == 9
    empty = {name for name, rate, got, _ in rows if float(got) < 0.9 * int(rate)}
    slow = {name for name, _, _, added in rows if int(added) > 100}
    assert (empty, slow) == ({"fixed 64 KiB"}, {"fixed 1 MiB"})
