"""The one count of the memory that a server holds for its peers, with a share for each user."""

from collections import Counter, deque
from contextlib import AbstractContextManager, nullcontext

from jac_proto.errors import LimitExceeded, ModelError
from jac_proto.limits import DEFAULT_LIMITS, KIB, Limits

SMALL = 8 * KIB
"""A buffer up to this size is not counted: each connection has paid for a few."""


class OverBudget(LimitExceeded):
    """The server has no room just now. Unlike other limits, the same request may fit later."""

    def refusal(self) -> ModelError:
        """What the client is told. The lack may pass, so it is the server's fault."""
        return ModelError(str(self), status=503, code=self.limit, retry_after=1)


class Budget:
    """Counts bytes by user. Pass a `lock` if several threads share it.

    A user gets at most `max_user_memory`, and never more than is left free of `max_memory`. So
    several users who take all that they can still leave room for the next.
    """

    def __init__(
        self, limits: Limits = DEFAULT_LIMITS, lock: AbstractContextManager[object] | None = None
    ) -> None:
        self._limits = limits
        self._lock = lock or nullcontext()
        self._total = 0
        self._users = Counter[str]()
        self._dropped: deque[tuple[str, int]] = deque()

    def held(self, user: str | None = None) -> int:
        """The bytes that count against `user`, or against everyone."""
        with self._lock:
            self._collect()
            return self._total if user is None else self._users[user]

    @property
    def share(self) -> int:
        """The most that one user can get."""
        return min(self._limits.max_user_memory, self._limits.max_memory // 2)

    def take(self, user: str, size: int, overdraft: bool = False) -> None:
        """Count `size` more bytes, or raise OverBudget and count none.

        An `overdraft` may go a quarter further, so that a user at the limit can still be answered.
        """
        limits = self._limits
        with self._lock:
            self._collect()
            mine = (self._users[user] + size) / (1.25 if overdraft else 1)
            if mine > limits.max_user_memory:
                raise OverBudget("max_user_memory", limits.max_user_memory)
            if mine > limits.max_memory - self._total - size:
                raise OverBudget("max_memory", limits.max_memory)
            self._count(user, size)

    def take_spare(self, user: str, size: int, window: bool = False) -> int:
        """Count as much of `size` as can be spared for a cache, and return how much.

        Caches leave a quarter of `max_memory` free. A `window` only makes things faster, so it
        leaves half of it free, and half of the user's share.
        """
        with self._lock:
            self._collect()
            mine = self.share // (2 if window else 1) - self._users[user]
            everyones = self._limits.max_memory * (2 if window else 3) // 4 - self._total
            size = max(0, min(size, mine, everyones))
            self._count(user, size)
            return size

    def adjust(self, user: str, size: int) -> None:
        """Count `size` more bytes whatever the limits, or fewer if it is negative."""
        with self._lock:
            self._count(user, size)

    def drop(self, user: str, size: int) -> None:
        """Count `size` fewer bytes, without the lock: a finaliser may run while that is held."""
        self._dropped.append((user, size))

    def _collect(self) -> None:
        while self._dropped:
            user, size = self._dropped.popleft()
            self._count(user, -size)

    def _count(self, user: str, size: int) -> None:
        self._total += size
        self._users[user] += size
        if not self._users[user]:
            del self._users[user]


class Hold:
    """The part of a budget that one thing takes: a connection, a request, a conversation."""

    __slots__ = ("_budget", "_user", "size")

    def __init__(self, budget: Budget, user: str) -> None:
        self.size = 0
        self._budget = budget
        self._user = user

    def resize(self, size: int, overdraft: bool = False) -> None:
        """Hold `size` bytes from now on. Growth that does not fit raises OverBudget."""
        if size > self.size:
            self._budget.take(self._user, size - self.size, overdraft)
            self.size = size
        else:
            self.force(size)

    def stretch(self, size: int, window: bool = False) -> int:
        """Hold as much of `size` as can be spared, for a cache or a window. Returns how much."""
        if size > self.size:
            size = self.size + self._budget.take_spare(self._user, size - self.size, window)
            self.size = size
        else:
            self.force(size)
        return size

    def force(self, size: int) -> None:
        """Hold `size` bytes that exist already. What the user asks for next pays for them."""
        if size != self.size:
            self._budget.adjust(self._user, size - self.size)
            self.size = size

    def release(self) -> None:
        """Hold nothing."""
        self.force(0)

    def __del__(self) -> None:
        # A machine that its owner drops unfinished must not count against the user for ever.
        if self.size:
            self._budget.drop(self._user, self.size)
