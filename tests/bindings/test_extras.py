import subprocess
import sys


def test_the_trio_binding_names_its_missing_extra():
    code = "import sys; sys.modules['trio'] = None; import jac_bindings.trio"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "the trio extra: pip install trio" in done.stderr
