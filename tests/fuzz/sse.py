"""The decoder must agree with the standard's steps on any bytes, and only a limit may raise.

The first byte is the size of a read, and the second a small `max_event_size`.
"""

import contextlib

from jac_proto.errors import LimitExceeded
from jac_proto.limits import Limits
from jac_proto.sse import SSEDecoder
from tests.sse.reference import by_the_standard, decode, in_reads

SEEDS = [
    b"\x00\x20event: a\ndata: 1\n\ndata: 2\n\n",
    b"\x03\x10\xef\xbb\xbfid: 7\r\nretry: 10\r\ndata\r\ndata:  x\r\n\r\n: ping\r\r",
    b"\xff\x05data: \xe4\xbe\x8f\xe2\x80\xa8\xff\n\n\n\nevent\nid: \0\ndata:x\n\ndata: cut",
]


def until_the_limit(pieces, limit):
    decoder, events = SSEDecoder(Limits(max_event_size=limit)), []
    with contextlib.suppress(LimitExceeded):
        for piece in pieces:
            events += decode([piece], decoder)
    return events, bool(decoder.error)


def run(data: bytes):
    size, limit = (byte + 1 for byte in data[:2].ljust(2))
    stream = data[2:]
    expected = by_the_standard(stream)
    assert decode([stream]) == decode(in_reads(stream, size)) == expected
    events, refused = until_the_limit(in_reads(stream, size), limit)
    assert (events, refused) == until_the_limit([stream], limit)
    assert events == (expected[: len(events)] if refused else expected)
