"""WebSocket mode over bytes: a session with the upgrade, framing, pings and close around it."""

from collections.abc import Collection

from jac_proto.http.admission import check_path, choose_subprotocol
from jac_proto.limits import KIB
from jac_proto.pacing import earliest
from jac_proto.responses.server.reply import ResponseReply
from jac_proto.responses.server.session import SocketSession
from jac_proto.websocket import ServerWebSocket
from jac_proto.wire import codes

SUBPROTOCOL = "responses"
"""None is needed. A page offers this one beside its key, since a browser wants one chosen."""


def is_its_path(path: str) -> bool:
    """Whether an upgrade at `path` asks for WebSocket mode. Any prefix works."""
    return path.rstrip("/").endswith("/responses")


def subprotocol_for(path: str, offered: Collection[str]) -> str | None:
    """What to answer an upgrade with, for WebSocket mode or else JAC. Raises HandshakeError."""
    if is_its_path(path):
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
