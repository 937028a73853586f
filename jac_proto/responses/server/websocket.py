"""The Responses API's WebSocket mode, in which one connection carries many requests.

`SocketSession` takes whole messages. `SocketServer` puts the upgrade, framing, pings and close
around one, for a bare socket.

Nothing in an event says which request it answers. So the invariant is that requests are answered
one at a time and in order, and even a refusal waits its turn. The connection also remembers its
latest response, so that a client can continue one that was not stored.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection

from jac_proto._support import jsontext
from jac_proto._support.budget import Hold, OverBudget
from jac_proto._support.machine import earliest
from jac_proto._support.request_ids import (
    LABELS,
    REQUEST_ID,
    TRACEPARENT,
    RequestIds,
    valid_request_id,
    valid_traceparent,
)
from jac_proto._transport.http.admission import check_path, choose_subprotocol
from jac_proto._transport.http.exchange import Headers
from jac_proto._transport.websocket import ServerWebSocket
from jac_proto._transport.websocket.connection import GOING_AWAY, NORMAL
from jac_proto._transport.websocket.frames import POLICY_VIOLATION
from jac_proto.errors import ModelError
from jac_proto.limits import KIB
from jac_proto.responses.response import JSONObject, member
from jac_proto.responses.server.body import parse_body
from jac_proto.responses.server.fields import BadField, none_of, optional, required
from jac_proto.responses.server.framing import error_in_event
from jac_proto.responses.server.reply import ResponseReply
from jac_proto.responses.server.request import ParsedRequest, Shared, find_previous, read_request
from jac_proto.responses.server.steps import Paced, Steps, StoreJob, over_limit, shutting_down
from jac_proto.responses.server.store import StoredResponse
from jac_proto.wire import codes

SUBPROTOCOL = "responses"
"""An optional subprotocol. A page that offers its key as a subprotocol offers this one too.

