"""Arithmetic on time: deadlines, backoff and rates."""


def earliest(*deadlines: float | None) -> float | None:
    """The first of these deadlines, where None means never."""
    first = None
    for deadline in deadlines:
        if deadline is not None and (first is None or deadline < first):
            first = deadline
    return first


def backoff(attempt: int, first: float, longest: float) -> float:
    """The wait before retry number `attempt`, counted from 0. It doubles up to `longest`."""
    return min(first * 2.0 ** min(attempt, 64), longest)


class RateMeter:
    """Allows `rate` occurrences a second, in bursts of as many."""

    __slots__ = ("_at", "_rate", "_used")

    def __init__(self, rate: int, now: float) -> None:
        self._rate = rate
        self._used = 0.0
        self._at = now

    def allow(self, now: float) -> bool:
        """Count one occurrence, and tell whether it is within the rate."""
        self._used = max(0.0, self._used - (now - self._at) * self._rate) + 1
        self._at = now
        return self._used <= self._rate
