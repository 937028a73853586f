"""Ctrl-C may land at any point of a call, and the session still works afterwards."""

import _thread
import contextlib
import itertools
import signal
import sys
import threading
import time
from functools import partial
from pathlib import Path

import pytest
import trio

import jac_bindings
import jac_proto
from jac_bindings.models import echo
from jac_bindings.threads import Responses, connect, serve
from jac_proto import Limits, MemoryInbox, Tool
from tests.bindings.runtimes import leftovers
from tests.bindings.support import KEY, talk

OURS = tuple(str(Path(package.__file__).parent) for package in (jac_bindings, jac_proto))
IMPATIENT = Limits(close_timeout=1)


def interrupt(function, point):
    """Raise KeyboardInterrupt at the `point`th place where Python may run a signal handler.

    Those places are the start of a function and the end of a call to C. Returns the exception,
    or None if `function` has fewer of them.
    """
    points = itertools.count()

    def profile(frame, event, argument):
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(OURS):
            caller = frame
            while caller and caller.f_code.co_name != "__del__":  # Python ignores errors there.
                caller = caller.f_back
            if not caller and next(points) == point:
                raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        function()
    except KeyboardInterrupt as error:
        return error
    finally:
        sys.setprofile(None)


def in_time(function):
    """Call `function` on a thread of its own, so that a hang fails the test."""
    values = []
    thread = threading.Thread(target=lambda: values.append(function()), daemon=True)
    thread.start()
    thread.join(10)
    assert values, "the call has hung or failed"
    return values[0]


def ask_and_read(session):
    with session.ask("/loop 2 pay") as turn:
        list(turn)


CALLS = {
    "send_file": lambda session: session.send_file(b"data", "first"),
    "result": lambda session: session.ask("/loop 2 pay").result(),
    "loop": ask_and_read,
    "compact": lambda session: session.compact(),
    "update_tools": lambda session: session.update_tools(remove=[]),
}


# An interrupted call may leave a coroutine that it had made and not yet started.
@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_session_on_threads_survives_ctrl_c_at_every_point(call):
    options = {"tools": [Tool(lambda: 1, name="pay")], "approve": lambda call: True}
    with (
        leftovers(),
        serve(echo, keys=KEY, files=MemoryInbox()) as server,
        connect(server.ws_url, api_key=KEY, limits=IMPATIENT, **options) as session,
    ):
        call(session)  # The first call imports modules.
        for point in itertools.count():
            if not interrupt(partial(call, session), point):
                break
            assert in_time(lambda: session.send_file(b"more", "second")).file.size == 4
            assert in_time(lambda: session.ask("/call pay").result()).text == "1"
    assert point > 10


@pytest.mark.skipif(sys.platform == "win32", reason="needs pthread_kill")
@pytest.mark.parametrize("rt", ["threads"], indirect=True)
async def test_a_signal_handler_can_close_the_session_that_the_main_thread_waits_for(rt):
    def wait():
        main = threading.main_thread().ident
        while sys._current_frames()[main].f_code.co_name != "_take":  # Until it is blocked.
            time.sleep(0.001)
        signal.pthread_kill(main, signal.SIGUSR1)
        closed.wait(20)

    closed = threading.Event()
    async with talk(rt, tools=[wait]) as session:
        handler = signal.signal(signal.SIGUSR1, lambda *frame: session.close())
        try:
            with contextlib.suppress(jac_proto.JacError):
                await session.ask("/call wait").result()
        finally:
            closed.set()
            signal.signal(signal.SIGUSR1, handler)
        assert session.closed


@pytest.mark.parametrize("rt", ["trio"], indirect=True)
async def test_ctrl_c_on_trio_waits_until_the_uploads_thread_is_counted(rt, monkeypatch):
    start, protected = threading.Thread.start, []

    def note_and_start(thread):
        monkeypatch.undo()
        protected.append(trio.lowlevel.currently_ki_protected())
        start(thread)

    async with talk(rt, server={"files": MemoryInbox()}) as session:
        monkeypatch.setattr(threading.Thread, "start", note_and_start)
        await session.send_file(b"data", "first")
    assert protected == [True]


@pytest.mark.parametrize("wait", ["result", "loop", "response", "server"])
def test_a_ctrl_c_that_does_not_wake_the_wait_still_ends_it(wait):
    """`interrupt_main` has the effect of a signal that lands just before a wait begins."""
    release = threading.Event()

    def silent(request):
        release.wait()
        yield "late"

    with contextlib.ExitStack() as stack:
        handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        stack.callback(signal.signal, signal.SIGINT, handler)
        server = stack.enter_context(serve(silent, keys=KEY))
        session = stack.enter_context(connect(server.url, api_key=KEY))
        client = stack.enter_context(Responses(server.url, api_key=KEY))
        stack.callback(release.set)
        waits = {
            "result": lambda: session.ask("go").result(),
            "loop": lambda: list(session.ask("go")),
            "response": lambda: client.create(input="go"),
            "server": server.wait,
        }
        # If the Ctrl-C is overlooked, closing the server ends the wait and so fails the test.
        gave_up = threading.Event()
        rescue = threading.Timer(10, lambda: (gave_up.set(), release.set(), server.close()))
        stack.callback(rescue.cancel)
        rescue.start()
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.2, _thread.interrupt_main).start()
            waits[wait]()
        assert not gave_up.is_set()
