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
from jac_bindings._driver.server.asgi import (
    Receive,
    Scope,
    Send,
    end_detached_sessions,
    serve_request,
    serve_websocket,
)
from jac_bindings._driver.server.service import Service, ServiceOptions
from jac_proto.model import Model

__all__ = ["App"]


class App:
    """An ASGI application that serves `model` over JAC and the Responses API, as `serve` does.

    It works under any path prefix. The ASGI server owns the socket, so the address, TLS, pings and
    the limit on connections are its settings. `jac_bindings.options.ServiceOptions` says more about
    each keyword.

    Args:
        model: A generator function that takes one `ModelRequest` and yields the reply. An async one
            runs on the worker's event loop, and a plain one in a thread.

    Keyword Args:
        keys (str | Mapping | Callable): One key, each user's key or keys, or a plain or async
            function from a key to its user's name. Always pass it: otherwise each process makes a
            key of its own, which only `key` shows.
        origins (Iterable[str]): The origins whose web pages may use the server.
        on_record (Callable): Called with the `AccessRecord` of each turn, response, transfer and
            refusal.
        files (str | PathLike | Inbox): The folder that holds each user's uploads, or an inbox of
            your own. Without it, every upload is refused.
        accept_file (Callable): Decides on each upload's `Offer`. Only True accepts it.
        on_transfer (Callable): Called with each file event.
        window (Callable): Makes each session's flow-control policy for uploads.
        caps (Iterable[str]): JAC capabilities of your own.
        on_extension (Callable): Called with each JAC message of an unknown type, and its `Peer`.
        model_name (str | Sequence[str]): The name or names that `GET /v1/models` lists. By default
            they are the model's `names`, or else its name.
        store (str | PathLike): Where stored responses are kept: the path of a SQLite file, a
            `postgresql://` URL, or `memory` (the default), which other workers cannot see.
        traces (str | PathLike): A folder in which to record each JAC session.
        trace_files (bool): Record the bytes of files in the traces too.
        limits (Limits): The server's sizes, counts and timeouts.

    Raises:
        LocalProtocolError: The model, a key, an origin or a callback is not usable.
        StoreError: The `store` cannot be opened, is damaged or has a later version.
        TypeError: An option is unknown.
    """

    def __init__(self, model: Model, **options: Unpack[ServiceOptions]) -> None:
        self._service = Service(model, False, **options)
        self._local = threading.local()

    @property
    def key(self) -> str | None:
        """The API key, if there is just one. Given no `keys`, each process makes its own."""
        return self._service.keys.key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serve one HTTP request, one WebSocket or the lifespan. The ASGI server calls this.

        Cancelling it counts as a shutdown. That stops the model, and the client gets a 503, an
        error event or a Close with 1001 if it takes that within a second. A JAC session also gets
        up to `close_timeout` to save its unfinished uploads, so that they can resume.

        Args:
            scope: The ASGI scope.
            receive: Gives the next ASGI event.
            send: Sends an ASGI event.

        Raises:
            ValueError: The scope is of another type.
        """
        match scope["type"]:
            case "http":
                await serve_request(self._runtime(), self._service, scope, receive, send)
            case "websocket":
                await serve_websocket(self._runtime(), self._service, scope, receive, send)
            case "lifespan":
                await self._serve_lifespan(receive, send)
            case other:
                raise ValueError(f"cannot serve an ASGI scope of type {other!r}")

    @contextlib.asynccontextmanager
    async def lifespan(self, parent: object = None) -> AsyncIterator[None]:
        """Give a context manager that shuts the app down on exit.

        It ends the JAC sessions that are waiting for a lost client, and gives background responses
        `close_timeout` to finish before it fails them. It then waits as long for models to clean
        up, and closes their connections and the store's. Cancelling cuts these waits short. A
        mounted app gets no lifespan events, so hand this method to its parent:
        `FastAPI(lifespan=app.lifespan)`.

        Args:
            parent: The parent application, which frameworks pass. It is not used.
        """
        rt, service = self._runtime(), self._service
        if service.store_jobs:
            service.store_jobs.sweep_soon()
        try:
            yield
        finally:
            end_detached_sessions(rt, service)
            timeout = service.limits.close_timeout
            try:
                await service.background.wait(rt, monotonic() + timeout)
            finally:
                with rt.shield():
                    await service.close(rt, monotonic() + timeout)
            await rt.join(monotonic() + timeout)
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
            # The failure is sent too, because a server takes an exception alone to mean that the
            # app does not know the lifespan protocol.
            await send({"type": f"lifespan.{stage}.failed", "message": type(error).__name__})
            raise
        await send({"type": "lifespan.shutdown.complete"})

    def _runtime(self) -> Runtime:
        # An app can outlive a loop, as it does under a test client, or serve several threads.
        local = self._local
        loop, make = current_loop()
        if getattr(local, "loop", None) is not loop:
            # The runtime is made in an empty context, or later requests would see this one's
            # context variables.
            local.loop, local.rt = loop, contextvars.Context().run(make)
        rt: Runtime = local.rt
        self._service.records.run_on(rt)
        return rt
