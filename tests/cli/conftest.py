import pytest

from tests.commands import serving


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    with serving("--files", folder) as running:
        running.folder = folder
        yield running
