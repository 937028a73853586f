"""One HTTP request that has a body to read or a model to run.

The exchange collects the body, parses it in slices, hands out the reply, and gives the answer's
bytes as the model writes them. The request counts against its user's budget until the last of those
bytes has been taken, or the client has left.
"""

from collections.abc import Callable
from io import BytesIO
from typing import TypeAlias

from jac_proto._support.budget import Hold, OverBudget
from jac_proto._transport.http.exchange import Answer, Exchange, Headers
from jac_proto.errors import ModelError
from jac_proto.limits import Limits
from jac_proto.responses.server.reply import ResponseReply
from jac_proto.responses.server.steps import Paced, Steps, over_limit

Handler: TypeAlias = Callable[[bytes, Answer, Hold, float], Steps[ResponseReply | None]]
"""Takes a whole body. It writes the answer itself, or returns the reply that will."""


class ResponseExchange(Exchange[ResponseReply]):
    """Reads a request whose key has been checked, and has `handler` act on it.

    `reservation` covers the request's memory until it has been answered. `Exchange` documents the
    methods.
    """

    def __init__(
        self, handler: Handler, headers: Headers, reservation: Hold, limits: Limits, now: float
    ) -> None:
        super().__init__(now)
        self._handler = handler
        self._reservation = reservation
        self._limits = limits
        self._body: BytesIO | None = BytesIO()  # A BytesIO becomes bytes without a copy.
        # This is the deadline for the body, and later the time of the next slice of parsing.
        self._due = now + limits.body_timeout
        self._parsing: Paced[ResponseReply | None] | None = None
        self._reply: ResponseReply | None = None
        self._work: ResponseReply | None = None
        fields = dict(headers)
        length = fields.get(b"content-length", b"")
        if fields.get(b"content-encoding", b"identity").lower() != b"identity":
            message = "the body must not be compressed"
            self._refuse(ModelError(message, status=415, code="unsupported_encoding"), now)
        elif length.isdigit():
            self._reserve_body(float(length), now)

    @property
    def pending(self) -> int:
        """About how many bytes wait to be taken."""
        reply = self._reply
        return self.answer.size + (reply.unwritten if reply and self.answer.status else 0)

    def receive_body(self, data: bytes | bytearray | memoryview, now: float) -> None:
        """Take a piece of the request's body."""
        if self._body is not None and self._reserve_body(self._body.tell() + len(data), now):
            self._body.write(data)

    def end_body(self, now: float, paced: bool = False) -> ResponseReply | None:
        """Parse the request, and return the reply to run a model for if it is ready."""
        if self._body is None:
            return None
        self._parsing = Paced(
            self._handler(self._body.getvalue(), self.answer, self._reservation, now)
        )
        self._body = None
        self._parse_more(now)
        while self._parsing and not paced:
            self._parse_more(now)
        return self.take_work()

    def take_work(self) -> ResponseReply | None:
        """The reply, once, when the request has been read."""
        work, self._work = self._work, None
        return work

    def abandon(self) -> None:
        """The client has left, so the model should stop."""
        self._body = self._parsing = self._work = None
        self._reservation.release()
        if self._reply:
            self._reply.abandon()

    def take(self, max_bytes: int) -> bytes:
        """The next bytes of the answer's body. Empty when there are none yet."""
        if reply := self._reply:
            if reply.unwritten:
                reply.flush()
            self.answer.written_at = reply.written_at
        data = self.answer.take(max_bytes) if self.answer.size else b""
        if self.answer.ended and not self.answer.size:
            self._reservation.release()
        return data

    def next_deadline(self) -> float | None:
        """Return when the body is overdue, parsing goes on, or a stream needs a heartbeat."""
        if self._body is not None or self._parsing:
            return self._due
        return self._reply.next_deadline() if self._reply else None

    def handle_timer(self, now: float) -> None:
        """Act on the deadlines that have passed. Harmless when early or repeated."""
        deadline = self.next_deadline()
        if deadline is None or now < deadline:
            return
        if self._reply:
            self._reply.heartbeat(now, needed=not self.answer.size)
        elif self._parsing:
            self._parse_more(now)
        else:
            self._refuse(over_limit(self._limits.exceeded("body_timeout"), 408), now)

    def _reserve_body(self, size: float, now: float) -> bool:
        """Reserve `size` bytes for the body. If they do not fit, refuse and return False."""
        if size > self._limits.max_body_size:
            self._refuse(over_limit(self._limits.exceeded("max_body_size"), 413), now)
        elif size > self._reservation.size:
            try:
                self._reservation.resize(int(size))
            except OverBudget as error:
                self._refuse(over_limit(error), now)
        return self._body is not None

    def _parse_more(self, now: float) -> None:
        parsing = self._parsing
        assert parsing
        parsing.advance()
        self._due = self.answer.written_at = now
        if parsing.refusal:
            self._refuse(parsing.refusal, now)
        elif parsing.done:
            self._parsing = None
            self._reply = self._work = parsing.result

    def _refuse(self, error: ModelError, now: float) -> None:
        self.abandon()
        self.answer.written_at = now
        self.answer.error(error.status or 400, str(error), error.code or "", error.param)
