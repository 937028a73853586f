"""WebSocket mode over bytes: a session with the upgrade, framing, pings and close around it.

WebSocket mode, a whole message at a time: requests in, events out, one response in flight.
"""

from collections import deque
from collections.abc import Callable, Collection

from jac_proto._support import jsontext
from jac_proto._support.budget import Hold, OverBudget
from jac_proto._support.machine import earliest
from jac_proto._transport.http.admission import check_path, choose_subprotocol
from jac_proto._transport.http.exchange import Headers
from jac_proto._transport.websocket import ServerWebSocket
from jac_proto._transport.websocket.connection import GOING_AWAY, NORMAL
from jac_proto.errors import ModelError
from jac_proto.limits import KIB
from jac_proto.responses.server.body import parse_body
from jac_proto.responses.server.fields import BadField, none_of, optional, required
from jac_proto.responses.server.reply import ResponseReply
from jac_proto.responses.server.request import ParsedRequest, Shared, find_previous, read_request
from jac_proto.responses.server.steps import Paced, Steps, over_limit
from jac_proto.responses.server.store import StoredResponse
from jac_proto.responses.server.writer import error_in_event
from jac_proto.wire import codes

_POLICY_VIOLATION = 1008
_CREATE = "response.create"
_TRANSPORT_FIELDS = ("type", "generate", "stream_options")


class _Messages:
    """The outlet that makes one message of each event."""

    def __init__(self) -> None:
        self.waiting: list[bytes] = []

    def event(self, name: bytes, *pieces: bytes) -> None:
        self.waiting.append(b"".join(pieces))

    def events(self, name: bytes, texts: list[bytes]) -> None:
        self.waiting += texts

    def end(self, *response: bytes) -> None: ...

    def refuse(self, error: ModelError, stream_id: str | None = None) -> None:
        detail = error_in_event(error)
        event = {"type": "error", "status": error.status or 500, "error": detail}
        # The openai package takes a numbered error for the end of a response. So the refusal of
        # another type of message, such as `response.steer`, has no number.
        if error.param != "type":
            event["sequence_number"] = 0
        if stream_id is not None:
            event["stream_id"] = stream_id
        if "headers" in detail:
            # The openai package has the headers inside the error, and Codex reads them beside it.
            event["headers"] = detail["headers"]
        self.waiting.append(jsontext.dumps(event))


