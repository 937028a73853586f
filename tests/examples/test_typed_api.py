import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "docs" / "examples" / "typed_api.py"


def test_the_typed_tour_runs():
    out = subprocess.check_output([sys.executable, SCRIPT], text=True)
    assert out == 'abb c 1,400,0.2 {"e":1}\n'
