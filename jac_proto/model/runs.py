"""Decides whether a server may start another run of its model, over either protocol.

Each user may have only so many runs at once, and only so many abandoned ones. A run is abandoned
when its client has cancelled or left, but the model has not yet returned. A thread cannot be
killed, so the only way to bound such runs is to start no more. A server also starts none while its
access records wait for a slow callback, because each run adds a record that must not be lost: it
holds the tokens for which the user is billed.

The invariant is that a run counts as abandoned from `abandon` until the last task or thread has
left the model, and that nothing enters the model after `abandon`.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from jac_proto._support.access import AccessRecord
from jac_proto._support.budget import Hold
from jac_proto.errors import ModelError
from jac_proto.limits import DEFAULT_LIMITS, Limits

_MAX_WAITING_RECORDS = 100_000
# Most abandoned runs end at their next token, so a request waits this long before it is refused.
_MAX_WAIT = 1.0
_POLL_INTERVAL = 0.05


class RunLimiter:
    """Admits the runs of one server's model. Any thread may use it.

    Args:
        limits: Its bounds on runs and on abandoned runs apply.
        lock: A lock such as `threading.Lock()`, if several threads share the limiter.
        waiting_records: Tells how many access records have yet to reach the operator's callback.
    """

    def __init__(
        self,
        limits: Limits = DEFAULT_LIMITS,
        lock: AbstractContextManager[object] | None = None,
        waiting_records: Callable[[], int] = lambda: 0,
    ) -> None:
        self.lock = lock or nullcontext()
        """The lock that guards the counts."""
        self.abandoned: Counter[str] = Counter()
        """How many abandoned runs each user has. `lock` guards it, and `Run` keeps it current."""
        self._running: Counter[str] = Counter()
        self._limits = limits
        self._waiting_records = waiting_records

    def acquire(self, user: str) -> None:
        """Count one more run of `user` until `release`. Raises ModelError if that is too many."""
        with self.lock:
            if self._running[user] >= self._limits.max_user_runs:
                message = f"too many replies are running: {self._limits.exceeded('max_user_runs')}"
                raise ModelError(message, status=429, code="max_user_runs", retry_after=1.0)
            self._running[user] += 1

    def release(self, user: str) -> None:
        """Stop counting a run of `user`, whose reply has ended."""
        with self.lock:
            self._running[user] -= 1
            if not self._running[user]:
                del self._running[user]

    def admit(self, user: str, asked_at: float, now: float) -> float | None:
        """Return None if `user` may start a run, or else the time at which to ask again.

        Args:
            user: The user's name.
            asked_at: When this run first asked.
            now: The current time.

        Raises:
            ModelError: The run is refused, with 503 if the records are behind, or with 429 if too
                many abandoned runs remain after a short wait.
        """
        if self._waiting_records() >= _MAX_WAITING_RECORDS // 2:
            message = "the server is too far behind with its records"
            raise ModelError(message, status=503, code="records_behind", retry_after=1.0)
        with self.lock:
            # A user who has abandoned nothing is never kept out by those who have.
            if not (own := self.abandoned.get(user)):
                return None
            if own >= self._limits.max_user_abandoned_runs:
                limit = "max_user_abandoned_runs"
            elif self.abandoned.total() >= self._limits.max_abandoned_runs:
                limit = "max_abandoned_runs"
            else:
                return None
        if now < asked_at + _MAX_WAIT:
            return now + _POLL_INTERVAL
        message = f"cancelled replies are still running: {self._limits.exceeded(limit)}"
        raise ModelError(message, status=429, code=limit, retry_after=_MAX_WAIT)


class Run:
    """Counts the tasks and threads that are inside the model for one reply."""

    def __init__(self, limiter: RunLimiter, user: str) -> None:
        self._limiter = limiter
        self._user = user
        self._inside = 0
        self._abandoned = False
        self._reservation: Hold | None = None

    def enter(self) -> bool:
        """Return whether a task or thread may call the model. If so, `leave` must follow."""
        with self._limiter.lock:
            self._inside += not self._abandoned
            return not self._abandoned

    def leave(self) -> None:
        """Say that a task or thread has returned from the model."""
        counts = self._limiter.abandoned
        with self._limiter.lock:
            self._inside -= 1
            if self._abandoned and not self._inside:
                if self._reservation:
                    self._reservation.release()
                counts[self._user] -= 1
                if not counts[self._user]:
                    del counts[self._user]

    def abandon(self, reserve_request: Callable[[], Hold | None]) -> None:
        """Say that the reply has ended.

        If the model is still running, the run counts against its user until the model returns. So
        does the memory of its request, which `reserve_request` reserves.
        """
        with self._limiter.lock:
            if self._inside and not self._abandoned:
                self._limiter.abandoned[self._user] += 1
                self._reservation = reserve_request()
            self._abandoned = True


def may_queue(record: AccessRecord, waiting: int) -> bool:
    """Whether `record` may join the `waiting` records, or must be dropped to bound their memory."""
    # A record with tokens is never dropped. Only a run makes one, and `admit` stops those in time.
    if record.input_tokens or record.output_tokens:
        return True
    # Anyone can cause a refusal, even without a key, so those are dropped first.
    return waiting < _MAX_WAITING_RECORDS // (10 if record.kind == "refusal" else 1)
