"""The gateway's model: any Responses server."""

import hashlib
import ipaddress
import socket
import weakref
from collections.abc import AsyncGenerator, Collection, Iterable, Mapping, Sequence
from functools import partial
from ssl import SSLContext
from typing import Any

from jac_bindings._driver.net.keys import ApiKey
from jac_bindings._driver.responses.exchange import ClientExchange
from jac_bindings._driver.responses.pool import Pool
from jac_bindings._driver.responses.remote import Remote
from jac_bindings._driver.runtime.base import Runtime, log
from jac_bindings._driver.runtime.workers import run_blocking
from jac_bindings._driver.work.outputs import Outputs, RunScope, Tap
from jac_proto.errors import JacError, ModelError
from jac_proto.limits import DEFAULT_LIMITS, Limits
from jac_proto.model import ModelRequest, Output, StoredFile
from jac_proto.responses import Operation, RetryPolicy
from jac_proto.responses.gateway.outputs import Passage, as_model_error, lacks_compaction
from jac_proto.responses.gateway.request import (
    Plan,
    Policy,
    is_slow,
    memory_for_files,
    operation_for,
)
from jac_proto.responses.response import JSONObject, Response, member

_NO_RETRIES = RetryPolicy(retries=0)


class Upstream:
    """A model that passes each request on to `model` at the Responses server `url`.

    `model` may be several names, or a mapping from the names that clients use to the upstream's.
    `options` are fields for every upstream request. They win over a client's, and None drops one.
    `allow` names the fields that clients may send although the gateway would refuse them.
    """

    def __init__(
        self,
        url: str,
        model: str | Sequence[str] | Mapping[str, str],
        api_key: ApiKey = None,
        allow_cleartext: bool = False,
        *,
        options: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        allow: Collection[str] = (),
        ssl: SSLContext | None = None,
        retry: RetryPolicy | None = None,
        limits: Limits = DEFAULT_LIMITS,
    ) -> None:
        self._policy = Policy(model, options or {}, allow, limits)
        self.names = tuple(self._policy.models)
        self.name = self.names[0]
        self._retry = retry
        self._remote = Remote(
            url,
            api_key=api_key,
            headers=headers,
            allow_cleartext=allow_cleartext,
            ssl=ssl,
            limits=limits,
        )
        self._pools: dict[Runtime, Pool] = {}
        weakref.finalize(self, _close_soon, self._pools).atexit = False

    def __call__(self, request: ModelRequest) -> Outputs:
        """The upstream's reply, for `yield from` or `async for`. A failure raises ModelError."""
        return Outputs(partial(self._reply, request))

    def close(self, rt: Runtime) -> None:
        """Close the connections that were opened on `rt`. A server does this as it stops."""
        if pool := self._pools.pop(rt, None):
            pool.close()

    async def _reply(
        self, request: ModelRequest, scope: RunScope, tap: Tap | None
    ) -> AsyncGenerator[Iterable[Output], None]:
        rt, prepare = scope.rt, partial(self._prepare, request)
        if size := memory_for_files(request, self._remote.limits):
            scope.charge(size)
        plan, operation = await run_blocking(rt, prepare) if is_slow(request) else prepare()
        if plan.fetch:
            private = await run_blocking(rt, partial(_is_private, self._remote.url.host))
            if private:
                raise plan.fetch.error()
        scope.hold(self)
        pool = self._pools.get(rt) or self._pools.setdefault(rt, Pool(rt, self._remote))
        # A Responses client retries by itself, and a JAC client cannot.
        retry = self._retry or (RetryPolicy() if request.raw is None else _NO_RETRIES)
        body: JSONObject | None = plan.body
        passage = Passage(plan.body["model"], self._policy.options)
        exchange = ClientExchange(pool, operation, retry=retry)
        exchange.shown = "events"
        try:
            if plan.compact and (compacted := await _compacted(exchange, plan.compact, operation)):
                yield [*member(compacted.data, "output", list), *filter(None, [compacted.usage])]
                return
            while body and exchange.response is None:
                try:
                    events = await exchange.receive(tap if passage.began else None)
                except JacError as error:
                    body = self._policy.simpler(body, as_model_error(error))
                    if passage.began or not body:
                        raise
                    exchange.start(operation_for(request, body))
                else:
                    if body is not plan.body:
                        self._policy.learn(plan.body, body)
                    yield passage.outputs(events)
        except JacError as error:
            outputs, failure = passage.after(error)
            yield outputs
            if failure:
                log.warning("the upstream request failed: %s", error)
                raise _final(failure) if retry.retries else failure from None
        finally:
            exchange.close()

    def _prepare(self, request: ModelRequest) -> tuple[Plan, Operation]:
        plan = self._policy.plan(request, _read)
        return plan, operation_for(request, plan.body)


async def _compacted(
    exchange: ClientExchange, body: JSONObject, instead: Operation
) -> Response | None:
    """The upstream's own compaction. If it has none, `exchange` goes on with `instead`."""
    exchange.start(Operation.compact(body))
    try:
        return await exchange.result()
    except JacError as error:
        if not lacks_compaction(error):
            raise
    exchange.start(instead)
    return None


def _final(error: ModelError) -> ModelError:
    """We have retried, so the client must not."""
    error.should_retry = False
    return error


def _close_soon(pools: dict[Runtime, Pool]) -> None:
    for rt, pool in pools.items():
        rt.call_soon(pool.close)


def _is_private(host: str) -> bool:
    """Whether the host is, or may be, in the operator's own network."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except OSError:
        return True
    return not all(ipaddress.ip_address(each[4][0]).is_global for each in found)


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
