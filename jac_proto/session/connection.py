"""JAC over bytes: a connection joins a session to the WebSocket that carries it.

Only the connection knows both. It passes the WebSocket's messages to the session and the session's
to the WebSocket, and tells each when the other closes. A session that outlives its WebSocket is
given another by the same connection. `ServerConnection` is in `session.server`, so that a client
need not import the server's code.
"""

from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, Unpack

from jac_proto._support.machine import earliest
from jac_proto._support.redaction import Redactor, header_secrets
from jac_proto._transport.http.credentials import user_headers
from jac_proto._transport.http.url import parse_url
from jac_proto._transport.websocket import ClientWebSocket, WebSocket
from jac_proto.errors import JacError, LocalProtocolError
from jac_proto.limits import DEFAULT_LIMITS, MIB
from jac_proto.session.base import EventT, MessageSession
from jac_proto.session.channel import Closed
from jac_proto.session.client import ClientEvent, ClientOptions, ClientSession
from jac_proto.wire.codes import PATH, SUBPROTOCOL

_ALL = 64 * MIB

P = ParamSpec("P")
R = TypeVar("R")


def _forward(method: Callable[Concatenate[Any, P], R]) -> Callable[Concatenate[Any, P], R]:
    """Make a connection's method from its session's, with the same signature and docstring."""

    @wraps(method)
    def forward(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return method(self.session, *args, **kwargs)

    return forward


class Connection(Generic[EventT]):
    """A session with the WebSocket upgrade, framing, pings and closing around it.

    `on_upgrade` is called when the WebSocket opens and before the session gets a message.
    """

    _on_upgrade: Callable[[float], None] | None

    def __init__(
        self,
        session: MessageSession[EventT],
        socket: WebSocket,
        on_upgrade: Callable[[float], None],
    ) -> None:
        self.session = session
        """The session that this connection carries."""
        self.limits = session.limits
        """The sizes and timeouts in force."""
        self._use(socket, on_upgrade)
        session.when_closed(self._close_socket)

    @property
    def finished(self) -> bool:
        """Whether nothing more will be read. Send what `data_to_send` still gives, then close.

        The session may go on without the socket, and needs its timers until it has `closed`.
        """
        return self._socket.closed

    def receive_data(self, data: bytes | memoryview, now: float) -> bool:
        """Take bytes from the peer. A fault of the peer becomes an event, and never raises.

        Args:
            data: The bytes. No reference to them is kept, so you may reuse the buffer.
            now: The time in seconds, on any clock that does not go back.

        Returns:
            True if they held only chunks of a reply, which bring no output, job or earlier
                deadline.
        """
        socket = self._socket
        messages = socket.receive_data(data, now)
        if not socket.needs_attention:
            return self.session.receive_messages(messages, now) if messages else False
        socket.needs_attention = False
        if self._on_upgrade and socket.opened:
            self._on_upgrade(now)
            self._on_upgrade = None
        self.session.receive_messages(messages, now)
        self._report_close(now)
        return False

    def receive_eof(self, now: float) -> None:
        """Say that the transport has ended at the time `now`."""
        self._socket.receive_eof(now)
        self._report_close(now)

    def handle_timer(self, now: float) -> None:
        """Act on the deadlines that have passed by `now`. An early or repeated call is harmless."""
        self._socket.handle_timer(now)
        self._report_close(now)
        if self.session.detached or (self._socket.opened and not self._socket.closed):
            self.session.handle_timer(now)

    def data_to_send(self, max_bytes: int = _ALL) -> bytes | bytearray:
        """Take the next bytes for the peer. Each byte is given once, so keep what you cannot send.

        The output is chosen during this call: pongs, chat and acknowledgements first, and then file
        data. Call it only when you can write, and chat never waits behind unsent file data.

        Args:
            max_bytes: The most bytes to return.

        Returns:
            The bytes, which are empty if there is nothing to send.
        """
        socket = self._socket
        if not socket.pending:
            if not socket.writable:
                return b""
            texts, frames = self.session.parts_to_send(min(max_bytes, MIB // 2))
            if not frames:
                return socket.take_texts(texts, max_bytes) if texts else b""
            self._queue(texts, frames)
        return socket.data_to_send(max_bytes)

    def next_deadline(self) -> float | None:
        """Return when `handle_timer` is next needed, which may be in the past, or None."""
        begun = self._socket.opened or self.session.detached
        if begun and (ours := self.session.next_deadline()) is not None:
            return earliest(ours, self._socket.next_deadline())
        return self._socket.next_deadline()

    @property
    def closed(self) -> Closed | None:
        """How the session ended, or None while it is open."""
        return self.session.closed

    def events(self) -> list[EventT]:
        """Return the events that have happened since the last call."""
        return self.session.events()

    send_extension = _forward(MessageSession.send_extension)
    send_file = _forward(MessageSession.send_file)
    cancel_transfer = _forward(MessageSession.cancel_transfer)
    end = _forward(MessageSession.end)
    next_job = _forward(MessageSession.next_job)
    finish_job = _forward(MessageSession.finish_job)
    run_jobs = _forward(MessageSession.run_jobs)

    def _use(self, socket: WebSocket, on_upgrade: Callable[[float], None] | None) -> None:
        self._socket = socket
        self._on_upgrade = on_upgrade
        self._close_reported = False

    def _report_close(self, now: float) -> None:
        """Tell the session if the WebSocket has closed, but only once, as it may be redialling."""
        if self._socket.closed and not self._close_reported:
            self._close_reported = True
            self.session.receive_close(self._socket.cause, now)

    def _queue(self, texts: list[bytes], frames: list[tuple[bytes, memoryview]]) -> None:
        if texts:
            self._socket.send_texts(texts)
        for header, chunk in frames:
            self._socket.send_binary(header, chunk)

    def _close_socket(self, closed: Closed, now: float) -> None:
        """Queue the session's last messages, and the WebSocket's Close frame after them."""
        self._queue(*self.session.parts_to_send(0))
        self._socket.close(self.session.close_code, getattr(closed.cause, "message", ""), now)


class ClientConnection(Connection[ClientEvent]):
    """A JAC client over bytes. Connect a socket to `url.host` and `url.port`, with TLS for `wss`.

    It has these methods of `ClientSession` too: `send_message`, `compact`, `send_tool_output`,
    `answer_call`, `update_tools`, `cancel_turn`, `listen`, `send_extension`, `send_file`,
    `cancel_transfer`, `end`, `next_job`, `finish_job` and `run_jobs`. No call waits, and a
    connection is not thread-safe.

    Args:
        url: The server's URL, with or without `/v1` or `/jac/v1/session`.
        now: The time in seconds, on any clock that does not go back.
        api_key: The bearer key.
        headers: More headers for the upgrade. Their values are hidden in errors and traces, as the
            key is.
        allow_cleartext: Send the key and the headers without TLS to a host other than loopback.

    Keyword Args:
        model (str): The name of the model to use.
        instructions (str): The model's system prompt.
        history (Mapping): An earlier session's `history`, to carry on from.
        environment (Mapping): Any JSON object, as context for the model.
        modules (Iterable[Module]): Source code, as context for the model.
        effort (str): How hard the model thinks: `minimal`, `low`, `medium` or `high`.
        depth (int): The same as a number from 0 to 8. It takes precedence over `effort`.
        expose (str): When the thinking is sent: `always`, `on_done` or `never`.
        options (Mapping): Settings for the model, such as `temperature`.
        reconnect (bool | str): True or `"always"` to outlive a socket. Answer each
            `ConnectionWanted` event then, with `reconnect` or `dial_failed`.
        tools (Iterable[ToolSpec]): The tools to declare.
        limits (Limits): The sizes and timeouts.
        caps (Iterable[str]): Capabilities of your own.
        inbox (Inbox): Where incoming files go. Without one, every offer is refused.
        window (Window): The flow-control policy for incoming files.
        frames (FrameCodec): The layout of binary file data.
        text_data (bool): Send file data as base64 text.
        new_hash (Callable): Makes each transfer's SHA-256.
        trace (Recorder): Records the session.

    Raises:
        LocalProtocolError: The URL or an option is invalid, or the key would travel without TLS.
        TypeError: An option is unknown.
    """

    session: ClientSession
    """The session that this connection carries."""

    def __init__(
        self,
        url: str,
        now: float,
        *,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        allow_cleartext: bool = False,
        **options: Unpack[ClientOptions],
    ) -> None:
        self.url = parse_url(url)
        """The parsed URL, which says where to connect."""
        self._api_key, self._headers, self._allow_cleartext = api_key, headers, allow_cleartext
        self._trace = options.get("trace")
        self._socket_limits = options.get("limits", DEFAULT_LIMITS)
        socket, on_upgrade = self._new_socket(now)
        super().__init__(ClientSession(now, opened=False, **options), socket, on_upgrade)

    def reconnect(self, now: float, api_key: str | None = None) -> None:
        """Answer a `ConnectionWanted` event: all further bytes belong to a newly connected socket.

        Args:
            now: The time.
            api_key: The key to use from now on, if it has changed.

        Raises:
            LocalProtocolError: The session has not asked for a connection, or the key is invalid.
        """
        if not (self.session.dialling and self.finished):
            raise LocalProtocolError("the session has not asked for a new connection")
        self._api_key = api_key or self._api_key
        self._use(*self._new_socket(now))

    def dial_failed(self, error: JacError, now: float) -> None:
        """Answer a `ConnectionWanted` event: no socket could be connected.

        Args:
            error: The reason. After a `ConnectionLost` the session asks again for as long as
                `reconnect_timeout` allows. A refused certificate is a `HandshakeError`, and final.
            now: The time.
        """
        self.session.receive_close(error, now)

    def next_deadline(self) -> float | None:
        """Return when `handle_timer` is next needed, which may be in the past, or None."""
        self._socket.patience = self.session.patience
        if self.session.hanging_up and self._socket.writable and not self._socket.closed:
            return self._socket.heard_at
        return super().next_deadline()

    def handle_timer(self, now: float) -> None:
        """Act on the deadlines that have passed by `now`. An early or repeated call is harmless."""
        self._socket.patience = self.session.patience
        if self.session.hanging_up:
            self._socket.close(1000, "", now)
        super().handle_timer(now)

    @property
    def history(self) -> dict[str, Any]:
        """The conversation so far as plain JSON, from which a later session can carry on.

        Raises:
            LimitExceeded: The conversation has outgrown `max_conversation_size`.
        """
        return self.session.history

    send_message = _forward(ClientSession.send_message)
    compact = _forward(ClientSession.compact)
    listen = _forward(ClientSession.listen)
    send_tool_output = _forward(ClientSession.send_tool_output)
    answer_call = _forward(ClientSession.answer_call)
    update_tools = _forward(ClientSession.update_tools)
    cancel_turn = _forward(ClientSession.cancel_turn)

    def hold(self, held: bool, now: float) -> None:
        """Say that you have stopped reading the socket, or have started again.

        While you are not reading, the silence is not blamed on the server. Pings still go out.

        Args:
            held: True when you stop, and False when you start again.
            now: The time.
        """
        self.session.hold(held, now)
        self._socket.hold(held, now)

    def _new_socket(self, now: float) -> tuple[WebSocket, Callable[[float], None]]:
        """Return a WebSocket with the current credentials, and what to do when it opens."""
        lines = user_headers(self.url, self._api_key, self._headers, self._allow_cleartext).items()
        secrets, target, limits = Redactor(lines), self.url.target(PATH), self._socket_limits
        if self._trace:
            for value in header_secrets(lines):
                self._trace.hide(value)
        socket = ClientWebSocket(
            self.url, now, target=target, subprotocol=SUBPROTOCOL, headers=lines, limits=limits
        )
        return socket, lambda now: self.session.open(now, secrets)
