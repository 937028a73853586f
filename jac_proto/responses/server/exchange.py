"""One `POST /v1/responses`, from the first byte of its body to the last of its answer."""

from jac_proto.errors import LimitExceeded
from jac_proto.http.exchange import Exchange, Headers
from jac_proto.responses.server.fields import Refusal
from jac_proto.responses.server.reply import ResponseReply
from jac_proto.responses.server.request import parse_body, read_request
from jac_proto.responses.server.shared import Shared


class ResponseExchange(Exchange[ResponseReply]):
    """Reads the request of `user`, whose key has been checked, and asks for a model's reply."""

    def __init__(self, site: Shared, user: str, headers: Headers, now: float) -> None:
        super().__init__(now)
        self._site = site
        self._user = user
        self._body: bytearray | None = bytearray()
        self._body_deadline = now + site.limits.body_timeout
        self._reply: ResponseReply | None = None
        fields = dict(headers)
        length = fields.get(b"content-length", b"")
        if fields.get(b"content-encoding", b"identity").lower() != b"identity":
            self._refuse(415, "the body must not be compressed", "unsupported_encoding", now)
        elif length.isdigit() and float(length) > site.limits.max_body_size:
            self._exceed(413, "max_body_size", now)

    @property
    def pending(self) -> int:
        """About how many bytes wait to be taken."""
        reply = self._reply
        return self.answer.size + (reply.unwritten if reply and self.answer.status else 0)

    def receive_body(self, data: bytes | bytearray, now: float) -> None:
        """Take a piece of the request's body."""
        if self._body is None:
            return
        if len(self._body) + len(data) > self._site.limits.max_body_size:
            self._exceed(413, "max_body_size", now)
        else:
            self._body += data

    def end_body(self, now: float) -> ResponseReply | None:
        """The request is whole. Returns the reply to run a model for, unless it is refused."""
        if self._body is None:
            return None
        data, self._body = bytes(self._body), None
        try:
            body = parse_body(data, self._site.limits)
            del data  # It can be large, and the reply is about to encode parts of it again.
            order = read_request(body, self._user, self._site, now)
        except LimitExceeded as error:
            self._exceed(400, error.limit, now)
        except ValueError as error:
            self._refuse(400, f"the body must be a JSON object: {error}", "invalid_json", now)
        except Refusal as refusal:
            self._refuse(400, str(refusal), refusal.code, now, refusal.param)
        else:
            self.answer.written_at = now
            self._reply = ResponseReply(self._site, order, self.answer)
        return self._reply

    def abandon(self) -> None:
        """The client has left, so the model should stop."""
        self._body = None
        if self._reply:
            self._reply.abandon()

    def take(self, max_bytes: int) -> bytes:
        """The next bytes of the answer's body. Empty when there are none yet."""
        if self._reply and self._reply.unwritten:
            self._reply.flush()
        return self.answer.take(max_bytes) if self.answer.size else b""

    def next_deadline(self) -> float | None:
        """When the body is overdue, or a silent stream needs a heartbeat."""
        if self._body is not None:
            return self._body_deadline
        if self._reply and self._reply.active and self.answer.status:
            return self.answer.written_at + self._site.limits.ping_interval
        return None

    def handle_timer(self, now: float) -> None:
        """Act on the deadlines that have passed. Harmless when early or repeated."""
        deadline = self.next_deadline()
        if deadline is None or now < deadline:
            return
        if self._reply:
            self._reply.heartbeat(now)
        else:
            self._exceed(408, "body_timeout", now)

    def _exceed(self, status: int, limit: str, now: float) -> None:
        self._refuse(status, str(self._site.limits.exceeded(limit)), limit, now)

    def _refuse(
        self, status: int, message: str, code: str, now: float, param: str | None = None
    ) -> None:
        self._body = None
        self.answer.written_at = now
        self.answer.error(status, message, code, param)
