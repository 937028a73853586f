"""JAC and the Responses API on trio."""

from jac_bindings._driver.client.jac_async import AsyncSession
from jac_bindings._driver.client.jac_session import AsyncTurn as Turn
from jac_bindings._driver.client.responses_async import AsyncResponses
from jac_bindings._driver.client.responses_async import AsyncResponseStream as ResponseStream
from jac_bindings._driver.runtime.trio import TrioRuntime
from jac_bindings._driver.server.listener import AsyncServer

__all__ = [
    "ResponseStream",
    "Responses",
    "Server",
    "Session",
    "Turn",
    "connect",
    "serve",
    "upload",
]


class Session(AsyncSession):
    """A JAC client session on trio. It belongs to the event loop in which it was opened."""

    runtime = TrioRuntime


class Server(AsyncServer):
    """A server for JAC and the Responses API on trio."""

    runtime = TrioRuntime


class Responses(AsyncResponses):
    """A client for the Responses API on trio."""

    runtime = TrioRuntime


connect = Session
"""Make a JAC client session. This is another name for `Session`."""
serve = Server
"""Make a server for both protocols. This is another name for `Server`."""
upload = Session.upload
"""Upload files, and resume them after a lost connection. This is `Session.upload`."""
