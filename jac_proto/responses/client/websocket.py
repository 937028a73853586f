"""The client's end of the Responses API's WebSocket mode, from bytes to events.

Nothing in a message says which request it answers, and servers send messages late. Two rules keep
those from the next request.

A connection is used again only after a response that did not fail. Servers report one failure with
`error`, with `response.failed`, or with both in either order, and an `error` names no response. So
the connection closes after any failure, and after any message that no request awaits.

A message about an earlier response is dropped. The exception is `response.created`, which always
begins a new response, because some servers give every response the same id.
"""

import os
import re
from collections import deque
from collections.abc import Callable, Mapping

import msgspec

from jac_proto._support import jsontext
from jac_proto._support.machine import Table, earliest
from jac_proto._support.redaction import Redactor
from jac_proto._support.request_ids import LABELS
from jac_proto._transport.http.credentials import user_headers
from jac_proto._transport.http.url import Url
from jac_proto._transport.websocket import ClientWebSocket
from jac_proto._transport.websocket.connection import NORMAL
from jac_proto.errors import ConnectionLost, LocalProtocolError, SessionError
from jac_proto.limits import DEFAULT_LIMITS, MIB, Limits
from jac_proto.responses.client.connection import AWAITING_REPLY, BaseConnection
from jac_proto.responses.client.operation import Operation
from jac_proto.responses.errors import (
    BadResponse,
    ResponseCut,
    ResponseError,
    ResponseFailed,
    ResponseRefused,
    event_headers,
)
from jac_proto.responses.events import Finished
from jac_proto.responses.request import is_stored
from jac_proto.responses.response import member, whole_number
from jac_proto.responses.stream import NOT_FOUND, TOO_OLD, header_dict

_STATES = Table(
    "Responses client over WebSocket",
    {
        ("idle", "request"): "waiting",
        ("waiting", "first event"): "reading",
        ("waiting", "last event"): "idle",
        ("reading", "last event"): "idle",
        **{(state, "close"): "closed" for state in ("idle", "waiting", "reading")},
    },
)
_NO_MODE = " (the URL may be wrong, or the server may have no WebSocket mode)"
# These close codes blame what we sent (RFC 6455 section 7.4.1), so asking again is of no use.
_OUR_FAULT = (1003, 1007, 1008, 1009)
_REMEMBERED = 256  # How many of a connection's earlier responses are recognised.
_may_name_a_response = re.compile(rb'"response(?:_id)?"').search


class _Named(msgspec.Struct):
    id: str | None = None


class _Subject(msgspec.Struct):
    """What a message is about. Decoding only this is much quicker than parsing the message."""

    response: _Named | None = None
    response_id: str | None = None


_decode_subject = msgspec.json.Decoder(_Subject).decode


