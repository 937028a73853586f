"""Lets one `async def` test drive the public API of asyncio, trio and threads.

`rt.connect`, `rt.serve` and `rt.Responses` look async on all three. On threads they are the
blocking API inside a thin wrapper, whose awaits finish at once.
"""

import asyncio
import contextlib
import gc
import importlib
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import trio

from jac_bindings._driver.runtime.base import run_sync


class Binding:
    blocking = False

    def __getattr__(self, name):
        return getattr(importlib.import_module(f"jac_bindings.{self.name}"), name)

    async def until(self, condition, timeout=20):
        deadline = time.monotonic() + timeout
        while not condition():
            assert time.monotonic() < deadline, "the condition never held"
            await self.sleep(0.005)


class Asyncio(Binding):
    name = "asyncio"
    sleep = staticmethod(asyncio.sleep)
    in_thread = staticmethod(asyncio.to_thread)

    def run(self, function):
        async def main():
            errors = []
            asyncio.get_running_loop().set_exception_handler(lambda _, error: errors.append(error))
            await function()
            assert asyncio.all_tasks() == {asyncio.current_task()}
            assert not errors

        asyncio.run(main())

    async def gather(self, *functions):
        return await asyncio.gather(*(function() for function in functions))


class Trio(Binding):
    name = "trio"
    sleep = staticmethod(trio.sleep)

    def run(self, function):
        async def main():
            await function()
            system = trio.lowlevel.current_root_task().child_nurseries
            assert not [t for n in system for t in n.child_tasks if t.name == "jac-proto"]

        trio.run(main)

    async def in_thread(self, function, *args):
        return await trio.to_thread.run_sync(function, *args)

    async def gather(self, *functions):
        results = [None] * len(functions)

        async def one(index):
            results[index] = await functions[index]()

        async with trio.open_nursery() as nursery:
            for index in range(len(functions)):
                nursery.start_soon(one, index)
        return results


class Threads(Binding):
    name = "threads"
    blocking = True

    def __getattr__(self, name):
        found = super().__getattr__(name)
        return lambda *args, **kwargs: Awaitable(found(*args, **kwargs))

    def run(self, function):
        run_sync(function())

    async def sleep(self, seconds):
        time.sleep(seconds)

    async def in_thread(self, function, *args):
        return function(*args)

    async def gather(self, *functions):
        with ThreadPoolExecutor(len(functions)) as pool:
            return list(pool.map(lambda function: run_sync(function()), functions))


class Awaitable:
    """A blocking object, or a blocking call's result, dressed as its async twin."""

    def __init__(self, value):
        self._value = value

    def __getattr__(self, name):
        found = getattr(self._value, name)
        if not callable(found):
            return found
        return lambda *args, **kwargs: Awaitable(found(*args, **kwargs))

    def __await__(self):
        return self._value
        yield

    async def __aenter__(self):
        return Awaitable(self._value.__enter__())

    async def __aexit__(self, *error):
        return self._value.__exit__(*error)

    async def __aiter__(self):
        for item in self._value:
            yield item


RUNTIMES = {binding.name: binding for binding in (Asyncio, Trio, Threads)}


def our_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("jac-proto")}


def sockets():
    found = set()
    with contextlib.suppress(FileNotFoundError):  # Only Linux has this folder.
        for entry in os.scandir("/proc/self/fd"):
            with contextlib.suppress(OSError):
                found.add(os.readlink(entry))
    return {target for target in found if target.startswith("socket:")}


@contextlib.contextmanager
def leftovers():
    """Fails if the block leaves a thread or a socket behind."""
    threads, opened = our_threads(), sockets()
    yield
    for _ in range(3):  # An abandoned function may be on its way out, and leave a last callback.
        for thread in our_threads() - threads:
            with contextlib.suppress(RuntimeError):  # It is only just starting.
                thread.join(5)
    assert our_threads() <= threads
    if not sockets() <= opened:
        gc.collect()  # Third-party clients leave theirs to the collector.
    assert sockets() <= opened