class SocketSession:
    """Serves the WebSocket of `user`. Whoever drives it does the upgrade, framing and pings.

    Its events are replies to run a model for. Once `close_code` is set, send what
    `messages_to_send` still gives and close with that code.
    """

    def __init__(
        self,
        shared: Shared,
        user: str,
        headers: Headers,
        on_refusal: Callable[[str], object],
        now: float,
    ) -> None:
        self.close_code: int | None = None
        self._shared = shared
        self._limits = shared.limits
        self._user = user
        self._headers = headers
        self._on_refusal = on_refusal
        self._out = _Messages()
        self._events: list[ResponseReply] = []
        self._queue: deque[bytes | ModelError] = deque()
        self._reading: Paced[tuple[ParsedRequest, bool]] | None = None
        self._answering: tuple[ParsedRequest, ResponseReply] | None = None
        self._latest: StoredResponse | None = None
        self._continues_latest = False
        self._stream_id: str | None = None  # The client routes the request's refusal by this.
        self._draining = False
        self._now = now
        self._ends_at = now + shared.limits.websocket_lifetime
        self._queue_hold = Hold(shared.budget, user)
        self._request_hold = Hold(shared.budget, user)
        self._latest_hold = Hold(shared.budget, user)

    def events(self) -> list[ResponseReply]:
        """The replies that have come due since the last call."""
        events, self._events = self._events, []
        return events

    def receive_message(self, message: str | bytes | bytearray, now: float) -> None:
        """Take a request, which waits its turn. Never raises because of it."""
        if self.close_code:
            return
        if len(self._queue) >= self._limits.max_unread_replies:
            return self._close(_POLICY_VIOLATION)
        self._queue.append(self._admit(message))
        self.handle_timer(now)

    def receive_close(self, now: float) -> None:
        """The client has left, so the model should stop."""
        self._close(NORMAL)
        self._out.waiting = []

    def drain(self, now: float) -> None:
        """Finish the response in hand, if there is one, and then close."""
        self._draining = True
        self.handle_timer(now)

    def messages_to_send(self) -> list[bytes]:
        """The UTF-8 of each text message that waits. Hold the model back until they are sent."""
        if self._answering and self._answering[1].unwritten:
            self._answering[1].flush()
        messages, self._out.waiting = self._out.waiting, []
        return messages

    def next_deadline(self) -> float | None:
        """When `handle_timer` is next needed. A time that has passed means at once."""
        if self._answering:
            reply = self._answering[1]
            if not reply.active:
                return self._now
            return None if self._out.waiting else reply.next_deadline()
        if self.close_code:
            return None
        if self._reading or self._draining or (self._queue and not self._out.waiting):
            return self._now
        return self._ends_at

    def handle_timer(self, now: float) -> None:
        """Go on to the next request if it is due. Harmless when early or repeated."""
        self._now = now
        if self._answering and not self._answering[1].active:
            self._end_request(self._answering[0])
        if self._answering and (due := self.next_deadline()) is not None and now >= due:
            self._answering[1].heartbeat(now)
        if self._answering or self.close_code:
            return
        if self._reading:
            self._read_on(self._reading, now)
        elif self._draining:
            self._close(GOING_AWAY)
        elif now >= self._ends_at:
            message = f"open a new connection: {self._limits.exceeded('websocket_lifetime')}"
            self._refuse(ModelError(message, code="websocket_connection_limit_reached"))
            self._close(NORMAL)
        elif self._queue and not self._out.waiting:  # A client that does not read gets no more.
            self._reading = Paced(self._read(now))
            self._read_on(self._reading, now)

    def _admit(self, message: str | bytes | bytearray) -> bytes | ModelError:
        """What stands in the queue for `message`. Even a refusal waits its turn."""
        if not isinstance(message, str):
            return ModelError("a request must be a text message", code="invalid_json")
        data = jsontext.utf8(message)
        if len(data) > self._limits.max_message_size:
            return over_limit(self._limits.exceeded("max_message_size"), 413)
        size = self._queue_hold.size + len(data)
        if size > self._limits.max_body_size:
            return over_limit(self._limits.exceeded("max_body_size"), 413)
        try:
            self._queue_hold.resize(size)
        except OverBudget as error:
            return over_limit(error)
        return data

    def _read(self, now: float) -> Steps[tuple[ParsedRequest, bool]]:
        """The next request, and whether a model is to run for it."""
        data = self._queue.popleft()
        if isinstance(data, ModelError):
            raise data
        self._queue_hold.resize(self._queue_hold.size - len(data))
        yield len(data)  # Receiving it was a step of its own.
        body = yield from parse_body(data, self._request_hold, self._limits)
        self._stream_id = optional(body, "stream_id", str)
        latest = self._latest
        self._continues_latest = bool(latest and body.get("previous_response_id") == latest.id)
        if required(body, "type", str) != _CREATE:
            raise none_of("type", [_CREATE])
        if self._stream_id is not None:
            raise BadField("stream_id", "is not supported by this server", "unsupported_parameter")
        generate = optional(body, "generate", bool) is not False
        for name in _TRANSPORT_FIELDS:
            body.pop(name, None)
        shared, user, hold = self._shared, self._user, self._request_hold
        parent = latest if self._continues_latest else find_previous(body, user, shared, now)
        parsed = yield from read_request(
            body, parent, user, self._headers, shared, hold, now, may_be_empty=not generate
        )
        parsed.stream = parsed.websocket = True
        return parsed, generate

    def _read_on(self, reading: Paced[tuple[ParsedRequest, bool]], now: float) -> None:
        reading.advance()
        if reading.refusal:
            self._refuse(reading.refusal)
            self._end_request(None)
        elif reading.result:
            parsed, generate = reading.result
            if not generate:  # The model will meet any objection when this response is continued.
                parsed.source.objects = False
            reply = ResponseReply(parsed, self._out, now)
            self._reading, self._answering = None, (parsed, reply)
            if generate:
                self._events.append(reply)
            else:
                reply.finish(now)

    def _end_request(self, parsed: ParsedRequest | None) -> None:
        if parsed and parsed.record:
            # A stored response is found as on any connection, and so obeys DELETE.
            self._remember(None if parsed.stored else parsed.record)
        elif self._continues_latest:
            self._remember(None)
        self._reading = self._answering = self._stream_id = None
        self._continues_latest = False
        self._request_hold.release()

    def _remember(self, latest: StoredResponse | None) -> None:
        size = latest.conversation_size if latest else 0
        if size > self._limits.max_stored_size or self._latest_hold.stretch(size) < size:
            latest = None
            self._latest_hold.release()
        self._latest = latest

    def _refuse(self, error: ModelError) -> None:
        error.status = error.status or 400
        self._out.refuse(error, self._stream_id)
        self._on_refusal(error.code or "")

    def _close(self, code: int) -> None:
        self.close_code = self.close_code or code
        if self._answering:
            self._answering[1].abandon()
        self._end_request(None)
        self._remember(None)
        self._queue.clear()
        self._queue_hold.release()


