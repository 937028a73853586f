import pytest

from jac_bindings.cli import main
from jac_bindings.cli import serve as serve_command
from tests.commands import KEY, serving


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    with serving("--files", folder) as running:
        running.folder = folder
        yield running


@pytest.fixture
def run_serve(monkeypatch, capsys):
    """Runs `jac-proto serve` up to the moment at which it would listen."""
    servers = []

    def run(*words, key=KEY):
        monkeypatch.setenv("JAC_API_KEY", key)
        monkeypatch.setattr(serve_command, "_serve", note)
        monkeypatch.setattr(serve_command, "_start_logging", lambda as_json: None)
        monkeypatch.setattr(serve_command, "_allow_many_sockets", lambda: None)
        return main(["serve", *words]), capsys.readouterr().err, servers

    async def note(server, args):
        servers.append(server)

    return run
