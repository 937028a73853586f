"""Finds the running event loop, for the bindings that work on both asyncio and trio."""

import asyncio
import contextlib

from jac_bindings._driver.runtime.asyncio import AsyncioRuntime
from jac_bindings._driver.runtime.base import Runtime


def current_loop() -> tuple[object, type[Runtime]]:
    """Return an object that identifies the running loop, and the class of runtime for it."""
    with contextlib.suppress(RuntimeError):
        return asyncio.get_running_loop(), AsyncioRuntime
    import trio

    from jac_bindings._driver.runtime.trio import TrioRuntime

    return trio.lowlevel.current_trio_token(), TrioRuntime
