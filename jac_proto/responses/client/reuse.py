"""Which of a client's open connections carries the next request.

Over HTTP any idle connection will do. A WebSocket is different, because the server remembers the
latest response of each one. If that response was not stored, the connection holds the only copy,
and another request on it would end that conversation. So a client leaves such connections alone
and opens more, until it has `MAX_CONVERSATIONS` of them.
"""

from collections.abc import Iterable, Sequence
from typing import Protocol, TypeVar

from jac_proto.responses.client.operation import Operation

MAX_CONVERSATIONS = 32
# With more idle connections than this that a request cannot use, one is closed as another opens.
_MAX_UNFIT = 16


class Reusable(Protocol):
    """What the choice depends on. A `ResponsesConnection` or a `ResponsesWebSocket` has it."""

    holds_conversation: bool
    """Its latest response is not stored, so only this connection can continue it."""

    def takes(self, operation: Operation) -> bool:
        """Whether it can carry `operation` at all."""

    def suits(self, operation: Operation) -> bool:
        """Whether it holds just what `operation` continues, which may be nothing."""


C = TypeVar("C", bound=Reusable)


def choose(operation: Operation, idle: Sequence[C], busy: Iterable[C]) -> tuple[C | None, C | None]:
    """The idle connection to use, or None to open one; and an idle connection to close, if any.

    `idle` starts with the least recently used.
    """
    fit = [each for each in idle if each.takes(operation)]
    for connection in reversed(fit):
        if connection.suits(operation):
            return connection, None
    for connection in fit:
        if not connection.holds_conversation:
            return connection, None
    holders = [each for each in idle if each.holds_conversation]
    conversations = len(holders) + sum(each.holds_conversation for each in busy)
    if operation.websocket and holders and conversations >= MAX_CONVERSATIONS:
        oldest = holders[0]
        return (oldest, None) if oldest.takes(operation) else (None, oldest)
    unfit = [each for each in idle if not each.holds_conversation]
    return None, unfit[0] if len(unfit) > _MAX_UNFIT else None
