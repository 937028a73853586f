"""WebSocket (RFC 6455) over h11 and wsproto, with no extensions. It knows nothing of JAC."""

from jac_proto.websocket.client import ClientWebSocket
from jac_proto.websocket.connection import WebSocket
from jac_proto.websocket.lane import Message
from jac_proto.websocket.server import ServerWebSocket

__all__ = ["ClientWebSocket", "Message", "ServerWebSocket", "WebSocket"]
