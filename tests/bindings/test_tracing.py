"""Real sessions record themselves, however they are served."""

import os
import stat
import sys
import threading

import pytest

from benchmarks.relay import Relay
from jac_bindings._driver import tracing
from jac_bindings.models import echo
from jac_bindings.threads import connect, serve, upload
from jac_proto import HandshakeError, MemoryInbox, MemorySource, TransferError
from jac_proto.testing import replay
from tests.bindings.asgi_hosts import until
from tests.bindings.support import answer
from tests.traces import dig, messages, records

KEY = "a-key-that-must-stay-secret"
DATA = os.urandom(1_500_000)


@pytest.fixture
def server():
    with serve(echo, keys=KEY, files=MemoryInbox()) as running:
        yield running


async def test_tools_and_a_resumed_file_replay_in_both_roles(rt, served, tmp_path):
    source, folder = MemorySource("bones.bin", DATA), tmp_path / "traces"
    options = {"api_key": KEY, "tools": [dig], "files": tmp_path / "in"}
    events = []
    settings = {"files": tmp_path / "store", "traces": folder, "on_transfer": events.append}
    async with served(echo, keys=KEY, **settings) as server:
        with Relay(server.port) as relay:
            relay.cut_after(1_000_000, "up")
            url = f"ws://127.0.0.1:{relay.port}"
            async with rt.connect(
                url, trace=tmp_path / "cut", reconnect=False, **options
            ) as session:
                with pytest.raises(TransferError):
                    await session.send_file(source)
        # An offer that comes before the server has seen the cut resumes from an older checkpoint.
        await rt.until(lambda: events and events[-1].transfer.ended)
        async with rt.connect(server.ws_url, trace=tmp_path / "resumed", **options) as session:
            assert (await session.send_file(source)).resumed_at > 0
            assert await answer(session, '/call dig {"era": "Triassic"}') == "8"
            assert await answer(session, f"my key is {KEY}") == f"my key is {KEY}"
            assert (await session.ask("/send bones.bin").result()).files[0].size == len(DATA)

    paths = [tmp_path / "cut", tmp_path / "resumed", *folder.iterdir()]
    assert len(paths) == 4
    for path in paths:
        trace = path.read_bytes()
        result = replay(trace)
        assert (result.difference, result.cut_short) == (None, False)
        assert records(trace, "closed")
        for secret in (KEY.encode(), source.token.encode(), DATA[:20]):
            assert secret not in trace
        assert replay(trace.replace(b'"size":1500000', b'"size":   1000', 1)).difference
        if sys.platform != "win32":
            assert stat.S_IMODE(path.stat().st_mode) == 0o600


async def test_a_resumed_session_replays_in_both_roles(rt, served, tmp_path):
    text = "word " * 2000
    async with served(echo, keys=KEY, traces=tmp_path) as server:
        with Relay(server.port) as relay:
            url = f"ws://127.0.0.1:{relay.port}"
            async with rt.connect(url, api_key=KEY, trace=tmp_path / "client") as session:
                relay.cut_after(5000, "down")
                assert await answer(session, text) == text
    traces = [path.read_bytes() for path in tmp_path.iterdir()]
    assert [replay(trace).difference for trace in traces] == [None] * 3
    assert sum(len(records(trace, "resume")) for trace in traces) == 1


def test_an_upload_keeps_all_its_connections_in_one_trace(server, tmp_path):
    with Relay(server.port) as relay:
        relay.cut_after(1_000_000, "up")
        url, source = f"ws://127.0.0.1:{relay.port}", MemorySource("a", DATA)
        upload(url, [source], api_key=KEY, trace=tmp_path / "t", trace_files=True)
    trace = (tmp_path / "t").read_bytes()
    result = replay(trace)
    assert (result.sessions, result.difference) == (1, None)
    assert len(records(trace, "drop")) == 1
    chunks = [entry for entry in messages(trace, "out") if isinstance(entry, dict)]
    assert all(each["data"] == DATA[each["offset"] :][: each["size"]] for each in chunks)
    assert sum(each["size"] for each in chunks) >= len(DATA)


async def test_a_server_records_file_bytes_if_asked_and_nothing_of_a_stranger(rt, served, tmp_path):
    options = {"files": MemoryInbox(), "traces": tmp_path, "trace_files": True}
    async with served(echo, keys=KEY, **options) as server:
        with pytest.raises(HandshakeError):
            await rt.connect(server.ws_url, api_key="wrong").open()
        async with rt.connect(server.ws_url, api_key=KEY) as session:
            await session.send_file(b"old bones", "a")
    [path] = tmp_path.iterdir()
    assert path.suffix == ".jactrace" and b"old bones" in path.read_bytes()


@pytest.mark.parametrize("make", ["file", "link"])
def test_a_trace_overwrites_nothing(server, tmp_path, make):
    (kept := tmp_path / "kept").write_text("mine")
    if make == "link":
        if sys.platform == "win32":
            pytest.skip("making a symlink takes a privilege")
        (tmp_path / "link").symlink_to(kept)
    with pytest.raises(FileExistsError, match="never overwrites"):
        connect(
            server.ws_url, api_key=KEY, trace=kept if make == "file" else tmp_path / make
        ).open()
    assert kept.read_text() == "mine"


def test_a_failure_to_connect_leaves_no_file_in_the_way(server, tmp_path):
    with pytest.raises(HandshakeError):
        connect(server.ws_url, api_key="wrong", trace=tmp_path / "t").open()
    assert not list(tmp_path.iterdir())


def test_a_folder_that_cannot_be_made_fails_at_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(FileExistsError):
        serve(echo, traces=tmp_path / "file")


def test_records_reach_the_file_while_the_session_is_open(server, tmp_path):
    with connect(server.ws_url, api_key=KEY, trace=(path := tmp_path / "t")) as session:
        session.ask("hello").result()
        until(lambda: b"assistant.done" in path.read_bytes())


def test_a_trace_that_cannot_be_written_ends_but_its_session_goes_on(server, tmp_path, caplog):
    with connect(server.ws_url, api_key=KEY, trace=(path := tmp_path / "t")) as session:
        path.unlink()
        session.ask("one").result()
        until(lambda: caplog.messages)
        assert session.ask("two").result().text == "two"
    [warning] = caplog.messages
    assert f"the trace {path} ends here" in warning and not path.exists()


def test_a_slow_disk_holds_a_session_up_only_when_much_waits(server, tmp_path, monkeypatch):
    free, append = threading.Event(), tracing.TraceFile._append
    monkeypatch.setattr(tracing, "_MAX_BUFFER_SIZE", 100_000)
    monkeypatch.setattr(tracing.TraceFile, "_append", lambda *args: free.wait() and append(*args))
    with connect(server.ws_url, api_key=KEY, trace=tmp_path / "t", trace_files=True) as session:
        assert session.ask("hello").result().text == "hello"
        threading.Timer(0.2, free.set).start()
        session.send_file(DATA, "a")
        assert free.is_set()
    assert replay((tmp_path / "t").read_bytes()).difference is None
