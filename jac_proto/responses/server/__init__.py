"""The server's side of the Responses API.

`Site.connection` gives a machine for those who have a socket, and `Site.route` one for those who
already have an HTTP server. `Site.websocket` and `Site.session` are their like for WebSocket mode.
All hand out a `ResponseReply` whenever a model should run.
"""

from jac_proto._transport.http.exchange import Exchange
from jac_proto._transport.http.server import HttpServer, Upgrade
from jac_proto.responses.server.reply import ResponseReply
from jac_proto.responses.server.routes import Site
from jac_proto.responses.server.websocket import SocketServer, SocketSession

__all__ = [
    "Exchange",
    "HttpServer",
    "ResponseReply",
    "Site",
    "SocketServer",
    "SocketSession",
    "Upgrade",
]
