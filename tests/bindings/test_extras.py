import subprocess
import sys


def test_the_trio_binding_names_its_missing_extra():
    code = "import sys; sys.modules['trio'] = None; import jac_bindings.trio"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "the trio extra: pip install trio" in done.stderr


def test_a_client_imports_no_server():
    code = "import sys; from jac_bindings.asyncio import connect; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "jac_proto.session.client" in loaded
    servers = (
        "jac_proto.session.server",
        "jac_proto.responses.server",
        "jac_proto.gateway",
    )
    assert not [name for name in loaded if name.startswith(servers)]