class ResponsesWebSocket(BaseConnection):
    """A connection in the Responses API's WebSocket mode, which carries one request at a time.

    Drive it as you would a `ClientConnection`, and give it operations that were made with
    `websocket=True`. A request may be sent at once, and waits here for the upgrade. The events of
    each request end in exactly one `Finished` or `Failed`.

    Args:
        url: The server's base URL or endpoint, starting with `http`, `https`, `ws` or `wss`.
        now: The current time in seconds, on any clock that does not go back.
        api_key: Sent as a bearer key.
        headers: Sent with the upgrade. Like the key, they are kept out of errors. `x-request-id`
            and `traceparent` are not sent, since each operation carries its own.
        allow_cleartext: Also send the key and headers without TLS to a host that is not loopback.
        limits: The sizes and timeouts.
        random: Gives the random bytes for the upgrade's key and for masks.

    Raises:
        LocalProtocolError: The URL, the key or a header cannot be used.
    """

    def __init__(
        self,
        url: str | Url,
        now: float,
        *,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        allow_cleartext: bool = False,
        limits: Limits = DEFAULT_LIMITS,
        random: Callable[[int], bytes] = os.urandom,
    ) -> None:
        super().__init__(url, now, _STATES, limits)
        self._given = _without_ids(headers or {})
        self._headers = user_headers(self.url, api_key, self._given, allow_cleartext)
        self._socket = ClientWebSocket(
            self.url,
            now,
            target=self.url.responses_target(),
            subprotocol=None,
            headers=self._headers.items(),
            limits=limits,
            random=random,
        )
        self._unsent = b""
        # Set if only the new items were sent, and the whole request would also fit in a message.
        self._can_fall_back = False
        self._latest: str | None = None  # The response that the server remembers for us.
        # The ids of earlier responses are kept as hashes, since a server can make an id very long.
        self._earlier: deque[int] = deque(maxlen=_REMEMBERED)
        self._announces = False  # The server begins its responses with `response.created`.

    def takes(self, operation: Operation) -> bool:
        """Return True if `operation` is for a WebSocket, and has the headers of our upgrade."""
        return operation.websocket and _without_ids(operation.headers) == self._given

    def suits(self, operation: Operation) -> bool:
        """Return True if this connection holds the response that `operation` continues.

        An operation that continues nothing suits a connection that holds nothing.
        """
        return operation.follows == self._latest

    def send_request(self, request: Operation, now: float) -> None:
        """Queue a request for `data_to_send`.

        If this connection holds the response that the operation continues, only the new items are
        sent.

        Args:
            request: An operation that was made with `websocket=True`.
            now: The current time.

        Raises:
            LocalProtocolError: The connection is not `idle`, the operation is for HTTP or has other
                headers than the upgrade, or it is larger than `max_message_size`.
        """
        self._check_idle()
        if not request.websocket or (_without_ids(request.headers) and not self.takes(request)):
            raise LocalProtocolError("this operation is for HTTP, or has headers of its own")
        short = request.short_body if self.suits(request) else b""
        message = _with_ids(short or request.body, request.headers)
        if len(message) > self._limits.max_message_size:
            too_large = self._limits.exceeded("max_message_size")
            raise LocalProtocolError(f"the request cannot be sent: {too_large}")
        self._unsent = message
        self._can_fall_back = bool(short) and len(request.body) <= self._limits.max_message_size
        self.holds_conversation = not request.stored
        self._expect_reply(request, Redactor(self._headers.items()), now)
        self._follow_socket()

    def receive_data(self, data: bytes | memoryview, now: float) -> bool:
        """Take `data` from the server at the time `now`.

        This never raises because of the bytes, and keeps no reference to them.

        Returns:
            True if they brought nothing but events for the queue. There is then no new output,
                earlier deadline or backpressure to look for.
        """
        socket, reader = self._socket, self.reader
        messages = socket.receive_data(data, now)
        # Only the reply ends a silence. Pongs do not, and nor do they keep an idle connection.
        room = self._count_input(len(data), now) if messages else False
        for message in messages:
            text = message.encode() if isinstance(message, str) else bytes(message)
            if self.state == "reading" and not reader.outcome:
                if not (self._earlier and self._names_earlier_response(text)):
                    reader.read((text,))
            else:
                self._read(text)
                room = False
        if room and not (reader.outcome or socket.needs_attention):
            return True
        self._see_outcome()
        socket.needs_attention = False
        self._follow_socket()
        return False

    def receive_eof(self, now: float) -> None:
        """Note that the socket has ended at `now`. An unfinished reply fails with `ResponseCut`."""
        self._socket.receive_eof(now)
        self._follow_socket()

    def hold(self, held: bool, now: float) -> None:
        """Say whether you have stopped reading from the socket.

        Args:
            held: True when you stop, and False when you start again. The time in between does not
                count as the server's silence. Pings go on.
            now: The current time.
        """
        super().hold(held, now)
        self._socket.hold(held, now)

    def next_deadline(self) -> float | None:
        """Return when a ping is due, or the connection will have been silent or unused too long."""
        return None if self.finished else earliest(self._socket.next_deadline(), self._due())

    def handle_timer(self, now: float) -> None:
        """Act on the deadlines that have passed by `now`. An early or repeated call is harmless."""
        if (due := self._due()) is not None and now >= due:
            self._close_for_silence()
        else:
            self._socket.handle_timer(now)
            self._follow_socket()

    def data_to_send(self, max_bytes: int = MIB) -> bytes | bytearray:
        """Return at most `max_bytes` for the server, or no bytes if none wait."""
        return self._socket.data_to_send(max_bytes)

    def _due(self) -> float | None:
        """Return when to close, for the server's silence or for lack of use."""
        if self.state != "idle":
            return self._silence_deadline()
        # The server may have the latest response nowhere but on this connection.
        kept = self._limits.stored_lifetime if self._latest else self._limits.keepalive_timeout
        return self._heard_at + kept

    def _read(self, text: bytes) -> None:
        """Take a message that comes before a response has begun, or after it has ended."""
        self._see_outcome()
        if self.state != "waiting":
            return self._close(ResponseCut, "")
        reader = self.reader
        data = reader.parse(text) or {}
        kind, code = member(data, "type", str), member(data.get("error"), "code", str)
        if kind == "response.created":
            self._announces = True
            # If the server has used this id before, it now means the new response.
            if (key := hash(member(data.get("response"), "id", str))) in self._earlier:
                self._earlier.remove(key)
        elif self._earlier and self._names_earlier_response(text):
            # If the server never sends `response.created`, this may be our answer under an old id.
            # Dropping it would leave the request waiting, so the request fails at once.
            if not self._announces:
                self._close(ResponseCut, "the server sent an earlier response again")
            return
        elif self._earlier and self._announces and ("item" in data or "item_id" in data):
            return  # Output that comes before `response.created` is an earlier response's.
        if code == TOO_OLD:
            self._close(ResponseCut, "the server has ended the connection for its age", code)
        elif code == NOT_FOUND and self._can_fall_back:
            # As after a lost connection, the next try sends the whole request on another.
            self._close(ResponseCut, "the server has forgotten the previous response", code)
        elif kind == "error" and (status := whole_number(data, "status")) >= 400:
            reader.headers = event_headers(data)
            reader.read_refusal(status, text)
        else:
            reader.status, reader.headers = 200, header_dict(self._socket.answer_headers)
            reader.headers |= event_headers(data)
            if kind.startswith("response."):
                self._move("first event")
            reader.read([text])

    def _names_earlier_response(self, text: bytes) -> bool:
        if not _may_name_a_response(text):
            return False
        try:
            subject = _decode_subject(text)
            name = (subject.response and subject.response.id) or subject.response_id
        except (ValueError, RecursionError):  # Our own parser takes more than msgspec does.
            data = self.reader.parse(text) or {}
            name = member(data.get("response"), "id", str) or member(data, "response_id", str)
        return hash(name) in self._earlier

    def _see_outcome(self) -> None:
        """If the reply has ended, become idle when that is safe, and otherwise close."""
        reader = self.reader
        if not (outcome := reader.outcome) or self.state not in AWAITING_REPLY:
            return
        if not reader.terminated:
            return self._close(ResponseCut, "")
        if isinstance(outcome, Finished):
            response = outcome.response
        elif isinstance(outcome.error, ResponseRefused):
            response = outcome.error.partial  # To the server, this response is like any other.
        else:
            return self._close(ResponseCut, "")
        self._latest = response.id
        if response.id:
            self._earlier.append(hash(response.id))
        stored = is_stored({"store": self._operation.stored}, response)
        self.holds_conversation = bool(self._latest) and not stored
        self._move("last event")

    def _follow_socket(self) -> None:
        """Send the waiting request once the WebSocket is open, or close if the WebSocket has."""
        socket, reader = self._socket, self.reader
        if not socket.closed:
            if self._unsent and socket.opened:
                socket.send_texts([self._unsent])
                self._unsent = b""
            return
        if socket.refusal and self.state == "waiting":
            advice = _NO_MODE if socket.refusal in (200, 400, 404, 405, 426) else ""
            reader.headers = header_dict(socket.answer_headers)
            reader.read_refusal(socket.refusal, bytes(socket.refusal_body), advice)
        cause = socket.cause or ConnectionLost("the server closed the WebSocket")
        if isinstance(cause, SessionError):
            self._close(ResponseFailed if cause.code in _OUR_FAULT else ResponseCut, str(cause))
        else:
            self._close(
                ResponseCut if isinstance(cause, ConnectionLost) else BadResponse, str(cause)
            )

    def _close(self, kind: type[ResponseError], message: str, code: str | None = None) -> None:
        if self.state in AWAITING_REPLY:
            self.reader.fail(kind, message, code)
        self._unsent, self.holds_conversation = b"", False
        self._socket.close(NORMAL, "", self._heard_at)
        self._move("close")


def _without_ids(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if name.lower() not in LABELS}


def _with_ids(message: bytes, headers: Mapping[str, str]) -> bytes:
    """Return `message` with those of its `headers` that belong to it alone in `client_metadata`."""
    ids = {LABELS[name.lower()]: value for name, value in headers.items() if name.lower() in LABELS}
    if not ids:
        return message
    if b'"client_metadata"' not in message:  # A long request then need not be parsed.
        return b'%b,"client_metadata":%b}' % (message[:-1], jsontext.dumps(ids))
    fields = jsontext.parse(message)
    labels = member(fields, "client_metadata", dict)
    return jsontext.dumps(fields | {"client_metadata": labels | ids})
