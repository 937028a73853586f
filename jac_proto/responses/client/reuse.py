"""Which of a client's open connections carries the next request.

Over HTTP any idle connection will do. A WebSocket is different, because the server remembers the
latest response of each one. If that response was not stored, the connection holds the only copy,
and another request on it would end that conversation. So a client leaves such connections alone
and opens more, until it has `MAX_CONVERSATIONS` of them.
"""

from collections.abc import Iterable, Sequence

from jac_proto.responses.client.connection import BaseConnection
from jac_proto.responses.client.operation import Operation

MAX_CONVERSATIONS = 32
# A request cannot use an idle connection of the other transport, or one that was opened with other
# headers. Once there are more of those than this, each new connection closes the oldest.
_MAX_UNFIT = 16


def choose_connection(
    operation: Operation, idle: Sequence[BaseConnection], busy: Iterable[BaseConnection]
) -> tuple[BaseConnection | None, BaseConnection | None]:
    """Choose among a client's connections. `idle` starts with the least recently used.

    Returns:
        The idle connection to use, or None to open one; and an idle connection to close, if any.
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
