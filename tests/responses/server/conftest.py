from contextlib import closing

import pytest

from tests.responses.server.workers import Cluster


@pytest.fixture
def cluster(tmp_path):
    """Workers that share a SQLite file."""
    with closing(Cluster(tmp_path / "responses.db")) as cluster:
        yield cluster


@pytest.fixture(params=["memory", "own worker", "other worker"])
def pair(request, cluster):
    """Makes the worker that runs a response, and the one that is asked about it."""
    if request.param == "memory":
        cluster.path = None

    def make(**limits):
        runner = cluster.worker(**limits)
        return runner, cluster.worker(**limits) if request.param == "other worker" else runner

    return make
