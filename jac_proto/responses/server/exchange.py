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
from jac_proto.responses.server.framing import retry_headers
from jac_proto.responses.server.reply import ResponseReply
from jac_proto.responses.server.steps import Paced, Steps, StoreJob, over_limit, shutting_down

Start: TypeAlias = Callable[[ResponseReply], None]
Handler: TypeAlias = Callable[[bytes, Answer, Hold, Start, float], Steps[None]]
"""Takes a whole body. It writes the answer itself, or gives `Start` the reply that will."""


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
        self._body_due = now + limits.body_timeout
        self._steps: Steps[None] | None = None
        self._parsing: Paced[None] | None = None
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
        body, self._body = self._body.getvalue(), None
        self._steps = self._handler(body, self.answer, self._reservation, self._start, now)
        self._parsing = Paced(self._steps, now)
        self._parse_more(now)
        while self._parsing and not paced and self._parsing.next_deadline() <= now:
            self._parse_more(now)
        return self.take_work()

    def next_job(self) -> StoreJob | None:
        """A call of the database to run, if one is due."""
        waiting = self._parsing or self._reply
        return waiting.next_job() if waiting else None

    def shut_down(self, now: float) -> None:
        """End the request with a 503 or an error event, unless its answer is all but written.

        The stream of a background response that runs here gets that event from its run.
        """
        if self._reply:
            self._reply.shut_down(now)
        elif not (self.answer.ended or (self._parsing and self._parsing.ends_by_itself)):
            self._refuse(shutting_down(), now)

    def take_work(self) -> ResponseReply | None:
        """The reply, once, when the request has been read."""
        work, self._work = self._work, None
        return work

    def abandon(self) -> None:
        """The client has left, so the model should stop."""
        if self._steps:
            self._steps.close()
        self._body = self._steps = self._parsing = None
        if not (self._work and self._work.background):  # That has begun, and must still be run.
            self._work = None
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
        """Return when the body is overdue, or the handler or the reply goes on."""
        if self._body is not None:
            return self._body_due
        waiting = self._parsing or self._reply
        return waiting.next_deadline() if waiting else None

    def handle_timer(self, now: float) -> None:
        """Act on the deadlines that have passed. Harmless when early or repeated."""
        if self._reply:
            self._reply.handle_timer(now, heartbeats=not self.answer.size)
        elif self._parsing:
            self._parse_more(now)
        elif self._body is not None and now >= self._body_due:
            self._refuse(over_limit(self._limits.exceeded("body_timeout"), 408), now)

    def _start(self, reply: ResponseReply) -> None:
        # A background reply does not write this answer, and does not end with it.
        self._work, self._reply = reply, None if reply.background else reply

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
        parsing.advance(now)
        self.answer.written_at = now
        if parsing.refusal:
            self._refuse(parsing.refusal, now)
        elif parsing.done:
            self._steps = self._parsing = None

    def _refuse(self, error: ModelError, now: float) -> None:
        self.abandon()
        self.answer.written_at = now
        if self.answer.status:  # A background stream has begun. Its client will ask again.
            self.answer.ended = True
        else:
            headers = retry_headers(error)
            self.answer.error(
                error.status or 400, str(error), error.code or "", error.param, headers
            )
