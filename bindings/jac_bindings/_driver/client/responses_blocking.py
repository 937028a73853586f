"""The Responses client for threads."""

from collections.abc import Iterable
from typing import Any, Self, TypeVar, Unpack

from jac_bindings._driver.client.responses import AnyTool, BaseResponses, BaseStream, CallOptions
from jac_bindings._driver.feed import SyncReader
from jac_bindings._driver.runtime.base import run_sync
from jac_proto.responses import Event, Input, Operation, ParsedResponse, Response
from jac_proto.tools import Approve

T = TypeVar("T")


class SyncResponseStream(BaseStream, SyncReader[Event]):
    """The events of one request, which is sent on first use. Leaving the loop early is safe."""

    def result(self) -> Response:
        """Skip the remaining events, and give the last response."""
        return run_sync(self._call.result())

    def close(self) -> None:
        """Stop the request or its tools, if they are still running."""
        self._call.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._call.close()


class SyncResponses(BaseResponses):
    """A client for one server. Threads may share it, and so may a forked child."""

    def create(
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
        return run_sync(self._client.start(model, input, tools, fields, stream=False).result())

    def stream(
        self,
        *,
        model: str | None = None,
        input: Input | None = None,
        tools: Iterable[AnyTool] = (),
        **fields: Any,
    ) -> SyncResponseStream:
        """Like `create`, but gives the response as it is made."""
        return SyncResponseStream(self._client.start(model, input, tools, fields))

    def run(
        self,
        *,
        model: str | None = None,
        input: Input | None = None,
        tools: Iterable[AnyTool] = (),
        approve: Approve | None = None,
        max_tool_rounds: int | None = None,
        **fields: Any,
    ) -> SyncResponseStream:
        """Like `stream`, but runs the tools that the model calls and asks again, until it stops.

        `max_tool_rounds` replaces the client's limit of that name for this call. A round past it
        raises BadResponse.
        """
        return SyncResponseStream(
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

    def parse(
        self, type: type[T], *, model: str | None = None, input: Input | None = None, **fields: Any
    ) -> ParsedResponse[T]:
        """Like `create`, but asks for an answer of this type, as `parsed`. Raises BadAnswer."""
        return run_sync(self._client.parse(type, model, input, fields))

    def resume(
        self, response_id: str, starting_after: int | None = None, **options: Unpack[CallOptions]
    ) -> SyncResponseStream:
        """The events of a background response, after the one with that `sequence_number`."""
        return SyncResponseStream(self._client.resume(response_id, starting_after, options))

    def wait(self, response_id: str, **options: Unpack[CallOptions]) -> Response:
        """Wait for a background response to end. It is given, or raised, as by `create`."""
        return run_sync(self._client.wait(response_id, options))

    def retrieve(self, response_id: str, **options: Unpack[CallOptions]) -> Response:
        """A stored response, whatever its status."""
        return run_sync(self._client.ask(Operation.retrieve(response_id), options))

    def cancel(self, response_id: str, **options: Unpack[CallOptions]) -> Response:
        """Stop a background response, and give it as it then stands."""
        return run_sync(self._client.ask(Operation.cancel(response_id), options))

    def delete(self, response_id: str, **options: Unpack[CallOptions]) -> None:
        """Have the server forget a stored response."""
        run_sync(self._client.ask(Operation.delete(response_id), options))

    def input_items(self, response_id: str, **options: Unpack[CallOptions]) -> list[dict[str, Any]]:
        """All the input of a stored response, oldest first."""
        return run_sync(self._client.input_items(response_id, options))

    def compact(
        self, *, model: str | None = None, input: Input | None = None, **fields: Any
    ) -> Response:
        """Shorten a history. The response's `output` is the start of a new `input`."""
        return run_sync(self._client.compact(model, input, fields))

    def close(self) -> None:
        """Close every connection. Requests in progress fail, and their tools are stopped."""
        run_sync(self._client.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        run_sync(self._client.close())
