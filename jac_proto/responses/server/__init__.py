"""The server's side of the Responses API, without any I/O.

Make one `Site`, and get a machine from it for each client. `Site.connection` is for a bare socket,
and `Site.route` for a request that your own HTTP server has parsed. `Site.websocket` and
`Site.session` are the same two for WebSocket mode. Each machine hands you a `ResponseReply`
whenever a model should run.
"""

from jac_proto._transport.http.exchange import Exchange, StoreJob
from jac_proto._transport.http.server import HttpServer, Upgrade
from jac_proto.model.runs import RunLimiter
from jac_proto.responses.server.background import BackgroundRun
from jac_proto.responses.server.database import Database
from jac_proto.responses.server.reply import ResponseReply
from jac_proto.responses.server.site import Site
from jac_proto.responses.server.websocket import SocketServer, SocketSession

__all__ = [
    "BackgroundRun",
    "Database",
    "Exchange",
    "HttpServer",
    "ResponseReply",
    "RunLimiter",
    "Site",
    "SocketServer",
    "SocketSession",
    "StoreJob",
    "Upgrade",
]