SUBPROTOCOL = "responses"
"""None is needed. A page offers this one beside its key, since a browser wants one chosen."""


def is_responses_path(path: str) -> bool:
    """Whether an upgrade at `path` asks for WebSocket mode. Any prefix works."""
    return path.rstrip("/").endswith("/responses")


def subprotocol_for(path: str, offered: Collection[str]) -> str | None:
    """What to answer an upgrade with, for WebSocket mode or else JAC. Raises HandshakeError."""
    if is_responses_path(path):
        return choose_subprotocol(offered, SUBPROTOCOL, optional=True)
    check_path(path, codes.PATH)
    return choose_subprotocol(offered, codes.SUBPROTOCOL)


class SocketServer:
    """The byte-level machine for one client. Its events are replies to run a model for."""

    def __init__(self, socket: ServerWebSocket, session: SocketSession) -> None:
        self._socket = socket
        self._session = session

    @property
    def finished(self) -> bool:
        """Nothing more will be read. Send what `data_to_send` still gives, then close."""
        return self._socket.closed

    def events(self) -> list[ResponseReply]:
        """The replies that have come due since the last call."""
        return self._session.events()

    def receive_data(self, data: bytes | memoryview, now: float) -> None:
        """Take bytes from the client. Never raises because of them, and keeps no reference."""
        for message in self._socket.receive_data(data, now):
            self._session.receive_message(message, now)
        self._socket.digested()
        self._follow(now)

    def receive_eof(self, now: float) -> None:
        """The transport has ended."""
        self._socket.receive_eof(now)
        self._follow(now)

    def drain(self, now: float) -> None:
        """Finish the response in hand, if there is one, and then close."""
        self._session.drain(now)
        self._follow(now)

    def data_to_send(self, max_bytes: int = 256 * KIB) -> bytes | bytearray:
        """The next bytes for the client."""
        socket = self._socket
        if not socket.pending:
            if not (messages := self._session.messages_to_send()):
                return b""
            socket.send_texts(messages)
        return socket.data_to_send(max_bytes)

    def next_deadline(self) -> float | None:
        """When `handle_timer` is next needed."""
        return earliest(self._session.next_deadline(), self._socket.next_deadline())

    def handle_timer(self, now: float) -> None:
        """Act on the deadlines that have passed. Harmless when early or repeated."""
        self._socket.handle_timer(now)
        self._session.handle_timer(now)
        self._follow(now)

    def _follow(self, now: float) -> None:
        """When either half has closed, close the other."""
        socket, session = self._socket, self._session
        if socket.closed:
            session.receive_close(now)
        elif session.close_code:
            socket.send_texts(session.messages_to_send())
            socket.close(session.close_code, "", now)
