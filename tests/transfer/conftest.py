from functools import partial

import pytest

from tests.transfer.support import Raw


@pytest.fixture(params=["client", "server"])
def raw(request):
    """Makes a `Raw` peer, with our session in each role in turn."""
    return partial(Raw, request.param)
