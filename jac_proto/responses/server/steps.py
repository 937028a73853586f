"""Does long work in short slices, so that one large request does not stall other clients.

The work is a generator that yields after each step. A machine runs one slice of it, and then asks
for its timer at once, which lets the event loop serve others in between.
"""

from collections.abc import Generator
from typing import Generic, TypeAlias, TypeVar

from jac_proto._support.budget import OverBudget
from jac_proto.errors import LimitExceeded, ModelError
from jac_proto.limits import KIB

T = TypeVar("T")
Steps: TypeAlias = Generator[int, None, T]
"""Work that yields about how many bytes each of its steps handled, and returns its result."""

_SLICE = 256 * KIB  # Handling this many bytes takes a few milliseconds.


class Paced(Generic[T]):
    """Runs `steps`. Once it is `done` it has a `result`, or the `refusal` that ended it."""

    def __init__(self, steps: Steps[T]) -> None:
        self.done = False
        self.result: T | None = None
        self.refusal: ModelError | None = None
        self._steps = steps

    def advance(self) -> None:
        """Do one slice of the work."""
        left = _SLICE
        try:
            while left > 0:
                left -= next(self._steps)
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
