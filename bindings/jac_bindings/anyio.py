"""JAC and the Responses API on asyncio or trio, whichever is running."""

from typing import cast

from jac_bindings._driver.client.jac_session import AsyncSession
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


class _Whichever:
    """Stands for a runtime's class. It chooses late, so objects can be made outside any loop."""

    blocking = False

    def __call__(self) -> Runtime:
        return current_loop()[1]()


_RUNNING = cast(type[Runtime], _Whichever())


class Session(AsyncSession):
    """A JAC client session on the running loop."""

    runtime = _RUNNING


class Server(AsyncServer):
    """A server for JAC and the Responses API on the running loop."""

    runtime = _RUNNING


class Responses(AsyncResponses):
    """A client for the Responses API on the running loop."""

    runtime = _RUNNING


connect = Session
serve = Server
upload = Session.upload
