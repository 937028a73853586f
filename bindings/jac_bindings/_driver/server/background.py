"""Runs the model of a background response, apart from the connection that has asked for it."""

from __future__ import annotations

from time import monotonic

from jac_bindings._driver.monitor import Monitor
from jac_bindings._driver.runtime.base import Runtime
from jac_bindings._driver.server.model_runs import ModelRunner, ServedModel
from jac_bindings._driver.server.store_jobs import StoreJobs
from jac_proto.responses.server import BackgroundRun, ResponseReply


class BackgroundTasks:
    """A server's background responses that have not finished."""

    def __init__(self, model: ServedModel, jobs: StoreJobs | None) -> None:
        self._model = model
        self._jobs = jobs
        self._running: set[_Task] = set()

    def start(self, rt: Runtime, reply: ResponseReply, run: BackgroundRun) -> None:
        """Run the model for `reply` on `rt`."""
        _Task(rt, run, reply, self._model, self._jobs, self._running).poke()

    def shut_down(self, rt: Runtime) -> bool:
        """Fail the responses that are still running on `rt`, and return whether there were any."""
        for task in (tasks := self._on(rt)):
            task.shut_down()
        return bool(tasks)

    async def wait(self, rt: Runtime, deadline: float) -> None:
        """Wait until every response on `rt` has finished and is stored, or until `deadline`."""
        while (tasks := self._on(rt)) and monotonic() < deadline:
            await tasks[0].finished(deadline)

    def abandon(self, rt: Runtime) -> None:
        """Stop waiting for the store, on behalf of the responses that are left on `rt`."""
        for task in self._on(rt):
            with task.lock:
                task.stop()
            self._running.discard(task)

    def _on(self, rt: Runtime) -> list[_Task]:
        return [task for task in list(self._running) if task.rt is rt]


class _Task(Monitor):
    """The monitor of one `BackgroundRun`, which is in `running` until it has finished."""

    def __init__(
        self,
        rt: Runtime,
        run: BackgroundRun,
        reply: ResponseReply,
        model: ServedModel,
        jobs: StoreJobs | None,
        running: set[_Task],
    ) -> None:
        super().__init__(rt, run, self._react)
        self._run = run
        self._reply = reply
        self._jobs = jobs
        self._running = running
        running.add(self)
        self._runner = ModelRunner(self, model)
        with self.lock:
            self._runner.start(reply, counted=True)

    @property
    def busy(self) -> bool:
        return False

    async def finished(self, deadline: float) -> None:
        await self.wait(lambda: self.stopped, deadline)

    def shut_down(self) -> None:
        with self.lock:
            self._reply.shut_down(now := monotonic())
            self.advance(now)

    def _send(self, now: float) -> int:
        self._run.flush()
        return 0

    def _react(self, now: float) -> None:
        self._runner.stop_if_ended()
        if self._jobs:
            self._jobs.run_for(self._run, self)
        if self._run.finished:
            self.stop()
            self._running.discard(self)
