"""A blocking caller reads its own tokens, and the session behaves as if its thread did."""

import os
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from unittest.mock import Mock

import pytest

from jac_bindings._driver.runtime import shared_reading
from jac_bindings._driver.runtime.base import run_sync
from jac_bindings._driver.runtime.threads import ThreadsRuntime
from jac_bindings.threads import Responses, connect, serve
from jac_proto import AssistantChunk, ClientSession, ToolCall, ToolResult
from jac_proto.responses import TextDelta
from tests.bindings.runtimes import leftovers
from tests.bindings.support import KEY

WORDS = [f"{n} " for n in range(30)]


def model(request):
    if isinstance(request.conversation[-1], ToolResult):
        yield "end"
        return
    for word in WORDS:
        time.sleep(0.003)
        yield word
    if request.tools:
        yield ToolCall("note")


@pytest.fixture
def server():
    with leftovers(), serve(model, keys=KEY) as server:
        yield server


def on_a_thread(function):
    """pytest's own signal handler keeps the main thread from reading."""
    with ThreadPoolExecutor(1, "caller") as pool:
        return pool.submit(function).result()


def test_the_caller_reads_tokens_itself_on_both_protocols(server, monkeypatch):
    readers, receive = set(), ClientSession.receive_messages

    def spy(*args):
        readers.add(threading.current_thread().name)
        return receive(*args)

    monkeypatch.setattr(ClientSession, "receive_messages", spy)
    with connect(server.ws_url, api_key=KEY) as session:
        events = on_a_thread(lambda: list(session.ask("go")))
    assert [each.content for each in events if isinstance(each, AssistantChunk)] == WORDS
    assert readers == {"caller_0", "jac-proto"}
    with Responses(server.url, api_key=KEY) as client:
        events = on_a_thread(lambda: list(client.stream(input="go")))
    assert [each.delta for each in events if isinstance(each, TextDelta)] == WORDS


def test_the_thread_reads_on_while_the_body_of_the_loop_is_busy(server):
    ran = threading.Event()

    def note():
        ran.set()

    def loop():
        for event in session.ask("go"):
            if getattr(event, "content", "") == WORDS[10]:
                assert ran.wait(20)
        return event

    with connect(server.ws_url, api_key=KEY, tools=[note]) as session:
        assert on_a_thread(loop).finish_reason == "stop"


PROGRAM = """
    import os, signal, threading
    from jac_bindings.threads import connect
    from jac_proto import ClientSession

    signal.signal(signal.SIGINT, signal.default_int_handler)  # `pytest &` ignores it.
    receive, interrupts = ClientSession.receive_messages, 0

    def interrupted(*args):
        if threading.current_thread() is threading.main_thread():
            ClientSession.receive_messages = receive
            signal.raise_signal(signal.SIGINT)
        return receive(*args)

    with connect(os.environ["URL"], api_key="test-key", reconnect=False) as session:
        ClientSession.receive_messages = interrupted
        try:
            for _ in range(50):  # On a busy machine, the thread may read a whole answer.
                for event in session.ask("go"):
                    pass
        except KeyboardInterrupt:
            interrupts += 1
        text = "".join(getattr(event, "content", "") for event in session.ask("again"))
        said = session.history["items"][-3]["content"]
    print(interrupts, text.startswith(said), text, signal.getsignal(signal.SIGINT).__name__)
"""


def test_ctrl_c_in_the_middle_of_a_read_waits_for_its_end(server, monkeypatch):
    monkeypatch.setenv("URL", server.ws_url)
    out = subprocess.check_output([sys.executable, "-c", textwrap.dedent(PROGRAM)], text=True)
    assert out.split() == ["1", "True", *map(str.strip, WORDS), "default_int_handler"]


@pytest.fixture
def offered():
    """A stream that a caller may borrow, and its runtime."""
    rt, (ours, theirs) = ThreadsRuntime(), socket.socketpair()
    ours.setblocking(False)
    stream = shared_reading.SharedStream(rt, ours, Mock(read_size=100), lambda stream: None)
    stream.offered = True
    with theirs:
        yield stream
        stream.abort()
    run_sync(rt.join(monotonic() + 20))


def test_a_caller_who_comes_after_the_last_token_does_not_keep_the_thread_from_reading(offered):
    offered.give_back()
    assert not on_a_thread(lambda: offered.read_here(["the last event"]))


def test_a_forked_child_does_not_read_its_parents_socket(offered, monkeypatch):
    assert on_a_thread(lambda: offered.read_here(["a token"]))
    with monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: 0)
        assert not on_a_thread(lambda: offered.read_here(["a token"]))


def test_the_thread_reads_where_python_allows_no_signal_handler(offered, monkeypatch):
    """In an embedded Python, what `threading` calls the main thread may be another."""
    handlers = {signal.SIGINT: signal.default_int_handler}
    with monkeypatch.context() as patch:
        patch.setattr(signal, "getsignal", handlers.get)
        patch.setattr(signal, "signal", Mock(side_effect=ValueError))
        assert not offered.read_here(["a token"])
    shared_reading.stop_reading_here()
