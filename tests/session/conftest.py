import pytest

from tests.session.peers import ByteClient, ByteServer, RawClient, RawServer
from tests.traces import Recorded, assert_replays


@pytest.fixture
def recorded():
    """Makes a simulated pair. When the test is over, both of its traces must replay."""
    pairs = []

    def make(*args, **options):
        pairs.append(Recorded(*args, **options))
        return pairs[-1]

    yield make
    for pair in pairs:
        assert_replays(pair)


@pytest.fixture(params=[RawClient, ByteClient], ids=["messages", "bytes"])
def client(request):
    """Makes a raw client of our server."""
    return request.param


@pytest.fixture(params=[RawServer, ByteServer], ids=["messages", "bytes"])
def server(request):
    """Makes a raw server for our client."""
    return request.param
