"""UAI-1 in any form: no input raises, and what is read survives every form and can be sealed."""

import json

import rfc8785

from jac_proto import uai
from tests.uai.support import BETA, NOW, SAMPLES

SEEDS = [uai.encode(packet, form) for packet in SAMPLES.values() for form in uai.FORMS]
SEEDS += [
    SEEDS[0].decode().encode("utf-16"),
    SEEDS[1].replace(b"12.5", rb'[1e-6,-0.0,1e21,{"\ud83d\ude00":"\\","\uffff":"\u0022"}]'),
    SEEDS[1].replace(b"12.5", b'{"a":NaN,"a":9007199254740993}'),
    SEEDS[1].replace(b"12.5", b"[10000000000000000,-123456789012345680000]"),
]


def run(data: bytes) -> None:
    report = uai.validate(data, NOW)
    BETA.packet(BETA.party, report.as_result(), NOW)  # Raises unless the evidence is valid.
    outcome = uai.HttpServer(uai.Endpoint(BETA)).receive({}, data, NOW)
    assert report.valid or isinstance(outcome, uai.HttpResponse)
    try:
        packet = uai.parse(data)
    except uai.InvalidPacket:
        assert report.packet is None and not report.valid
        return
    assert packet == report.packet
    if data[:1] == b"{":
        json.loads(data, object_pairs_hook=_no_duplicates)
    # The long way must agree with the lane. To rfc8785, a large integer must be a float.
    canonical = rfc8785.dumps(json.loads(json.dumps(uai.to_document(data)), parse_int=float))
    for form in uai.FORMS:
        assert uai.canonical_json(uai.to_document(uai.encode(packet, form))) == canonical
    assert "integrity" in uai.validate(uai.seal(data), NOW).passed


def _no_duplicates(pairs):
    assert len(dict(pairs)) == len(pairs)
