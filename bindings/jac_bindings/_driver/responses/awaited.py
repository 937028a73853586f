"""The Responses client for asyncio and trio."""

from collections.abc import Iterable
from typing import Any, Self

from jac_bindings._driver.responses.client import AnyTool, BaseResponses, Call
from jac_bindings._driver.runtime.loops import current_loop
from jac_proto.responses import Event, Input, Response


class AsyncResponseStream(Call):
    """The events of one request, which is sent on first use. Leaving the loop early is safe."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        while (event := next(self._pending, None)) is None:
            if not await self._refill():
                raise StopAsyncIteration
        return event

    async def result(self) -> Response:
        """Skip the remaining events, and give the last response."""
        return await self._result()

    async def close(self) -> None:
        """Stop the request, if it is still running."""
        self._close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        self._close()


class AsyncResponses(BaseResponses):
    """A client for one server. The tasks of one event loop may share it."""

    def _event_loop(self) -> object:
        return current_loop()[0]

    async def create(
        self,
        *,
        model: str | None = None,
        input: Input | None = None,
        tools: Iterable[AnyTool] = (),
        **fields: Any,
    ) -> Response:
        """Ask for a whole response. `tools` are offered, not run; `fields` go as they are."""
        request, _ = self._prepare(model, input, tools, fields, stream=None)
        return await Call(self, request, None)._result()

    def stream(
        self,
        *,
        model: str | None = None,
        input: Input | None = None,
        tools: Iterable[AnyTool] = (),
        **fields: Any,
    ) -> AsyncResponseStream:
        """Like `create`, but gives the response as it is made."""
        request, _ = self._prepare(model, input, tools, fields, stream=True)
        return AsyncResponseStream(self, request, None)

    def run(
        self,
        *,
        model: str | None = None,
        input: Input | None = None,
        tools: Iterable[AnyTool] = (),
        **fields: Any,
    ) -> AsyncResponseStream:
        """Like `stream`, but runs the tools that the model calls and asks again, until it stops."""
        request, toolbox = self._prepare(model, input, tools, fields, stream=True)
        return AsyncResponseStream(self, request, toolbox)

    async def close(self) -> None:
        """Close every connection. Requests in progress fail."""
        await self._close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self._close()
