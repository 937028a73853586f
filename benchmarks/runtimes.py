"""Runs our client or server on each runtime."""

import asyncio
import importlib

RUNTIMES = ("asyncio", "trio", "threads")


def binding(runtime):
    return importlib.import_module(f"jac_bindings.{runtime.replace('uvloop', 'asyncio')}")


def run(runtime, function):
    """Runs an async function on asyncio, uvloop or trio."""
    loop = importlib.import_module(runtime)
    return loop.run(function if runtime == "trio" else function())


def host_ours(runtime, model, **options):
    """Prints the port, and serves until the process is killed."""
    server = binding(runtime).serve(model, **options)
    if runtime == "threads":
        with server:
            print(server.port, flush=True)
            server.wait()

    async def main():
        async with server:
            print(server.port, flush=True)
            await server.wait()

    run(runtime, main)


def host_aiohttp(handler, tls=None, loop="asyncio"):
    """Likewise for an aiohttp WebSocket handler, with compression and logs off."""
    from aiohttp import web

    async def upgrade(request):
        socket = web.WebSocketResponse(protocols=["jac.v1"], compress=False, max_msg_size=0)
        await socket.prepare(request)
        await handler(socket)
        return socket

    async def main():
        app = web.Application()
        app.router.add_get("/{path:.*}", upgrade)
        await (runner := web.AppRunner(app, access_log=None)).setup()
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls, backlog=2048).start()
        print(runner.addresses[0][1], flush=True)
        await asyncio.Event().wait()

    run(loop, main)
