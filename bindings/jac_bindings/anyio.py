"""JAC and the Responses API on asyncio or trio, whichever is running.

This module does not need the anyio package.
"""

from typing import cast

from jac_bindings._driver.client.jac_async import AsyncSession
from jac_bindings._driver.client.jac_session import AsyncTurn as Turn
from jac_bindings._driver.client.responses_async import AsyncResponses
from jac_bindings._driver.client.responses_async import AsyncResponseStream as ResponseStream
from jac_bindings._driver.runtime.base import Runtime
from jac_bindings._driver.runtime.loops import current_loop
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


class _CurrentRuntime:
    """Stands in for a runtime's class, and makes the runtime of the loop that is running.

    The choice waits until a runtime is needed, so a client or server can be made outside any loop.
    """

    blocking = False

    def __call__(self) -> Runtime:
        return current_loop()[1]()


_RUNNING = cast(type[Runtime], _CurrentRuntime())


class Session(AsyncSession):
    """A JAC client session on the running loop. It belongs to the loop in which it was opened."""

    runtime = _RUNNING


class Server(AsyncServer):
    """A server for JAC and the Responses API on the running loop."""

    runtime = _RUNNING


class Responses(AsyncResponses):
    """A client for the Responses API on the running loop."""

    runtime = _RUNNING


connect = Session
"""Make a JAC client session. This is another name for `Session`."""
serve = Server
"""Make a server for both protocols. This is another name for `Server`."""
upload = Session.upload
"""Upload files, and resume them after a lost connection. This is `Session.upload`."""
