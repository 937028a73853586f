"""Does long or blocking work in steps, so that one request does not stall other clients.

The work is a generator that yields after each step. A machine runs one slice of it, and then asks
for its timer at once, which lets the event loop serve others in between. The work can also yield a
`StoreJob`, to have a database called on another thread, a `Sleep`, or `EndsByItself`.
"""

from collections.abc import Generator
from typing import Generic, NamedTuple, TypeAlias, TypeVar

from jac_proto._support.budget import OverBudget
from jac_proto._transport.http.exchange import StoreJob as StoreJob
from jac_proto.errors import LimitExceeded, ModelError
from jac_proto.limits import KIB

T = TypeVar("T")

_SLICE = 256 * KIB  # Handling this many bytes takes a few milliseconds.


class Sleep(NamedTuple):
    """A step that lets time pass."""

    seconds: float


class EndsByItself:
    """A step which says that a shutdown need not cut the rest of the work short."""


Steps: TypeAlias = Generator[int | StoreJob | Sleep | EndsByItself, None, T]
"""Work that yields about how many bytes each of its steps handled, and returns its result."""


class Paced(Generic[T]):
    """Runs `steps`. Once it is `done` it has a `result`, or the `refusal` that ended it."""

    def __init__(self, steps: Steps[T], now: float) -> None:
        self.done = False
        self.result: T | None = None
        self.refusal: ModelError | None = None
        self.ends_by_itself = False
        self._steps = steps
        self._due = now
        self._job: StoreJob | None = None
        self._job_is_new = False

    def next_job(self) -> StoreJob | None:
        """Return the job that the work waits for, once."""
        is_new, self._job_is_new = self._job_is_new, False
        return self._job if is_new else None

    def next_deadline(self) -> float:
        """Return when `advance` is next needed."""
        job = self._job
        return self._due + job.timeout if job and not job.finished else self._due

    def advance(self, now: float) -> None:
        """Do one slice of the work, unless it is still waiting."""
        if now < self.next_deadline():
            return
        left, self._due, self._job = _SLICE, now, None
        try:
            while left > 0:
                step = next(self._steps)
                if isinstance(step, int):
                    left -= step
                elif isinstance(step, StoreJob):
                    self._job, self._job_is_new = step, True
                    return
                elif isinstance(step, Sleep):
                    self._due = now + step.seconds
                    return
                else:
                    self.ends_by_itself = True
            return
        except StopIteration as end:
            self.result = end.value
        except LimitExceeded as error:
            self.refusal = over_limit(error)
        except ModelError as error:
            # The traceback's frames would keep the whole request in memory.
            self.refusal = error.with_traceback(None)
        self.done = True


def over_limit(error: LimitExceeded, status: int = 400) -> ModelError:
    """Return the refusal for a request that has exceeded a limit."""
    if isinstance(error, OverBudget):
        return error.refusal()
    return ModelError(str(error), status=status, code=error.limit)


def shutting_down() -> ModelError:
    """Return the error for work that a server cuts short because it is shutting down."""
    return ModelError("the server is shutting down", status=503, code="shutdown", retry_after=1)
