"""Records simulated sessions, and takes traces apart."""

import random

from jac_proto import (
    FixedWindow,
    MemorySource,
    Recorder,
    SendFile,
    Thinking,
    ToolCall,
    ToolCallDelta,
    TraceReader,
    Usage,
)
from jac_proto.session.trace import START, VERSION, encode_record
from jac_proto.testing import Link, Pair, Pause, replay, script

DATA = random.Random(1).randbytes(60_000)
ROLES = ("client", "server")
SETUP = {"limits": {}, "inbox": False, "window": ("FixedWindow", 1), "text_data": False}


class Recorded(Pair):
    """A pair whose two ends record themselves. `both` holds options for each."""

    def __init__(self, *args, files=False, secret=None, both=None, **options):
        self.written = {role: [] for role in ROLES}
        for role in ROLES:
            recorder = Recorder(self.written[role].append, files=files, secret=secret)
            options[role] = {**(both or {}), **options.get(role, {}), "trace": recorder}
        self.tokens = set()
        super().__init__(*args, **options)

    def _dial(self, resumes=False):
        if ready := self.client.session.ready:
            self.tokens |= {ready.resume_token} - {None}
        super()._dial(resumes)

    def trace(self, role):
        return b"".join(self.written[role])


def assert_replays(pair):
    """Check that both traces of a `Recorded` pair replay, and hold no session's token."""
    tokens = pair.tokens | {pair.server.session.resume_token} - {None}
    for role in ROLES:
        trace = pair.trace(role)
        assert not (difference := replay(trace).difference), f"{role}: {difference}"
        assert not [token for token in tokens if token.encode() in trace]


def dig(era: str) -> int:
    """Counts the fossils of an era."""
    return len(era)


def full_session(**options):
    """An upload that is cut and resumed, then a turn with thinking, a tool and a download."""
    model = script(
        [Thinking("hm"), ToolCallDelta(0, "{", "dig"), ToolCall("dig", {"era": "三叠纪"})],
        [Pause(0.5), "three ", "fossils", SendFile(b"a map", "map.txt"), Usage(5, 2)],
    )
    pair = Recorded(
        model,
        Link(rate=100_000, delay=0.01),
        tools=[dig],
        client={"expose": "always"},
        server={"window": FixedWindow(20_000)},
        **options,
    )
    pair.source = source = MemorySource("bones.bin", DATA)
    first = pair.client.send_file(source, pair.now)
    pair.run_until(lambda: first.offset)
    pair.cut()
    pair.reconnect()
    upload = pair.upload(source)
    assert 0 < upload.resumed_at < len(DATA)
    assert pair.ask("count them", [upload]).text == "three fossils"
    pair.client.end(pair.now)
    pair.run(1)
    assert [file.data for file in pair.downloads] == [b"a map"]
    return pair


def records(trace, kind=None):
    return [record for record in TraceReader(trace) if kind in (None, record.kind)]


def joined(entries):
    return b"".join(encode_record(r.kind, r.time, *r.fields.values()) for r in entries)


def messages(trace, kind):
    return [message for record in records(trace, kind) for message in record.fields["messages"]]


def opening(role="server", version=VERSION, **setup):
    """The first record of a trace."""
    return encode_record(START, 0.0, version, {**SETUP, "role": role, "files": False, **setup})
