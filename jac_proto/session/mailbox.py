"""A client's unread events, and the rule for when they stop it from reading its socket.

A turn with a `Mailbox` has its events queued there, so each turn can have a reader of its own.
`Backpressure` bounds these queues. When too much is unread, the client stops reading and TCP slows
the server. It cannot do that while a caller waits for something else from the server, such as the
end of an upload, because the awaited message may be behind the unread ones. It then reads on up to
a higher limit, at which the wait fails.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

from jac_proto.limits import Limits
from jac_proto.model import ToolCall, weigh
from jac_proto.tools.output import ToolRan
from jac_proto.transfer.transfer import FileProgress

EVENT_SIZE = 256  # Roughly the bytes that an event takes in addition to its JSON.


class Mailbox:
    """Takes one turn's events, in place of the session's `events()`. Give it to `send_message`."""

    __slots__ = ("_calls_to_answer", "events", "missed_call", "on_timeout", "size", "wanted")

    def __init__(self) -> None:
        self.events: deque[Any] = deque()
        """The unread events. Pop them from the left."""
        self.size = 0
        """Roughly the bytes that have come since `events` was last empty. See `recount`."""
        self.wanted = True
        """While this is False, new events are dropped. The turn's result still fills."""
        self.missed_call: ToolCall | None = None
        """A call that the turn's runner had left to the reader, and that was dropped unread."""
        self.on_timeout: Callable[[], None] | None = None
        """Called if the turn runs out of time, which it can do while it waits behind others."""
        self._calls_to_answer: list[ToolCall] = []

    def put(self, event: object) -> None:
        """Add an event, unless events are not `wanted`.

        Args:
            event: The event to add.
        """
        if self.wanted:
            self.size = (self.size if self.events else 0) + event_size(event)
            self.events.append(event)

    def put_call_to_answer(self, call: ToolCall) -> None:
        """Add a call that only the reader can answer, so that dropping it sets `missed_call`.

        Args:
            call: The call to add.
        """
        self._calls_to_answer.append(call)
        self.put(call)
        if not self.wanted:
            self.missed_call = self.missed_call or call

    def discard(self) -> None:
        """Drop the unread events and all later ones, because nobody will read on."""
        unread = (call for call in self._calls_to_answer if call in self.events)
        self.missed_call = self.missed_call or next(unread, None)
        self.wanted = False
        self.events.clear()

    def recount(self) -> int:
        """Make `size` that of the unread events alone, and return it.

        Popping an event does not lower `size`, so that a reader needs no lock.
        """
        self.size = sum(map(event_size, self.events.copy()))
        return self.size


class Backpressure:
    """Says when a client must stop reading, and keeps the events that belong to no turn."""

    def __init__(self, limits: Limits) -> None:
        self.session_mailbox = Mailbox()
        """File events, and messages that come outside a turn."""
        self.waiters = 0
        """How many callers are waiting for something from the server."""
        self._limits = limits
        self._counted: list[Mailbox] = []
        self._size_is_stale = False

    def put(self, event: object, has_reader: bool) -> None:
        """Add an event to `session_mailbox`.

        Many programs never read that mailbox, and it must not stall them. So while it has no
        reader it keeps only the newest `event_queue_size` bytes, and no progress reports.
        """
        mailbox = self.session_mailbox
        if has_reader:
            self._size_is_stale = True
            mailbox.put(event)
        elif not isinstance(event, FileProgress):
            mailbox.put(event)
            if self._size_is_stale:
                self._size_is_stale = False
                mailbox.recount()
            while mailbox.size > self._limits.event_queue_size and len(mailbox.events) > 1:
                mailbox.size -= event_size(mailbox.events.popleft())

    def reader_left(self) -> None:
        """Note that a reader of `session_mailbox` has gone. This needs no lock."""
        self._size_is_stale = True

    def should_pause(self, turn: Mailbox | None, has_reader: bool) -> bool:
        """Return True if the client must stop reading until its application has caught up.

        `turn` is the mailbox of the oldest turn that has not ended. `has_reader` says whether
        anyone reads `session_mailbox`, which counts only then.
        """
        self._counted = [self.session_mailbox] if has_reader else []
        if turn:
            self._counted.append(turn)
        return not self.waiters and self._unread() >= self._limits.event_queue_size

    def overflowing(self) -> bool:
        """Return True if the waiters must fail, since more than `max_event_queue_size` is unread.

        This looks at the mailboxes that `should_pause` last counted.
        """
        most = self._limits.max_event_queue_size
        return self._unread() > most and sum(map(Mailbox.recount, self._counted)) > most

    def _unread(self) -> int:
        """Return a cheap upper bound of the unread bytes."""
        return sum([mailbox.size for mailbox in self._counted if mailbox.events])


def event_size(event: object) -> int:
    """Return roughly the bytes of memory that an unread event takes."""
    if type(event) is ToolRan:
        return weigh(event.result) + EVENT_SIZE
    raw = getattr(event, "raw", None)  # A file event has no JSON, but it keeps its transfer alive.
    return len(raw) + EVENT_SIZE if raw else 4 * EVENT_SIZE
