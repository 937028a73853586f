"""Counts a session's messages and keeps the unconfirmed ones, so that a lost link loses none.

Once a resumable session is ready, each side counts the messages that it receives, and reports that
count from time to time in a `session.ack`. It keeps each message that it has sent until the peer's
count covers it. On a new connection the two sides exchange their counts, and each sends the rest
again. XMPP's stream management (XEP-0198) works in the same way.

Messages carry no numbers. The invariant is that `kept[0]` is message number `confirmed + 1`, that
the outbox follows `kept`, and that the peer has had a prefix of that sequence. The messages in
`UNCOUNTED` stand outside it, because each is stale after a drop, or can be read from its file
again.
"""

from collections.abc import Callable, Iterable

from jac_proto.limits import KIB, MIB
from jac_proto.session.mailbox import EVENT_SIZE
from jac_proto.wire.codec import encode
from jac_proto.wire.messages import FileAck, FileData, SessionAck

UNCOUNTED = frozenset({SessionAck, FileData, FileAck})
ACK_SIZE = 128 * KIB
"""An ack goes out at once after about this much has arrived."""

_ACK_DELAY = 1.0  # Seconds within which any message but a chunk is confirmed.
# This is more than four times `ACK_SIZE`, since the receiver counts characters and not bytes.
_FULL_SIZE = 1 * MIB
_MESSAGE_SIZE = 64  # Roughly the bytes that a kept message takes in addition to its JSON.


class Delivery:
    """One side's counts. It keeps and confirms nothing until `start` has made it `enabled`."""

    __slots__ = (
        "_ack_due",
        "_ahead",
        "_measured",
        "_sent",
        "_size",
        "ack_at",
        "confirmed",
        "enabled",
        "full",
        "kept",
        "received",
        "suspended",
        "unacknowledged",
        "unusual",
    )

    def __init__(self) -> None:
        self.enabled = False
        self.suspended = False
        """True from the loss of a connection until the peer has answered on a new one."""
        self.received = 0
        """How many of the peer's messages have arrived."""
        self.unacknowledged = 0
        """Roughly the bytes that have arrived since our last ack."""
        self.ack_at: float | None = None
        """When an ack is due, if one is."""
        self.confirmed = 0
        """How many of our messages the peer is known to have."""
        self.kept: list[bytes] = []
        self.full = False
        """Whether the last `measure` found so much unconfirmed that the producers should wait."""
        self.unusual = False
        """While this is False, adding the output to `kept` does all that `take` would."""
        self._ahead: tuple[bytes, ...] = ()
        self._ack_due = False
        self._sent = 0  # While suspended, this many messages had been handed to a connection.
        self._size = self._measured = 0  # The size of `kept[:_measured]`.

    # Receiving

    def count(self, size: int, is_chunk: bool, now: float) -> None:
        """Count a message of `size` characters that has arrived.

        A client's fast path counts chunks by itself. It must come to the same result, since a
        replay may take the other path.
        """
        self.received += 1
        self.unacknowledged += size + EVENT_SIZE
        if self.ack_at is None and self.enabled and not is_chunk:
            self.ack_at = now + _ACK_DELAY

    def acknowledge(self) -> None:
        """Have the next output confirm all that has arrived."""
        if self.enabled and self.unacknowledged:
            self._ack_due = self.unusual = True
        self.unacknowledged, self.ack_at = 0, None

    # Sending

    def start(self, opening: Iterable[bytes], enabled: bool) -> None:
        """Count from zero, after the uncounted `opening` messages."""
        self.enabled, self.received, self.confirmed, self._sent = enabled, 0, 0, 0
        self.send_ahead(opening)

    def send_ahead(self, texts: Iterable[bytes]) -> None:
        """Queue uncounted messages, which go out first and even while suspended."""
        self._ahead += tuple(texts)
        self.unusual = True

    def take(self, outbox: list[bytes]) -> list[bytes]:
        """Keep the messages of `outbox`, and return all that may be sent now."""
        texts, self._ahead, self.unusual = list(self._ahead), (), self.suspended
        if self.enabled or self.suspended:
            self.kept += outbox
        if self.suspended:
            return texts
        if self._ack_due:
            self._ack_due, self.unacknowledged, self.ack_at = False, 0, None
            texts.append(encode(SessionAck(self.received)))
        return texts + outbox

    def confirm(self, received: int) -> bool:
        """Forget what the peer has `received`. Return False if that count is impossible."""
        sent = self._sent if self.suspended else self.confirmed + len(self.kept)
        if not self.confirmed <= received <= sent:
            return False
        self.measure()
        done = received - self.confirmed
        self._size -= sum(map(len, self.kept[:done]))
        del self.kept[:done]
        self.confirmed, self._measured = received, len(self.kept)
        self.measure()  # `full` must follow, since a client measures at no other time.
        return True

    def measure(self) -> int:
        """Return the memory of the kept messages, and bring `full` up to date.

        Sizes are added up here and not when a message is kept, so that a token costs one append.
        """
        if self._measured < len(self.kept):
            self._size += sum(map(len, self.kept[self._measured :]))
            self._measured = len(self.kept)
        size = self._size + _MESSAGE_SIZE * self._measured
        self.full = size >= _FULL_SIZE
        return size

    # Between connections

    def suspend(self) -> None:
        """Hold back all output, since the connection is gone."""
        if not self.suspended:
            self._sent = self.confirmed + len(self.kept)
        self.suspended = self.unusual = True
        self._ahead, self._ack_due, self.unacknowledged, self.ack_at = (), False, 0, None

    def resume(self) -> list[bytes]:
        """End the suspension, and return the messages to put back at the head of the outbox."""
        self.suspended = False
        return self.release()

    def keep_only(self, wanted: Callable[[bytes], bool]) -> None:
        """Drop what has been sent, and what is not `wanted`, since a new session will follow."""
        unsent = self.release()[self._sent - self.confirmed :]
        self.kept, self._sent = list(filter(wanted, unsent)), self.confirmed

    def release(self) -> list[bytes]:
        """Return the kept messages, and keep them no longer."""
        kept, self.kept, self._size, self._measured, self.full = self.kept, [], 0, 0, False
        return kept
