"""Counts the runs of a model that nobody wants any more, but that have yet to end."""

import threading
from collections import Counter
from collections.abc import Callable
from time import monotonic

from jac_bindings._driver.runtime.base import Runtime
from jac_proto.budget import Hold
from jac_proto.errors import ModelError
from jac_proto.limits import Limits

# Most abandoned runs end at their next token, so a request waits this long before it is refused.
_PATIENCE = 1.0
_POLL = 0.05


class Abandoned:
    """One server's count. A thread cannot be killed, so the bound is on starting more."""

    def __init__(self, limits: Limits) -> None:
        self.lock = threading.Lock()
        self.counts: Counter[str] = Counter()
        self._limits = limits

    async def admit(self, rt: Runtime, user: str) -> None:
        """Return once `user` may start a run. Raises ModelError."""
        deadline = monotonic() + _PATIENCE
        while limit := self._exceeded(user):
            if monotonic() >= deadline:
                message = f"cancelled replies are still running: {self._limits.exceeded(limit)}"
                raise ModelError(message, status=429, code=limit, retry_after=_PATIENCE)
            await rt.sleep_until(monotonic() + _POLL)

    def _exceeded(self, user: str) -> str | None:
        with self.lock:
            # A user who has abandoned nothing is never kept out by those who have.
            if not (own := self.counts[user]):
                return None
            if own >= self._limits.max_user_abandoned_runs:
                return "max_user_abandoned_runs"
            full = self.counts.total() >= self._limits.max_abandoned_runs
            return "max_abandoned_runs" if full else None


class Occupancy:
    """The tasks and threads that are in the model for one run. Any thread may use it."""

    def __init__(self, abandoned: Abandoned, user: str) -> None:
        self._abandoned = abandoned
        self._user = user
        self._inside = 0
        self._unwanted = False
        self._hold: Hold | None = None

    def enter(self) -> bool:
        """False if the run has been abandoned. Otherwise `leave` must follow."""
        with self._abandoned.lock:
            self._inside += not self._unwanted
            return not self._unwanted

    def leave(self) -> None:
        """The model has given a task or thread back."""
        counts = self._abandoned.counts
        with self._abandoned.lock:
            self._inside -= 1
            if self._unwanted and not self._inside:
                if self._hold:
                    self._hold.release()
                counts[self._user] -= 1
                if not counts[self._user]:
                    del counts[self._user]

    def abandon(self, hold_request: Callable[[], Hold | None]) -> None:
        """Count the run, and the memory of its request, for as long as anything is inside."""
        with self._abandoned.lock:
            if self._inside and not self._unwanted:
                self._abandoned.counts[self._user] += 1
                self._hold = hold_request()
            self._unwanted = True
