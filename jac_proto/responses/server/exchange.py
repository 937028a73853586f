"""One HTTP request that takes work, from the first byte of its body to the last of its answer."""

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
"""Given a whole body, it answers, or returns the reply that will."""


class ResponseExchange(Exchange[ResponseReply]):
    """Reads a request whose key has been checked, and has `handler` act on it.

    `hold` pays for the request's memory until it has been answered.
    """

    def __init__(
        self, handler: Handler, headers: Headers, hold: Hold, limits: Limits, now: float
    ) -> None:
        super().__init__(now)
        self._handler = handler
        self._hold = hold
        self._limits = limits
        self._body: BytesIO | None = BytesIO()  # It becomes bytes without a copy.
        self._due = now + limits.body_timeout  # the body's end, or the next slice of work
        self._reading: Paced[ResponseReply | None] | None = None
        self._reply: ResponseReply | None = None
        self._work: ResponseReply | None = None
        fields = dict(headers)
        length = fields.get(b"content-length", b"")
        if fields.get(b"content-encoding", b"identity").lower() != b"identity":
            message = "the body must not be compressed"
            self._refuse(ModelError(message, status=415, code="unsupported_encoding"), now)
        elif length.isdigit():
            self._make_room(float(length), now)

    @property
    def pending(self) -> int:
        """About how many bytes wait to be taken."""
        reply = self._reply
        return self.answer.size + (reply.unwritten if reply and self.answer.status else 0)

    def receive_body(self, data: bytes | bytearray | memoryview, now: float) -> None:
        """Take a piece of the request's body."""
        if self._body is not None and self._make_room(self._body.tell() + len(data), now):
            self._body.write(data)

    def end_body(self, now: float, paced: bool = False) -> ResponseReply | None:
        """The request is whole. Returns the reply to run a model for, if there is one.

        If `paced`, a large request is read a slice at a time by `handle_timer`, and its reply
        comes from `take_work`.
        """
        if self._body is None:
            return None
        self._reading = Paced(self._handler(self._body.getvalue(), self.answer, self._hold, now))
        self._body = None
        self._read_on(now)
        while self._reading and not paced:
            self._read_on(now)
        return self.take_work()

    def take_work(self) -> ResponseReply | None:
        """The reply, once, when the request has been read."""
        work, self._work = self._work, None
        return work

    def abandon(self) -> None:
        """The client has left, so the model should stop."""
        self._body = self._reading = self._work = None
        self._hold.release()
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
            self._hold.release()
        return data

    def next_deadline(self) -> float | None:
        """When the body is overdue, there is more to read of it, or a stream needs a heartbeat."""
        if self._body is not None or self._reading:
            return self._due
        return self._reply.next_deadline() if self._reply else None

    def handle_timer(self, now: float) -> None:
        """Act on the deadlines that have passed. Harmless when early or repeated."""
        deadline = self.next_deadline()
        if deadline is None or now < deadline:
            return
        if self._reply:
            self._reply.heartbeat(now, needed=not self.answer.size)
        elif self._reading:
            self._read_on(now)
        else:
            self._refuse(over_limit(self._limits.exceeded("body_timeout"), 408), now)

    def _make_room(self, size: float, now: float) -> bool:
        if size > self._limits.max_body_size:
            self._refuse(over_limit(self._limits.exceeded("max_body_size"), 413), now)
        elif size > self._hold.size:
            try:
                self._hold.resize(int(size))
            except OverBudget as error:
                self._refuse(over_limit(error), now)
        return self._body is not None

    def _read_on(self, now: float) -> None:
        reading = self._reading
        assert reading
        reading.advance()
        self._due = self.answer.written_at = now
        if reading.refusal:
            self._refuse(reading.refusal, now)
        elif reading.done:
            self._reading = None
            self._reply = self._work = reading.result

    def _refuse(self, error: ModelError, now: float) -> None:
        self.abandon()
        self.answer.written_at = now
        self.answer.error(error.status or 400, str(error), error.code or "", error.param)
