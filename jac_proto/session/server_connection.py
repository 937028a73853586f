"""A JAC server over bytes. It stands apart so that a client need not import it."""

from typing import Unpack

from jac_proto.http.auth import Authenticate
from jac_proto.session.connection import Connection
from jac_proto.session.server import ServerEvent, ServerOptions, ServerSession
from jac_proto.websocket import ServerWebSocket
from jac_proto.wire.codes import PATH, SUBPROTOCOL


class ServerConnection(Connection[ServerEvent]):
    """A server over bytes. `authenticate` maps the client's key to its user, or to None."""

    session: ServerSession
    _socket: ServerWebSocket

    def __init__(
        self, authenticate: Authenticate, now: float, **options: Unpack[ServerOptions]
    ) -> None:
        session = ServerSession(now, opened=False, **options)
        socket = ServerWebSocket(
            now,
            path=PATH,
            subprotocol=SUBPROTOCOL,
            authenticate=authenticate,
            limits=session.limits,
            budget=options.get("budget"),
            on_record=options.get("on_record"),
            on_accept=session.set_headers,
        )
        super().__init__(session, socket, lambda now: session.open(now, socket.user))

    def receive_data(self, data: bytes | memoryview, now: float) -> bool:
        """Take bytes from the peer. Never raises because of them, and keeps no reference."""
        super().receive_data(data, now)
        self._socket.digested()
        return False

    @property
    def user(self) -> str:
        """Whose connection this is, once it has upgraded."""
        return self.session.user
