"""SSE decoding, beside httpx-sse and the openai package's decoder."""

from functools import partial

import httpx
import httpx_sse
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


def openai_decoder(reads):
    size = 0
    for event in _streaming.SSEDecoder().iter_bytes(iter(reads)):
        size += len(event.data)
    return size


CONTENDERS = {
    "ours": ours,
    PEER: event_source,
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
    if recorded := [event for stream in streams.recordings() for event in stream]:
        compare("the recordings, 64 KiB reads", recorded * bench.size(30, 1), streams.READ, 1)
    huge = bench.size(10_000_000, 100_000)
    compare("a 10 MB event, 64 KiB reads", [b"data: %b\n\n" % (b"x" * huge)], streams.READ, 1)

    def one_event(times):
        return partial(ours, in_reads(b"data: %b\n\n" % (b"x" * (huge // 5 * times)), 1460))

    streams.growth(bench, "bytes in one event", one_event)
