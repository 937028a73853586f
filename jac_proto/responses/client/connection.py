"""What a client's connection does on either transport: queue events, time silence, and end.

A connection carries one request at a time. An `EventReader` turns the reply into events, and puts
all but the last in the connection's queue. The invariant is that each request gets exactly one
last event, a `Finished` or a `Failed`, however the connection ends. Only `events()` gives that
one, so a driver may let its user pop tokens straight from the queue and still see every ending.
"""

from abc import ABC, abstractmethod
from collections import deque

from jac_proto._support.machine import Machine, Table
from jac_proto._support.redaction import Redactor
from jac_proto._transport.http.url import Url, parse_url
from jac_proto.errors import LocalProtocolError
from jac_proto.limits import Limits
from jac_proto.responses.client.operation import Operation
from jac_proto.responses.errors import ResponseCut, ResponseError
from jac_proto.responses.events import Event
from jac_proto.responses.stream import EventReader

AWAITING_REPLY = ("waiting", "reading")
"""The states in which a request has been sent and its last event has not come."""


class BaseConnection(Machine, ABC):
    """The part that `ResponsesConnection` and `ResponsesWebSocket` share."""

    def __init__(self, url: str | Url, now: float, table: Table[str], limits: Limits) -> None:
        self.url = parse_url(url) if isinstance(url, str) else url
        """The server. Connect to its `host` and `port`, with TLS if it is `secure`."""
        self.state = "idle"
        """One of `idle`, `waiting` for a reply, `reading` it, and `closed`.

        An HTTP connection is also `draining` between a reply's last event and the end of its body.
        """
        self.queue: deque[Event] = deque()
        """The unread events, apart from a reply's last. A caller may pop them from the left."""
        self.reader = EventReader(limits)
        """The reader of the latest reply."""
        self.held = False
        """Whether the caller has stopped reading, as it last told `hold`."""
        self.holds_conversation = False
        """Whether the server keeps the latest response only for as long as this connection lasts.

        That is so on a WebSocket, for a response that is not stored. It is never so over HTTP.
        """
        self._table = table
        self._limits = limits
        self._operation = Operation()
        self._heard_at = now
        self._queued_bytes = 0
        self._gave_last_event = False
        self._ending = False

    @property
    def finished(self) -> bool:
        """Whether the connection is over. Send what `data_to_send` still gives, then close."""
        return self.state == "closed"

    @abstractmethod
    def takes(self, operation: Operation) -> bool:
        """Return True if this connection can carry `operation`, once it is idle."""

    @abstractmethod
    def suits(self, operation: Operation) -> bool:
        """Return True if no other connection that takes `operation` could save it any work."""

    @abstractmethod
    def send_request(self, request: Operation, now: float) -> None:
        """Send an operation. The connection must be `idle`."""

    def events(self) -> list[Event]:
        """Return the events since the last call."""
        # A resumed stream takes its reader to another connection, and the later events are that
        # connection's to give.
        if self._gave_last_event:
            return []
        self._gave_last_event = self.reader.outcome is not None
        return self.reader.events()

    def run_jobs(self, now: float) -> None:
        """Do nothing, since no files move on this connection.

        The method is here so that a loop which calls `run_jobs(now)` can drive either protocol.
        """

    def hold(self, held: bool, now: float) -> None:
        """Say whether you have stopped reading from the socket.

        Args:
            held: True when you stop, and False when you start again. The time in between does not
                count as the server's silence.
            now: The current time.
        """
        if self.held and not held:
            self._heard_at = now
        self.held = held

    def apply_backpressure(self, now: float) -> bool:
        """Hold the connection while `event_queue_size` bytes of events are unread.

        Call this after giving input, and after taking events while `held` is set.

        Args:
            now: The current time.

        Returns:
            True if you should not read from the socket for now.
        """
        full = self._queued_bytes >= self._limits.event_queue_size and bool(self.queue)
        if full != self.held:
            self.hold(full, now)
        return full

    def end(self, now: float, reason: str | None = None, *, wait: bool = True) -> None:
        """End the connection, by default after the reply that is on its way.

        Args:
            now: The current time.
            reason: The message for the error of a request that is cut off.
            wait: If False, end at once. A request in progress then fails with `ResponseCut`.
        """
        if wait and self.state in AWAITING_REPLY:
            self._ending = True
        else:
            self._close(ResponseCut, reason or "the connection was closed")

    @abstractmethod
    def _close(self, kind: type[ResponseError], message: str, code: str | None = None) -> None:
        """Close the connection, and fail any request in progress with this error."""

    def _check_idle(self) -> None:
        if not self._table.after(self.state, "request"):
            raise LocalProtocolError(f"cannot send a request while the connection is {self.state}")

    def _expect_reply(self, operation: Operation, secrets: Redactor, now: float) -> None:
        """Prepare to read the reply to `operation`. Its errors will not show `secrets`."""
        self._operation, self._heard_at, self.queue = operation, now, deque(self.events())
        self._gave_last_event = False
        self.reader = operation.new_reader(self._limits)
        self.reader.start(self.queue, secrets)
        self._move("request")

    def _count_input(self, size: int, now: float) -> bool:
        """Count bytes of the reply before they are parsed. Return True if the queue has room."""
        self._heard_at = now
        self._queued_bytes = size = self._queued_bytes + size if self.queue else size
        return size < self._limits.event_queue_size

    def _silence_deadline(self) -> float | None:
        return None if self.held else self._heard_at + self._silence_limit()[1]

    def _close_for_silence(self) -> None:
        error = self._limits.exceeded(self._silence_limit()[0])
        self._close(ResponseCut, f"the server went silent: {error}", error.limit)

    def _silence_limit(self) -> tuple[str, float]:
        """Return the name and the value of the limit on how long the server may send nothing."""
        limits = self._limits
        if self._operation.streamed or limits.silence_timeout > limits.reply_timeout:
            return "silence_timeout", limits.silence_timeout
        return "reply_timeout", limits.reply_timeout

    def _move(self, trigger: str) -> None:
        self.state = self._table.after(self.state, trigger) or self.state
        if self._ending and trigger == "last event":
            self._close(ResponseCut, "")
