"""Handing work to another thread or task."""

import queue
import threading
from time import monotonic

import pytest

from jac_bindings._driver.runtime.base import run_sync
from jac_bindings._driver.runtime.threads import ThreadsRuntime
from jac_bindings._driver.runtime.workers import TaskCall, Worker, run_blocking
from jac_bindings.models import echo
from jac_bindings.threads import connect, serve
from jac_proto import LocalProtocolError


@pytest.fixture
def runtime():
    runtime = ThreadsRuntime()
    yield runtime
    run_sync(runtime.join(monotonic() + 5))


def test_a_worker_runs_its_calls_in_order_although_one_fails(runtime, caplog):
    worker, ran = Worker(runtime), []
    worker.submit(lambda: ran.append(1))
    worker.submit(lambda: 1 / 0)
    worker.submit(lambda: ran.append(2))
    assert run_sync(worker.run(ran.copy)) == [1, 2]
    worker.close()
    assert "ZeroDivisionError" in caplog.text


def test_a_result_that_comes_after_the_deadline_is_discarded(runtime):
    go, discarded = threading.Event(), queue.SimpleQueue()
    with pytest.raises(TimeoutError):
        run_sync(run_blocking(runtime, lambda: go.wait() and "late", monotonic(), discarded.put))
    run_sync(runtime.join(monotonic() + 600))  # This does not wait for the abandoned thread.
    go.set()
    assert discarded.get(timeout=5) == "late"


def test_a_call_that_got_no_thread_does_not_run_with_the_next(runtime, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    worker, ran = Worker(runtime), []
    with monkeypatch.context() as patch, pytest.raises(RuntimeError):
        patch.setattr(threading.Thread, "start", refuse)
        run_sync(worker.run(lambda: ran.append("refused")))
    assert run_sync(worker.run(ran.copy)) == []
    worker.close()


def test_the_result_of_an_interrupted_task_is_discarded(runtime):
    async def interrupt_and_return():
        call.interrupt()
        return "unwanted"

    discarded = queue.SimpleQueue()
    call = TaskCall(runtime, interrupt_and_return, discarded.put)
    with pytest.raises(LocalProtocolError, match="interrupted"):
        run_sync(call.run())
    assert discarded.get(timeout=5) == "unwanted"


def test_the_plain_tools_of_a_turn_share_a_thread_however_long_the_model_takes(monkeypatch):
    monkeypatch.setattr("jac_bindings._driver.runtime.workers._IDLE_TIMEOUT", 0.0)
    threads = set()

    def note():
        """Note the thread."""
        threads.add(threading.current_thread())

    with serve(echo) as server, connect(server.url, api_key=server.key, tools=[note]) as session:
        session.ask("/loop 3 note").result()
    assert len(threads) == 1
