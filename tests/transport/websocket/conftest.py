import sys

import pytest

from jac_proto._transport.websocket import masking
from tests.transport.websocket.peers import Peer


@pytest.fixture(params=["client", "server"])
def role(request):
    return request.param


@pytest.fixture
def peer(role):
    return Peer(role)


@pytest.fixture(params=["numpy", "no numpy"])
def either_masker(request, monkeypatch):
    if request.param == "numpy":
        assert masking.load_numpy()
    else:
        monkeypatch.setitem(sys.modules, "numpy", None)
        masking.load_numpy.cache_clear()
        assert masking.load_numpy() is None
    yield
    masking.load_numpy.cache_clear()
