"""What a client's connection holds for its caller, on either transport."""

from collections import deque

from jac_proto._support.redaction import Redactor
from jac_proto.limits import Limits
from jac_proto.responses.client.operation import Operation
from jac_proto.responses.events import Event
from jac_proto.responses.stream import EventReader


class Inbox:
    """The current operation, its reader, the events that wait, and the server's silence."""

    def __init__(self, limits: Limits) -> None:
        self.events: deque[Event] = deque()
        """A caller may take events from the left. A reply's last comes only from `take`."""
        self.operation = Operation()
        self.reader = EventReader(limits)
        self.heard_at = 0.0
        self.held = False
        self._limits = limits
        self._size = 0
        self._taken_last = False

    @property
    def full(self) -> bool:
        """Whether so many events wait that the caller should stop reading until it takes them."""
        return self._size >= self._limits.event_queue_size and bool(self.events)

    def expect(self, operation: Operation, secrets: Redactor, now: float) -> None:
        """Prepare for the reply to a request. Its errors will not show `secrets`."""
        self.operation, self.heard_at, self.events = operation, now, deque(self.take())
        self._taken_last = False
        self.reader = operation.new_reader(self._limits)
        self.reader.start(self.events, secrets)

    def count(self, size: int, now: float) -> bool:
        """Note bytes of the reply, before they are read. True if there is room for more."""
        self.heard_at = now
        self._size = size = self._size + size if self.events else size
        return size < self._limits.event_queue_size

    def take(self) -> list[Event]:
        """The events that wait."""
        # The reader of a resumed stream goes on to another connection, and its events with it.
        if self._taken_last:
            return []
        self._taken_last = self.reader.outcome is not None
        return self.reader.events()

    def hold(self, held: bool, now: float) -> None:
        """Note that the caller has stopped or resumed reading. Our pause is not their silence."""
        if self.held and not held:
            self.heard_at = now
        self.held = held

    def silent_at(self) -> float | None:
        """When the server will have been silent for too long."""
        seconds: float = getattr(self._limits, self.operation.silence_limit(self._limits))
        return None if self.held else self.heard_at + seconds

    def silence(self) -> tuple[str, str]:
        """The message and the code of a failure at `silent_at`."""
        error = self._limits.exceeded(self.operation.silence_limit(self._limits))
        return f"the server went silent: {error}", error.limit
