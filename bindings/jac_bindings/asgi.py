"""JAC and the Responses API as an ASGI application, on asyncio or trio."""

import contextlib
import contextvars
import threading
from collections.abc import AsyncIterator
from time import monotonic
from typing import Unpack

from jac_bindings._driver.callbacks import delivered
from jac_bindings._driver.runtime.base import Runtime
from jac_bindings._driver.runtime.loops import current_loop
from jac_bindings._driver.server.asgi import Receive, Scope, Send, serve_request, serve_websocket
from jac_bindings._driver.server.responses import HttpSite
from jac_bindings._driver.server.service import Service, ServiceOptions
from jac_proto.model import Model

__all__ = ["App"]


class App:
    """Serves `model` as `serve` does, with the same options, under any path prefix."""

    def __init__(self, model: Model, **options: Unpack[ServiceOptions]) -> None:
        self._service = Service(model, False, **options)
        self._http = HttpSite(self._service)
        self._local = threading.local()

    @property
    def key(self) -> str | None:
        """The key, if there is just one. Given no `keys`, each process makes its own."""
        return self._service.keys.key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serve one request, one session or the lifespan."""
        match scope["type"]:
            case "http":
                await serve_request(self._runtime(), self._http, scope, receive, send)
            case "websocket":
                await serve_websocket(self._runtime(), self._http, scope, receive, send)
            case "lifespan":
                await self._serve_lifespan(receive, send)
            case other:
                raise ValueError(f"cannot serve an ASGI scope of type {other!r}")

    @contextlib.asynccontextmanager
    async def lifespan(self, parent: object = None) -> AsyncIterator[None]:
        """On leaving, waits for models to clean up and closes their connections.

        A mounted app gets no lifespan events, so pass this on: `FastAPI(lifespan=app.lifespan)`.
        """
        rt, model = self._runtime(), self._service.model
        try:
            yield
        finally:
            model.close(rt)
            await rt.join(monotonic() + self._service.limits.close_timeout)
            await delivered(rt)

    async def _serve_lifespan(self, receive: Receive, send: Send) -> None:
        await receive()
        stage = "startup"
        try:
            async with self.lifespan():
                await send({"type": "lifespan.startup.complete"})
                stage = "shutdown"
                await receive()
        except Exception as error:
            # To a server, an exception alone means that we do not know the lifespan protocol.
            await send({"type": f"lifespan.{stage}.failed", "message": type(error).__name__})
            raise
        await send({"type": "lifespan.shutdown.complete"})

    def _runtime(self) -> Runtime:
        # An app can outlive a loop, as it does under a test client, or serve several threads.
        local = self._local
        loop, make = current_loop()
        if getattr(local, "loop", None) is not loop:
            # In an empty context, or later requests would see this one's variables.
            local.loop, local.rt = loop, contextvars.Context().run(make)
        rt: Runtime = local.rt
        self._service.records.run_on(rt)
        return rt