A browser fails the connection unless the server chooses one of those offered.
"""
_CREATE = "response.create"
_TRANSPORT_FIELDS = ("type", "generate", "stream_options")


class SocketServer:
    """The machine for WebSocket mode over a bare socket. `Site.websocket` makes it.

    Feed it the socket's bytes, run a model for each of its `events`, send what `data_to_send`
    gives, and call `handle_timer` at `next_deadline()`. Each `now` is in seconds, on a clock that
    does not go back.
    """

    def __init__(self, socket: ServerWebSocket, session: SocketSession) -> None:
        self._socket = socket
        self._session = session

    @property
    def finished(self) -> bool:
        """True once nothing more will be read. Send what `data_to_send` still gives, then close."""
        return self._socket.closed

    def events(self) -> list[ResponseReply]:
        """Return the replies to run a model for, since the last call."""
        return self._session.events()

    def receive_data(self, data: bytes | memoryview, now: float) -> None:
        """Take bytes from the client. Bad ones close the WebSocket, and never raise.

        Args:
            data: The bytes. No reference to them is kept.
            now: The current time.
        """
        for message in self._socket.receive_data(data, now):
            self._session.receive_message(message, now)
        self._socket.digested()
        self._propagate_close(now)

    def receive_eof(self, now: float) -> None:
        """Say that the socket has ended. The current reply stops being active.

        Args:
            now: The current time.
        """
        self._socket.receive_eof(now)
        self._propagate_close(now)

    def drain(self, now: float) -> None:
        """Finish the current response, if there is one, and then close.

        Args:
            now: The current time.
        """
        self._session.drain(now)
        self._propagate_close(now)

    def shut_down(self, now: float) -> None:
        """Fail the current response, if there is one, and close with 1001.

        Args:
            now: The current time.
        """
        self._session.shut_down(now)
        self._propagate_close(now)

    def next_job(self) -> StoreJob | None:
        """Return a job to run, if one is due. Only a site that has a `database` gives any."""
        return self._session.next_job()

    def data_to_send(self, max_bytes: int = 256 * KIB) -> bytes | bytearray:
        """Return the next bytes for the client, which are empty if none wait.

        Args:
            max_bytes: The most to return.
        """
        socket = self._socket
        if not socket.pending:
            if not (messages := self._session.messages_to_send()):
                return b""
            socket.send_texts(messages)
        return socket.data_to_send(max_bytes)

    def next_deadline(self) -> float | None:
        """Return when `handle_timer` is next needed. A time that has passed means at once."""
        return earliest(self._session.next_deadline(), self._socket.next_deadline())

    def handle_timer(self, now: float) -> None:
        """Act on the deadlines that have passed by `now`. It is harmless when early or repeated."""
        self._socket.handle_timer(now)
        self._session.handle_timer(now)
        self._propagate_close(now)

    def _propagate_close(self, now: float) -> None:
        """Close the session if the WebSocket has closed, and the other way round."""
        socket, session = self._socket, self._session
        if socket.closed:
            session.receive_close(now, lost=socket.cause is not None)
        elif session.close_code:
            socket.send_texts(session.messages_to_send())
            socket.close(session.close_code, "", now)


class SocketSession:
    """The machine for WebSocket mode over whole messages. `Site.session` makes it.

    Your server does the upgrade, the framing and the pings. Feed this each message, run a model for
    each of its `events`, send what `messages_to_send` gives, and call `handle_timer` at
    `next_deadline()`. Each `now` is in seconds, on a clock that does not go back.
    """

    def __init__(
        self,
        shared: Shared,
        user: str,
        headers: Headers,
        on_refusal: Callable[[str, str | None], object],
        now: float,
    ) -> None:
        self.close_code: int | None = None
        """None until the session ends. Then send its last messages, and close with this code."""
        self._shared = shared
        self._limits = shared.limits
        self._user = user
        self._headers = headers
        self._on_refusal = on_refusal
        self._out = _MessageFramer()
        self._events: list[ResponseReply] = []
        self._queue: deque[bytes | ModelError] = deque()
        self._parsing: Paced[tuple[ParsedRequest, bool]] | None = None
        self._answering: tuple[ParsedRequest, ResponseReply] | None = None
        self._latest: StoredResponse | None = None
        self._continues_latest = False
        # A refusal repeats the request's `stream_id`, by which the client routes it.
        self._stream_id: str | None = None
        self._draining = False
        self._now = now
        self._ends_at = now + shared.limits.websocket_lifetime
        self._queue_reservation = Hold(shared.budget, user)
        self._request_reservation = Hold(shared.budget, user)
        self._latest_reservation = Hold(shared.budget, user)

    def events(self) -> list[ResponseReply]:
        """Return the replies to run a model for, since the last call."""
        events, self._events = self._events, []
        return events

    def receive_message(self, message: str | bytes | bytearray, now: float) -> None:
        """Take a request, which waits its turn. A bad one gets an error event, and never raises.

        Args:
            message: One whole WebSocket message, as `str` if it was a text message.
            now: The current time.
        """
        if self.close_code:
            return
        if len(self._queue) >= self._limits.max_unread_replies:
            return self._close(POLICY_VIOLATION)
        self._queue.append(self._queue_entry(message))
        self.handle_timer(now)

    def receive_close(self, now: float, *, lost: bool = True) -> None:
        """Say that the WebSocket has closed. The current reply stops being active.

        Args:
            now: The current time.
            lost: False if the client has closed it properly, which counts as a cancel.
        """
        if self._answering and not lost:
            self._answering[1].abandon("cancelled")
        self._close(NORMAL)
        self._out.waiting = []

    def drain(self, now: float) -> None:
        """Finish the current response, if there is one, and then close.

        Args:
            now: The current time.
        """
        self._draining = True
        self.handle_timer(now)

    def shut_down(self, now: float) -> None:
        """Fail the current response, if there is one, and close with 1001.

        Args:
            now: The current time.
        """
        if self._answering:
            self._answering[1].shut_down(now)
        elif self._parsing:
            self._refuse(shutting_down())
            self._end_request(None)
        self.drain(now)

    def next_job(self) -> StoreJob | None:
        """Return a job to run, if one is due. Only a site that has a `database` gives any."""
        waiting = self._answering[1] if self._answering else self._parsing
        return waiting.next_job() if waiting else None

    def messages_to_send(self) -> list[bytes]:
        """Return the UTF-8 of each text message that waits. Pause the model until they are sent."""
        if self._answering and self._answering[1].unwritten:
            self._answering[1].flush()
        messages, self._out.waiting = self._out.waiting, []
        return messages

    def next_deadline(self) -> float | None:
        """Return when `handle_timer` is next needed. A time that has passed means at once."""
        if self._answering:
            reply = self._answering[1]
            if reply.ended:
                return self._now
            return None if self._out.waiting and reply.active else reply.next_deadline()
        if self.close_code:
            return None
        if self._parsing:
            return self._parsing.next_deadline()
        if self._draining or (self._queue and not self._out.waiting):
            return self._now
        return self._ends_at

    def handle_timer(self, now: float) -> None:
        """Send a heartbeat or go on to the next request, if either is due by `now`.

        It is harmless when early or repeated.
        """
        self._now = now
        if self._answering and (due := self.next_deadline()) is not None and now >= due:
            self._answering[1].handle_timer(now)
        if self._answering and self._answering[1].ended:
            self._end_request(self._answering[0])
        if self._answering or self.close_code:
            return
        if self._parsing:
            self._parse_more(self._parsing, now)
        elif self._draining:
            self._close(GOING_AWAY)
        elif now >= self._ends_at:
            message = f"open a new connection: {self._limits.exceeded('websocket_lifetime')}"
            self._refuse(ModelError(message, code="websocket_connection_limit_reached"))
            self._close(NORMAL)
        # The next request waits until the client has taken the last answer.
        elif self._queue and not self._out.waiting:
            self._parsing = Paced(self._read(now), now)
            self._parse_more(self._parsing, now)

    def _queue_entry(self, message: str | bytes | bytearray) -> bytes | ModelError:
        """Return what to queue for `message`: its bytes, or the error that refuses it."""
        if not isinstance(message, str):
            return ModelError("a request must be a text message", code="invalid_json")
        data = jsontext.utf8(message)
        if len(data) > self._limits.max_message_size:
            return over_limit(self._limits.exceeded("max_message_size"), 413)
        size = self._queue_reservation.size + len(data)
        if size > self._limits.max_body_size:
            return over_limit(self._limits.exceeded("max_body_size"), 413)
        try:
            self._queue_reservation.resize(size)
        except OverBudget as error:
            return over_limit(error)
        return data

    def _read(self, now: float) -> Steps[tuple[ParsedRequest, bool]]:
        """Parse the next request. Return it, and whether a model is to run for it."""
        data, self._out.request_id = self._queue.popleft(), self._shared.new_id("req")
        if isinstance(data, ModelError):
            raise data
        self._queue_reservation.resize(self._queue_reservation.size - len(data))
        yield len(data)  # Receiving a large message was work too, so it counts towards this slice.
        body = yield from parse_body(data, self._request_reservation, self._limits)
        ids = self._take_ids(body)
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
        shared, user, reservation = self._shared, self._user, self._request_reservation
        parent = (
            latest
            if self._continues_latest
            else (yield from find_previous(body, user, shared, now))
        )
        parsed = yield from read_request(
            body,
            parent,
            user,
            self._headers,
            ids,
            shared,
            reservation,
            now,
            websocket=True,
            generate=generate,
        )
        return parsed, generate

    def _take_ids(self, body: JSONObject) -> RequestIds:
        """Return the request's ids, and remove them from `body`, since they stand for headers."""
        labels = member(body, "client_metadata", dict)
        given = {name: labels.pop(key) for name, key in LABELS.items() if key in labels}
        if given and not labels:
            del body["client_metadata"]
        out = self._out
        out.request_id = valid_request_id(given.get(REQUEST_ID)) or out.request_id
        return RequestIds(out.request_id, valid_traceparent(given.get(TRACEPARENT)))

    def _parse_more(self, parsing: Paced[tuple[ParsedRequest, bool]], now: float) -> None:
        parsing.advance(now)
        if parsing.refusal:
            self._refuse(parsing.refusal)
            self._end_request(None)
        elif parsing.result:
            parsed, generate = parsing.result
            reply = ResponseReply(parsed, self._out, now)
            self._parsing, self._answering = None, (parsed, reply)
            if generate:
                self._events.append(reply)
            else:
                reply.finish(now)

    def _end_request(self, parsed: ParsedRequest | None) -> None:
        if parsed and parsed.record:
            # Only an unstored response is remembered here. A stored one is looked up in the store,
            # so that DELETE affects it.
            self._remember(None if parsed.stored else parsed.record)
        elif self._continues_latest:
            self._remember(None)
        self._parsing = self._answering = self._stream_id = self._out.request_id = None
        self._continues_latest = False
        self._request_reservation.release()

    def _remember(self, latest: StoredResponse | None) -> None:
        size = latest.conversation_size if latest else 0
        if size > self._limits.max_stored_size or self._latest_reservation.stretch(size) < size:
            latest = None
            self._latest_reservation.release()
        self._latest = latest

    def _refuse(self, error: ModelError) -> None:
        error.status = error.status or 400
        self._out.refuse(error, self._stream_id)
        self._on_refusal(error.code or "", self._out.request_id)

    def _close(self, code: int) -> None:
        self.close_code = self.close_code or code
        if self._answering:
            self._answering[1].abandon()
        self._end_request(None)
        self._remember(None)
        self._queue.clear()
        self._queue_reservation.release()


