"""The gateway's model: any Responses server."""

import hashlib
from collections.abc import AsyncIterator, Mapping
from ssl import SSLContext
from typing import Any

from jac_bindings._driver.responses.exchange import Exchange
from jac_bindings._driver.responses.pool import Pool
from jac_bindings._driver.responses.remote import Remote
from jac_bindings._driver.runtime.base import Runtime, log
from jac_bindings._driver.runtime.workers import run_blocking
from jac_bindings._driver.work.models import BuiltinModel
from jac_proto.errors import JacError
from jac_proto.limits import DEFAULT_LIMITS, Limits
from jac_proto.model import ModelRequest, Output, StoredFile
from jac_proto.responses import Operation, RetryPolicy
from jac_proto.responses.gateway import Translator, has_files, upstream_request


class Upstream(BuiltinModel):
    """Passes each request on to `model` at the Responses server `url`.

    `options` are fields for every upstream request. They win over a client's, and None drops one.
    """

    def __init__(
        self,
        url: str,
        model: str,
        api_key: str | None = None,
        allow_cleartext: bool = False,
        *,
        options: Mapping[str, Any] | None = None,
        ssl: SSLContext | None = None,
        retry: RetryPolicy | None = None,
        limits: Limits = DEFAULT_LIMITS,
    ) -> None:
        self.name = model
        self._fixed = {**(options or {}), "model": model}
        self._limits = limits
        self._remote = Remote(
            url,
            api_key=api_key,
            allow_cleartext=allow_cleartext,
            ssl=ssl,
            retry=retry,
            limits=limits,
        )
        self._pools: dict[Runtime, Pool] = {}

    async def reply(self, rt: Runtime, request: ModelRequest) -> AsyncIterator[Output]:
        """The upstream's reply. Closing the generator closes its connection, which stops it."""

        def encode() -> Operation:
            return Operation.create(upstream_request(request, self._fixed, _read, self._limits))

        operation = await run_blocking(rt, encode) if has_files(request) else encode()
        pool = self._pools.get(rt) or self._pools.setdefault(rt, Pool(rt, self._remote))
        exchange, translator = Exchange(pool, operation), Translator(self._limits)
        try:
            while exchange.response is None:
                try:
                    outputs = translator.outputs(await exchange.receive())
                except JacError as error:
                    log.warning("the upstream request failed: %s", error)
                    for output in translator.failure(error):
                        yield output
                    return
                for output in outputs:
                    yield output
        finally:
            exchange.close()

    def close(self, rt: Runtime) -> None:
        """Close the connections that were opened on `rt`."""
        if pool := self._pools.pop(rt, None):
            pool.close()


def _read(file: StoredFile) -> bytes | None:
    """The bytes that were uploaded, or None if they are gone or have been changed."""
    if file.path is None:
        return file.data
    try:
        with file.path.open("rb") as opened:
            data = opened.read(file.size + 1)
    except OSError:
        return None
    return data if hashlib.sha256(data).hexdigest() == file.sha256 else None
