import subprocess
import sys

import pytest

SIGN = "from jac_proto.uai import Key; Key('{}')"


@pytest.mark.parametrize(
    ("package", "code", "extra"),
    [("trio", "import jac_bindings.trio", "trio"), ("joserfc", SIGN, "signing")],
)
def test_a_missing_extra_is_named(package, code, extra):
    words = [sys.executable, "-c", f"import sys; sys.modules[{package!r}] = None; {code}"]
    done = subprocess.run(words, capture_output=True, text=True)
    assert f"the {extra} extra: pip install {package}" in done.stderr
