"""A session whose link is cut or silenced at any byte behaves as one whose link never fails.

Each example is a list of steps for an application, and a list of faults. The same steps run twice,
with and without the faults, and all that the application, the model and the tools see must agree.
"""

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from jac_proto import (
    AssistantChunk,
    AssistantDone,
    FileDone,
    FileFailed,
    FixedWindow,
    Limits,
    MemorySource,
    Message,
    Reconnected,
    Recorder,
    SendFile,
    ToolCall,
    ToolRan,
    Unknown,
    Usage,
)
from jac_proto.testing import Link, Pair, Pause, replay

CHUNK = 700
# Eight faults in a row can take longer than the defaults allow.
PATIENT = Limits(reconnect_timeout=500, detached_lifetime=500)


def content(size):
    return bytes(n * 7 % 251 for n in range(size))


class World:
    """An application, a model and a tool, with a link that fails after given numbers of bytes."""

    def __init__(self, faults, seed):
        self.model_runs, self.tool_runs, self.extensions = [], [], []
        self.traces = bytearray(), bytearray()
        self.faults = list(faults)

        def add(a: int, b: int) -> int:
            self.tool_runs.append((a, b))
            return a + b

        self.pair = pair = Pair(
            self.model,
            Link(rate=200_000, delay=0.02, split=40),
            tools=[add],
            client={
                "window": FixedWindow(4000),
                "trace": Recorder(self.traces[0].extend),
                "limits": PATIENT,
            },
            server={
                "window": FixedWindow(4000),
                "trace": Recorder(self.traces[1].extend),
                "limits": PATIENT,
            },
            on_extension=self.on_extension,
            job_time=0.003,
            seed=seed,
        )
        self.arrived = 0
        self.watch(pair.client)
        self.watch(pair.server)

    def watch(self, connection):
        """Feed `connection` only up to the byte at which the next fault is due."""
        receive = connection.receive_data

        def receive_until_fault(data, now):
            if not self.faults or self.arrived + len(data) < self.faults[0][0]:
                self.arrived += len(data)
                return receive(data, now)
            (after, silent, down), self.faults = self.faults[0], self.faults[1:]
            receive(data[: after - self.arrived], now)
            self.arrived = 0
            self.pair.cut(silent=silent, down=down)

        connection.receive_data = receive_until_fault

    def on_extension(self, message, peer):
        self.extensions.append(message.fields)
        peer.send_extension("pong", message.fields)

    def model(self, request):
        self.model_runs.append(request.conversation)
        if request.compact:
            yield from ("a ", Pause(0.1), f"summary of {len(request.conversation)} items")
            return
        kind, _, number = request.message.text.partition(" ")
        first = isinstance(request.conversation[-1], Message)
        if kind == "endless":
            yield "begun"
            yield Pause(10_000)
        if kind == "download" and first:
            yield SendFile(content(int(number) * CHUNK), f"down-{len(self.model_runs)}")
        for n in range(int(number)):
            yield from (f"词{n} ", Pause(0.01))
        if kind == "tools" and sum(isinstance(i, ToolCall) for i in request.conversation[-5:]) < 2:
            yield from (ToolCall("add", {"a": n, "b": len(self.model_runs)}) for n in range(2))
        yield Usage(len(request.conversation), 1)

    def do(self, kind, number):
        pair, client = self.pair, self.pair.client
        if kind == "compact":
            turn = client.compact(pair.now)
        elif kind == "upload":  # It runs beside a turn.
            source = MemorySource(f"up-{len(self.model_runs)}", content(number * CHUNK))
            upload = client.send_file(source, pair.now)
            pair.ask("text 3")
            pair.run_until(lambda: upload.ended)
            turn = client.send_message("text 1", pair.now, [upload])
        elif kind == "extension":
            client.listen(True, pair.now)
            seen = len(self.seen(Unknown))
            client.send_extension("ping", {"n": number}, pair.now)
            pair.run_until(lambda: len(self.seen(Unknown)) > seen)
            return client.listen(False, pair.now)
        else:
            turn = client.send_message(f"{kind} {number}", pair.now)
        if kind == "endless":
            pair.run_until(lambda: turn.text)
            client.cancel_turn(pair.now)
        pair.run_until(lambda: turn.ended and all(each.ended for each in turn.transfers))
        assert turn.error is None

    def seen(self, kinds):
        return [event for event in self.pair.client_events if isinstance(event, kinds)]

    def outcome(self):
        """Return all that must not depend on the link. Times and keep-alive chunks may."""
        pair = self.pair
        events = []
        for event in self.seen(AssistantChunk | ToolCall | Usage | AssistantDone | Unknown):
            if isinstance(event, AssistantChunk):
                events += [event.content] if event.content else []
            elif isinstance(event, AssistantDone):
                events.append((event.usage, event.finish_reason, event.compacted))
            else:
                events.append(event)
        files = [(type(each), each.transfer.name) for each in self.seen(FileDone | FileFailed)]
        stored = [(file.name, file.data) for file in pair.uploads + pair.downloads]
        # A tool may run before or after the next call of its round arrives, so these stand apart.
        runs = self.seen(ToolRan), self.model_runs, self.tool_runs, self.extensions
        return events, files, stored, runs, pair.client.history


KINDS = "text", "tools", "endless", "compact", "upload", "download", "extension"
STEPS = st.lists(st.tuples(st.sampled_from(KINDS), st.integers(0, 12)), min_size=1, max_size=6)
FAULTS = st.lists(
    st.tuples(
        st.integers(1, 400) | st.integers(1, 9000), st.booleans(), st.sampled_from([0, 0, 0.5, 9])
    ),
    min_size=1,
    max_size=8,
)


@settings(
    max_examples=200, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
)
@given(STEPS, FAULTS, st.integers(0, 9))
def test_faults_of_the_link_change_nothing(steps, faults, seed):
    whole, broken = World([], seed), World(faults, seed)
    for step in steps:
        whole.do(*step)
        broken.do(*step)
    assert broken.outcome() == whole.outcome()
    assert all(event.resumed for event in broken.seen(Reconnected))
    assert not broken.pair.client.closed
    assert [replay(trace).difference for trace in broken.traces] == [None, None]
