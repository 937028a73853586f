"""JAC and the Responses API on trio."""

from jac_bindings._driver.facades import AsyncSession
from jac_bindings._driver.facades import AsyncTurn as Turn
from jac_bindings._driver.responses_async import AsyncResponses
from jac_bindings._driver.server import AsyncServer
from jac_bindings._driver.trio_runtime import TrioRuntime

__all__ = ["Responses", "Server", "Session", "Turn", "connect", "serve", "upload"]


class Session(AsyncSession):
    """A JAC client session on trio."""

    runtime = TrioRuntime


class Server(AsyncServer):
    """A server for JAC and the Responses API on trio."""

    runtime = TrioRuntime


class Responses(AsyncResponses):
    """A client for the Responses API on trio."""

    runtime = TrioRuntime


connect = Session
serve = Server
upload = Session.upload
