"""Counts the CPU of a client and its server, at a usual size and at ten times that. Needs Linux.

A scenario is written once, as an async function. `settled`, `entered` and `each` let it use the
blocking client too, and it then never suspends. A figure is the median of its samples.
"""

import collections
import contextlib
import gc
import inspect
import statistics
import subprocess
import sys
import time

from benchmarks import agent, runtimes
from benchmarks.gateways import Server
from benchmarks.hosting import KEY
from jac_proto import Message, ToolCall, Usage

UNREAD = "unread"
"""The name of a model that does not read its conversation."""


class Meter:
    """Gathers the samples of the cases in one part of a group."""

    def __init__(self):
        self._samples = collections.defaultdict(lambda: collections.defaultdict(list))

    @contextlib.contextmanager
    def __call__(self, case, size, server=None, times=1):
        """Counts a block that does `case` that many `times`."""
        clocks = {"client": time.process_time} | ({"server": server.cpu} if server else {})
        gc.freeze()  # Otherwise a full collection of the benchmark's own objects may fall here.
        before = {side: clock() for side, clock in clocks.items()}
        try:
            yield
        finally:
            gc.unfreeze()
        for side, clock in clocks.items():
            self._samples[f"{case}, {side}"][size].append((clock() - before[side]) / times)

    def report(self, bench, part):
        for case, sizes in self._samples.items():
            usual, tenfold = (statistics.median(sizes[size]) for size in sorted(sizes))
            bench.figure(f"{part}: {case}", usual * 1000, "ms")
            bench.figure(f"{part}: {case}, at ten times the size", tenfold / usual, "times")


async def settled(value):
    return await value if inspect.isawaitable(value) else value


@contextlib.asynccontextmanager
async def entered(manager):
    async with contextlib.AsyncExitStack() as stack:
        enter = stack.enter_context if hasattr(manager, "__enter__") else stack.enter_async_context
        yield await settled(enter(manager))


async def each(events):
    return [event async for event in events] if hasattr(events, "__aiter__") else list(events)


def play(runtime, scenario, *args):
    """Runs `scenario(binding, *args)`, and returns its result."""
    if runtime != "threads":
        return runtimes.run(runtime, lambda: scenario(runtimes.binding(runtime), *args))
    try:
        scenario(runtimes.binding(runtime), *args).send(None)
    except StopIteration as end:
        return end.value
    raise AssertionError("a scenario on threads must not suspend")


def model(request):
    """Answers as the mock upstream does, but with only the count in its receipt.

    It looks at no more than the last few items, so any growth is the server's.
    """
    if request.model == UNREAD:
        # Plain text, or a reply without its usage, would have the server read the conversation.
        yield agent.message("assistant", "Noted.")
        yield Usage(1, 1)
        return
    items = request.conversation
    latest = [item.text if isinstance(item, Message) else "-" for item in items[-9:]]
    if "Work." in latest[::-2]:
        yield ToolCall("shell", {"command": "ls"})
    else:
        yield f"{len(items)}:"
        yield from agent.answer(latest)[1:]


def host(runtime, store):
    async def on_a_loop(request):
        for output in model(request):
            yield output

    runtimes.host_ours(runtime, model if runtime == "threads" else on_a_loop, keys=KEY, store=store)


@contextlib.contextmanager
def serving(runtime, store="memory"):
    """Gives a `Server` of `model`, in a process of its own."""
    command = [sys.executable, "-c", f"import {__name__} as m; m.host({runtime!r}, {store!r})"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        try:
            yield Server(child.pid, int(child.stdout.readline()), None)
        finally:
            child.kill()