def is_responses_path(path: str) -> bool:
    """Whether an upgrade at `path` asks for WebSocket mode. Any prefix works."""
    return path.rstrip("/").endswith("/responses")


def subprotocol_for(path: str, offered: Collection[str]) -> str | None:
    """Return the subprotocol for an upgrade, to WebSocket mode or JAC. Raises HandshakeError."""
    if is_responses_path(path):
        return choose_subprotocol(offered, SUBPROTOCOL, optional=True)
    check_path(path, codes.PATH)
    return choose_subprotocol(offered, codes.SUBPROTOCOL)


class _MessageFramer:
    """The `Framer` that makes one message of each event."""

    def __init__(self) -> None:
        self.waiting: list[bytes] = []
        self.request_id: str | None = None
        """The current request's id. Its first event has it in `headers`, as errors have theirs."""

    def event(self, name: bytes, *pieces: bytes) -> None:
        text = b"".join(pieces)
        if name == b"response.created":
            text = b'%b,"headers":%b}' % (text[:-1], jsontext.dumps({REQUEST_ID: self.request_id}))
        self.waiting.append(text)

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
        # The openai package has the headers inside the error, and Codex reads them beside it.
        ours = {REQUEST_ID: self.request_id} if self.request_id else {}
        if headers := member(detail, "headers", dict) | ours:
            event["headers"] = headers
        self.waiting.append(jsontext.dumps(event))
