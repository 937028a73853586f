"""The Responses client for asyncio and trio."""

from collections.abc import Iterable
from typing import Any, Self, TypeVar, Unpack

from jac_bindings._driver.client.responses import AnyTool, BaseResponses, BaseStream, CallOptions
from jac_bindings._driver.feed import AsyncReader
from jac_bindings._driver.runtime.loops import current_loop
from jac_proto.responses import Event, Input, Operation, ParsedResponse, Response
from jac_proto.tools import Approve

T = TypeVar("T")


class AsyncResponseStream(BaseStream, AsyncReader[Event]):
    """The events of one request, which is sent on first use. Leaving the loop early is safe."""

    async def result(self) -> Response:
        """Skip the remaining events, and give the last response."""
        return await self._call.result()

    async def close(self) -> None:
        """Stop the request or its tools, if they are still running."""
        self._call.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        self._call.close()


class AsyncResponses(BaseResponses):
    """A client for one server. The tasks of one event loop may share it."""

    @staticmethod
    def _event_loop() -> object:
        return current_loop()[0]

    async def create(
        self,
        *,
        model: str | None = None,
        input: Input | None = None,
        tools: Iterable[AnyTool] = (),
        **fields: Any,
    ) -> Response:
        """Ask for a whole response. `tools` are offered, not run.

        `fields` go to the server as they are, but for `timeout`, `extra_headers` and `extra_body`.
        """
        return await self._client.start(model, input, tools, fields, stream=False).result()

    def stream(
        self,
        *,
        model: str | None = None,
        input: Input | None = None,
        tools: Iterable[AnyTool] = (),
        **fields: Any,
    ) -> AsyncResponseStream:
        """Like `create`, but gives the response as it is made."""
        return AsyncResponseStream(self._client.start(model, input, tools, fields))

    def run(
        self,
        *,
        model: str | None = None,
        input: Input | None = None,
        tools: Iterable[AnyTool] = (),
        approve: Approve | None = None,
        max_tool_rounds: int | None = None,
        **fields: Any,
    ) -> AsyncResponseStream:
        """Like `stream`, but runs the tools that the model calls and asks again, until it stops.

        `max_tool_rounds` replaces the client's limit of that name for this call. A round past it
        raises BadResponse.
        """
        return AsyncResponseStream(
            self._client.start(
                model,
                input,
                tools,
                fields,
                run=True,
                approve=approve,
                max_tool_rounds=max_tool_rounds,
            )
        )

    async def parse(
        self, type: type[T], *, model: str | None = None, input: Input | None = None, **fields: Any
    ) -> ParsedResponse[T]:
        """Like `create`, but asks for an answer of this type, as `parsed`. Raises BadAnswer."""
        return await self._client.parse(type, model, input, fields)

    def resume(
        self, response_id: str, starting_after: int | None = None, **options: Unpack[CallOptions]
    ) -> AsyncResponseStream:
        """The events of a background response, after the one with that `sequence_number`."""
        return AsyncResponseStream(self._client.resume(response_id, starting_after, options))

    async def wait(self, response_id: str, **options: Unpack[CallOptions]) -> Response:
        """Wait for a background response to end. It is given, or raised, as by `create`."""
        return await self._client.wait(response_id, options)

    async def retrieve(self, response_id: str, **options: Unpack[CallOptions]) -> Response:
        """A stored response, whatever its status."""
        return await self._client.ask(Operation.retrieve(response_id), options)

    async def cancel(self, response_id: str, **options: Unpack[CallOptions]) -> Response:
        """Stop a background response, and give it as it then stands."""
        return await self._client.ask(Operation.cancel(response_id), options)

    async def delete(self, response_id: str, **options: Unpack[CallOptions]) -> None:
        """Have the server forget a stored response."""
        await self._client.ask(Operation.delete(response_id), options)

    async def input_items(
        self, response_id: str, **options: Unpack[CallOptions]
    ) -> list[dict[str, Any]]:
        """All the input of a stored response, oldest first."""
        return await self._client.input_items(response_id, options)

    async def compact(
        self, *, model: str | None = None, input: Input | None = None, **fields: Any
    ) -> Response:
        """Shorten a history. The response's `output` is the start of a new `input`."""
        return await self._client.compact(model, input, fields)

    async def close(self) -> None:
        """Close every connection. Requests in progress fail, and their tools are stopped."""
        await self._client.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self._client.close()
