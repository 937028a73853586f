"""A short run of the script that kills real processes."""

import subprocess
import sys
from pathlib import Path


def test_files_survive_kills_of_either_process():
    short = ["--kills", "4", "--mebibytes", "4", "--life", "1"]
    done = subprocess.run(
        [sys.executable, "-m", "tests.manual.kill_transfers", *short],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("killed the server") == done.stdout.count("killed the client") == 2
