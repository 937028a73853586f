"""JAC and the Responses API on asyncio."""

from jac_bindings._driver.client.jac_session import AsyncSession
from jac_bindings._driver.client.jac_session import AsyncTurn as Turn
from jac_bindings._driver.client.responses_async import AsyncResponses
from jac_bindings._driver.client.responses_async import AsyncResponseStream as ResponseStream
from jac_bindings._driver.runtime.asyncio import AsyncioRuntime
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
    """A JAC client session on asyncio."""

    runtime = AsyncioRuntime


class Server(AsyncServer):
    """A server for JAC and the Responses API on asyncio."""

    runtime = AsyncioRuntime


class Responses(AsyncResponses):
    """A client for the Responses API on asyncio."""

    runtime = AsyncioRuntime


connect = Session
serve = Server
upload = Session.upload
