"""SSE decoding, beside httpx-sse and the openai package's decoder.

httpx-sse runs twice: through its public `EventSource`, which the targets refer to, and as its
two private decoders with no httpx under them.
"""

import codecs
from functools import partial

import httpx
import httpx_sse
from httpx_sse import _decoders
from openai import _streaming

from benchmarks import streams
from benchmarks.streams import in_reads
from jac_proto.sse import SSEDecoder

PEER = "httpx-sse"


def ours(reads):
    feed, size = SSEDecoder().feed, 0
    for data in reads:
        for event in feed(data):
            size += len(event.data)
    return size


def event_source(reads):
    response = httpx.Response(
        200, headers={"content-type": "text/event-stream"}, content=iter(reads)
    )
    size = 0
    for event in httpx_sse.EventSource(response).iter_sse():
        size += len(event.data)
    return size


def bare_decoders(reads):
    text = codecs.getincrementaldecoder("utf-8")("replace").decode
    lines, decode, size = _decoders.SSELineDecoder().decode, _decoders.SSEDecoder().decode, 0
    for data in reads:
        for line in lines(text(data)):
            if (event := decode(line)) is not None:
                size += len(event.data)
    return size


def openai_decoder(reads):
    size = 0
    for event in _streaming.SSEDecoder().iter_bytes(iter(reads)):
        size += len(event.data)
    return size


CONTENDERS = {
    "ours": ours,
    PEER: event_source,
    "httpx-sse's bare decoders": bare_decoders,
    "openai": openai_decoder,
}


def run(bench):
    def compare(case, events, read_size, target):
        reads = in_reads(b"".join(events), read_size) if read_size else events
        lines = [line for event in events for line in event.splitlines()]
        return bench.compare(
            case,
            {name: partial(function, reads) for name, function in CONTENDERS.items()},
            amount=len(events),
            unit="events",
            expected=sum(len(line.decode()) - 6 for line in lines if line.startswith(b"data: ")),
            targets={PEER: target},
        )

    count = bench.size(50_000, 300)
    events = streams.reply(count)[0]
    compare("200-byte events, 64 KiB reads", events, streams.READ, 2.5)
    compare("200-byte events, one a read", events, None, 2)
    for name, style in streams.VARIANTS.items():
        varied = streams.reply(count, **style)[0]
        compare(f"{name}, 64 KiB reads", varied, streams.READ, 2.5)
        compare(f"{name}, one a read", varied, None, 2)
    numbered = [b"id: %d\n%b" % pair for pair in enumerate(events)]
    compare("an id on each event, 64 KiB reads", numbered, streams.READ, 1)
    if recorded := [event for stream in streams.recordings() for event in stream]:
        compare("the recordings, 64 KiB reads", recorded * bench.size(30, 1), streams.READ, 1)
        compare("the recordings, one a read", recorded * bench.size(30, 1), None, 1)
    compare("one byte a read", streams.reply(bench.size(500, 5))[0], 1, 1)
    huge = bench.size(10_000_000, 100_000)
    compare("a 10 MB event, 64 KiB reads", [b"data: %b\n\n" % (b"x" * huge)], streams.READ, 1)

    for name, make in {
        "events": lambda n: in_reads(b"".join(events[2:-2]) * n),
        "bytes in one event": lambda n: in_reads(b"data: %b\n\n" % (b"x" * (huge // 5 * n)), 1460),
        "lines in one event": lambda n: in_reads(b"data: x\n" * (count * n) + b"\n"),
    }.items():
        streams.growth(bench, name, lambda n, make=make: partial(ours, make(n)))
