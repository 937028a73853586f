import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

from tests import databases

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def shared_data():
    """Third-party test data, which is kept beside the checkout."""
    if not SHARED_DATA.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("../shared/data is missing")
    return SHARED_DATA


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    """Keep the developer's keys, proxies, databases and state folder out of every test.

    It is for the whole run, because a fixture that starts a server may be for a whole module.
    """
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("JAC_", "PG")) or name.lower().endswith("_proxy"):
                patch.delenv(name)
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / "state"))
        yield


@pytest.fixture(scope="session")
def cluster():
    """A PostgreSQL server of this process's own."""
    with databases.Cluster() as running:
        yield running


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, tmp_path):
    """An empty store of each kind that outlives a server, as a `Sqlite` or a `Postgres`.

    A test may ask for `memory` too, which has only a `store`.
    """
    if request.param == "memory":
        return SimpleNamespace(store="memory")
    if request.param == "postgres":
        return databases.Postgres(request.getfixturevalue("cluster"))
    return databases.Sqlite(tmp_path / "responses.sqlite")


@pytest.fixture
def uncovered(monkeypatch):
    """Turn coverage off, here and in child processes. It makes a long simulation far slower."""
    for name in ("COVERAGE_PROCESS_START", "COVERAGE_PROCESS_CONFIG"):
        monkeypatch.delenv(name, raising=False)
    tracer = sys.gettrace()
    sys.settrace(None)
    yield
    sys.settrace(tracer)
