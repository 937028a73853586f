"""A client's API key, which may be a function that gives the current one."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeAlias

from jac_bindings._driver.runtime.base import Runtime, awaited, needs_a_loop
from jac_bindings._driver.runtime.workers import run_blocking
from jac_proto.errors import LocalProtocolError
from jac_proto.http.headers import user_headers
from jac_proto.http.url import Url
from jac_proto.tools.callables import is_async

ApiKey: TypeAlias = str | Callable[[], str | Awaitable[str]] | None
"""A key, or a plain or async function that gives one."""

_ASYNC_KEY = "an async api_key function"


def check_credentials(
    url: Url,
    api_key: ApiKey,
    headers: Mapping[str, str] | None,
    allow_cleartext: bool,
    blocking: bool = False,
) -> None:
    """Refuse at set-up what could not be sent to `url`, or not be got on this runtime."""
    if blocking and callable(api_key) and is_async(api_key):
        raise needs_a_loop(_ASYNC_KEY)
    user_headers(url, "any" if callable(api_key) else api_key, headers, allow_cleartext)


async def current_key(rt: Runtime, api_key: ApiKey) -> str | None:
    """The key to use now. A plain function may block, so on an event loop it gets a thread."""
    if not callable(api_key):
        return api_key
    key = api_key() if rt.blocking or is_async(api_key) else await run_blocking(rt, api_key)
    if inspect.isawaitable(key):
        key = await awaited(rt, key, _ASYNC_KEY)
    if not (isinstance(key, str) and key):
        raise LocalProtocolError("the api_key function must return a str that is not empty")
    return key
