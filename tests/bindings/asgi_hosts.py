"""Hosts an ASGI app on loopback, in a thread with a loop of its own."""

import asyncio
import contextlib
import functools
import logging
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import hypercorn.asyncio
import hypercorn.trio
import pytest
import trio
import uvicorn

from jac_bindings.asgi import App


def _uvicorn(app, listener, stop, **options):
    config = uvicorn.Config(
        app, lifespan="on", log_config=None, ws_per_message_deflate=False, **options
    )
    server = uvicorn.Server(config)
    server.main_loop = lambda: asyncio.to_thread(stop.wait)  # Its own polls ten times a second.
    server.run([listener])


def _hypercorn_config(listener):
    config = hypercorn.Config()
    config.bind = [f"fd://{listener.detach()}"]
    config.errorlog = logging.getLogger("hypercorn.error")
    config.graceful_timeout = 0.5
    return config


def _hypercorn(app, listener, stop):
    trigger = functools.partial(asyncio.to_thread, stop.wait)
    asyncio.run(hypercorn.asyncio.serve(app, _hypercorn_config(listener), shutdown_trigger=trigger))


def _hypercorn_trio(app, listener, stop):
    trigger = functools.partial(trio.to_thread.run_sync, stop.wait)
    config = _hypercorn_config(listener)
    trio.run(lambda: hypercorn.trio.serve(app, config, shutdown_trigger=trigger))


HOSTS = {"uvicorn": _uvicorn, "hypercorn": _hypercorn, "hypercorn-trio": _hypercorn_trio}


def skip_unless_it_ends_connections(host):
    """Skip a test that stops the server `host` while a client is still connected."""
    if host == "hypercorn" and sys.version_info >= (3, 12, 1):
        pytest.skip("here hypercorn's asyncio worker waits for open connections to end")


def listen():
    """A loopback listener. With the protocol named, asyncio sets TCP_NODELAY on connections."""
    listener = socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.bind(("127.0.0.1", 0))
    listener.listen()
    return listener


@contextlib.contextmanager
def hosted(app, host="uvicorn", **options):
    """Gives `port`, `url`, `ws_url`, `key` and `close`. Fails if `app` raises."""
    stop, raised = threading.Event(), []

    async def watched(scope, receive, send):
        try:
            await app(scope, receive, send)
        except trio.BusyResourceError:
            pass  # hypercorn closes a leaving client's stream while it ends the response on it.
        except Exception as error:
            raised.append(error)
            raise

    with listen() as listener, ThreadPoolExecutor(1) as pool:
        port = listener.getsockname()[1]
        running = pool.submit(HOSTS[host], watched, listener, stop, **options)

        def close():
            stop.set()
            running.result(60)

        try:
            yield SimpleNamespace(
                port=port,
                url=f"http://127.0.0.1:{port}",
                ws_url=f"ws://127.0.0.1:{port}",
                key=getattr(app, "key", None),
                close=close,
            )
        finally:
            close()
    assert not raised


def serve_asgi(model, host="uvicorn", **options):
    """Like `jac_bindings.threads.serve`."""
    return hosted(App(model, **options), host)


def until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
