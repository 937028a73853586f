"""Counts the memory that a server holds for its peers, so that no user can exhaust it.

Whatever keeps a peer's data reserves its size with a `Hold`, preferably before it allocates. The
invariant is that a user's count in the `Budget` is the sum of that user's holds. A hold that is
garbage collected gives its bytes back, so that an error path cannot leak them.
"""

from collections import Counter, deque
from contextlib import AbstractContextManager, nullcontext

from jac_proto.errors import LimitExceeded, ModelError
from jac_proto.limits import DEFAULT_LIMITS, KIB, Limits

SMALL = 8 * KIB
"""A buffer up to this size needs no reservation, since each connection has reserved for a few."""


class OverBudget(LimitExceeded):
    """The server has no memory to spare now. Unlike with other limits, a retry may succeed."""

    def refusal(self) -> ModelError:
        """Return the error for the client, which is a 503 that invites a retry."""
        return ModelError(str(self), status=503, code=self.limit, retry_after=1)


class Budget:
    """Counts the bytes that a server holds for each user. All its sessions share one.

    A user gets at most `max_user_memory`, and never more than is left free of `max_memory`. So
    several users who take all that they can still leave room for the next. Reserve memory with a
    `Hold`, which calls the methods here and gives the memory back.

    Args:
        limits: Its `max_memory` and `max_user_memory` are the bounds.
        lock: A lock such as `threading.Lock()`, if several threads share the budget.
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
        """Return the bytes that count against `user`, or against all users if that is None."""
        with self._lock:
            self._collect()
            return self._total if user is None else self._users[user]

    @property
    def share(self) -> int:
        """The most bytes that one user can get."""
        return min(self._limits.max_user_memory, self._limits.max_memory // 2)

    def take(self, user: str, size: int, overdraft: bool = False) -> None:
        """Count `size` more bytes against `user`, if they fit.

        Args:
            user: The user's name.
            size: The bytes to add.
            overdraft: Lets the user go a quarter past the limit, so that a user who is at the limit
                can still be answered.

        Raises:
            LimitExceeded: The bytes do not fit, and none were counted.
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
        """Count as many of `size` bytes against `user` as can be spared, and return how many.

        This is for memory that the server can do without. A cache must leave a quarter of
        `max_memory` free. A transfer's `window` must leave half of it free, and half of the user's
        share.
        """
        with self._lock:
            self._collect()
            mine = self.share // (2 if window else 1) - self._users[user]
            everyones = self._limits.max_memory * (2 if window else 3) // 4 - self._total
            size = max(0, min(size, mine, everyones))
            self._count(user, size)
            return size

    def adjust(self, user: str, size: int) -> None:
        """Count `size` more bytes against `user` whatever the limits. It may be negative."""
        with self._lock:
            self._count(user, size)

    def drop(self, user: str, size: int) -> None:
        """Count `size` fewer bytes against `user`, from the next time that the count is read.

        It takes no lock, because a finaliser calls it and may run while the lock is held.
        """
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
    """The memory that one thing has reserved in a `Budget`, such as a request or a conversation.

    It starts empty. Its bytes go back to the budget when it is released or garbage collected.

    Args:
        budget: The budget to reserve in.
        user: The user whom the bytes count against.
    """

    __slots__ = ("_budget", "_user", "size")

    def __init__(self, budget: Budget, user: str) -> None:
        self.size = 0
        """The bytes that are reserved."""
        self._budget = budget
        self._user = user

    def resize(self, size: int, overdraft: bool = False) -> None:
        """Change the reservation to `size` bytes.

        Args:
            size: The new total.
            overdraft: Lets the user go a quarter past the limit.

        Raises:
            LimitExceeded: The growth does not fit, and the reservation is unchanged.
        """
        if size > self.size:
            self._budget.take(self._user, size - self.size, overdraft)
            self.size = size
        else:
            self.force(size)

    def stretch(self, size: int, window: bool = False) -> int:
        """Change the reservation to as many of `size` bytes as can be spared, and return how many.

        This is for a cache, or with `window` for a transfer's window. See `Budget.take_spare`.
        """
        if size > self.size:
            size = self.size + self._budget.take_spare(self._user, size - self.size, window)
            self.size = size
        else:
            self.force(size)
        return size

    def force(self, size: int) -> None:
        """Change the reservation to `size` bytes whatever the limits, for memory already in use.

        If that puts the user over the limit, the user's next reservation is refused.
        """
        if size != self.size:
            self._budget.adjust(self._user, size - self.size)
            self.size = size

    def release(self) -> None:
        """Give all the reserved bytes back."""
        self.force(0)

    def __del__(self) -> None:
        # A machine that its owner drops unfinished must not count against the user for ever.
        if self.size:
            self._budget.drop(self._user, self.size)
