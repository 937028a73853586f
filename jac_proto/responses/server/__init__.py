"""The server's side of the Responses API.

`Site.connection` gives a machine for those who have a socket, and `Site.route` one for those who
already have an HTTP server. `Site.websocket` and `Site.session` are their like for WebSocket mode.
All hand out a `ResponseReply` whenever a model should run.
"""

from jac_proto.http.exchange import Exchange
from jac_proto.http.server import HttpServer, Upgrade
from jac_proto.responses.server.reply import ResponseReply
from jac_proto.responses.server.session import SocketSession
from jac_proto.responses.server.site import Site
from jac_proto.responses.server.socket import SocketServer

__all__ = [
    "Exchange",
    "HttpServer",
    "ResponseReply",
    "Site",
    "SocketServer",
    "SocketSession",
    "Upgrade",
]
