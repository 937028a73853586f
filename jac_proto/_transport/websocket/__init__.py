"""WebSocket (RFC 6455) over h11 and wsproto, with no extensions. It knows nothing of JAC."""

from jac_proto._transport.websocket.client import ClientWebSocket
from jac_proto._transport.websocket.connection import WebSocket
from jac_proto._transport.websocket.lane import Payload
from jac_proto._transport.websocket.server import ServerWebSocket

__all__ = ["ClientWebSocket", "Payload", "ServerWebSocket", "WebSocket"]
