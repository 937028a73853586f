"""A UAI-1 endpoint's saved state: any bytes are refused, or give an endpoint that works."""

from jac_proto import uai
from tests.uai.support import BETA, NOW, with_checksum
from tests.uai.test_exchange import Pair

_STATES = [Pair(history).beta.save() for history in ("", "ack", "accept running", "accept result")]
SEEDS = [_STATES[0], *(state.partition(b'"state":')[2][:-1] for state in _STATES)]


def run(data: bytes) -> None:
    for saved in data, with_checksum(data):  # No fuzzer finds a checksum by itself.
        try:
            endpoint = uai.Endpoint(BETA, saved=saved)
        except uai.InvalidState:
            continue
        assert uai.Endpoint(BETA, saved=endpoint.save()).save() == endpoint.save()
        for exchange in endpoint.unfinished(NOW):
            assert isinstance(endpoint.receive(exchange.request, NOW), uai.Refused)
        assert endpoint.unfinished(float("inf")) == []
