"""JAC over bytes: a session with the WebSocket's upgrade, framing, pings and close around it."""

from typing import Unpack

from jac_proto.http.auth import Authenticate, bearer_headers
from jac_proto.http.url import parse_url
from jac_proto.limits import MIB
from jac_proto.pacing import earliest
from jac_proto.session.base import EventT, Session
from jac_proto.session.client import ClientEvent, ClientOptions, ClientSession
from jac_proto.session.server import ServerEvent, ServerOptions, ServerSession
from jac_proto.websocket import ClientWebSocket, ServerWebSocket, WebSocket
from jac_proto.wire.codes import PATH, SUBPROTOCOL

_ALL = 64 * MIB


class Connection(Session[EventT]):
    """The byte-level half of both roles. It has all of its session's commands."""

    _socket: WebSocket
    _upgraded = False

    @property
    def finished(self) -> bool:
        """Nothing more will be read. Send what `data_to_send` still gives, then close."""
        return self._socket.closed

    def receive_data(self, data: bytes | memoryview, now: float) -> None:
        """Take bytes from the peer. Never raises because of them, and keeps no reference."""
        socket = self._socket
        messages = socket.receive_data(data, now)
        if not self._upgraded and socket.opened:
            self._on_upgrade(now)
        if messages:
            self.receive_messages(messages, now)
        if socket.closed:
            self.receive_close(socket.cause, now)

    def receive_eof(self, now: float) -> None:
        """The transport has ended."""
        self._socket.receive_eof(now)
        self.receive_close(self._socket.cause, now)

    def handle_timer(self, now: float) -> None:
        """Act on the deadlines that have passed. Harmless when early or repeated."""
        self._socket.handle_timer(now)
        if self._socket.closed:
            self.receive_close(self._socket.cause, now)
        elif self._upgraded:
            super().handle_timer(now)

    def data_to_send(self, max_bytes: int = _ALL) -> bytes | bytearray:
        """The next bytes for the peer, chosen now: pongs, chat and acks, then file chunks."""
        socket = self._socket
        if not socket.pending:
            if not ((self._outbox or self._files.started) and socket.writable):
                return b""
            self._flush(min(max_bytes, MIB // 2))
        return socket.data_to_send(max_bytes)

    def next_deadline(self) -> float | None:
        """When `handle_timer` is next needed."""
        if self._upgraded and (ours := super().next_deadline()) is not None:
            return earliest(ours, self._socket.next_deadline())
        return self._socket.next_deadline()

    def _open(self, now: float) -> None:
        """Not yet: a connection is made before its WebSocket opens."""

    def _on_upgrade(self, now: float) -> None:
        self._upgraded = True
        super()._open(now)

    def _flush(self, budget: int) -> None:
        texts, frames = self._take_output(budget)
        if texts:
            self._socket.send_texts(texts)
        for header, chunk in frames:
            self._socket.send_binary(header, chunk)

    def _after_close(self, now: float) -> None:
        self._flush(0)
        cause = self.closed.cause if self.closed else None
        self._socket.close(self.close_code, getattr(cause, "message", ""), now)


class ClientConnection(Connection[ClientEvent], ClientSession):
    """A client over bytes. Connect a socket to `url.host` and `url.port`, with TLS if secure."""

    def __init__(
        self,
        url: str,
        now: float,
        *,
        api_key: str | None = None,
        allow_cleartext: bool = False,
        **options: Unpack[ClientOptions],
    ) -> None:
        super().__init__(now, **options)
        self.url = parse_url(url)
        self._api_key = api_key
        self._socket = ClientWebSocket(
            self.url,
            now,
            target=self.url.target(PATH),
            subprotocol=SUBPROTOCOL,
            headers=bearer_headers(self.url, api_key, allow_cleartext),
            limits=self.limits,
        )

    def hold(self, held: bool, now: float) -> None:
        """Say that you have stopped reading, or started again. Pings go on."""
        super().hold(held, now)
        self._socket.hold(held, now)


class ServerConnection(Connection[ServerEvent], ServerSession):
    """A server over bytes. `authenticate` maps the client's key to its user, or to None."""

    _socket: ServerWebSocket

    def __init__(
        self, authenticate: Authenticate, now: float, **options: Unpack[ServerOptions]
    ) -> None:
        super().__init__(now, **options)
        self._socket = ServerWebSocket(
            now, path=PATH, subprotocol=SUBPROTOCOL, authenticate=authenticate, limits=self.limits
        )

    def _on_upgrade(self, now: float) -> None:
        super()._on_upgrade(now)
        self._files.user = self._socket.user
