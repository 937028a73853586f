import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "docs" / "examples" / "typed_api.py"


def test_the_typed_tour_runs():
    assert subprocess.check_output([sys.executable, SCRIPT], text=True) == 'abb c {"e":1}\n'
