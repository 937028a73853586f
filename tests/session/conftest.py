import pytest

from tests.session.peers import ByteClient, ByteServer, RawClient, RawServer


@pytest.fixture(params=[RawClient, ByteClient], ids=["messages", "bytes"])
def client(request):
    """Makes a raw client of our server."""
    return request.param


@pytest.fixture(params=[RawServer, ByteServer], ids=["messages", "bytes"])
def server(request):
    """Makes a raw server for our client."""
    return request.param
