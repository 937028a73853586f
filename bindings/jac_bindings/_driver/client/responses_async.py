"""The public methods of the Responses client, for asyncio and trio.

`scripts/unasync.py` generates `responses_blocking.py` from this file, docstrings and all, so each
docstring must be true of threads too.
"""

import itertools
from collections.abc import Iterable
from time import monotonic
from typing import Any, Self, TypeVar, Unpack

from jac_bindings._driver.client.responses import (
    AnyTool,
    BaseResponses,
    CallOptions,
    CheckedOptions,
    RequestFields,
    ResponseFeed,
)
from jac_bindings._driver.feed import AsyncReader
from jac_proto.errors import LocalProtocolError
from jac_proto.model import Usage
from jac_proto.responses import (
    Event,
    Input,
    Operation,
    ParsedResponse,
    Response,
    ToolLoop,
    build_request,
)
from jac_proto.responses.client.operation import ItemPages
from jac_proto.responses.client.parsed import parse_answer, with_answer_format
from jac_proto.tools import Approve
from jac_proto.tools.annotations import AnswerType

T = TypeVar("T")


class AsyncResponseStream(AsyncReader[Event]):
    """The events of one call to `stream`, `run` or `resume`. The request is sent on first use.

    Read it with `async for`. One task or thread reads it, and any may close it. A failure is raised
    after the events that came before it, and is one of those that `Responses.create` raises.

    Closing the stream closes its connection, which tells the server to stop, and cancels its tools.
    So does leaving its `async with` block, dropping it, or cancelling or interrupting a wait on it.
    """

    def __init__(self, feed: ResponseFeed) -> None:
        super().__init__(feed)
        self._call = feed

    @property
    def history(self) -> list[dict[str, Any]]:
        """The input and every finished item since, as JSON. A later request can start with it."""
        return self._call.loop.snapshot()

    @property
    def usage(self) -> Usage:
        """The tokens of all the responses so far."""
        return self._call.loop.usage

    async def result(self) -> Response:
        """Skip the remaining events, and return the last response.

        Cancelling or interrupting this wait closes the stream.

        Raises:
            ResponseError: The request failed after any retries. The subclass says how.
            ConnectionLost: The server could not be reached.
            HandshakeError: The server's certificate is not trusted, or a proxy refused a tunnel.
            LocalProtocolError: The stream or its client was closed before the end.
        """
        return await self._call.result()

    async def close(self) -> None:
        """Stop the request or its tools, if they are still running. This does not wait."""
        self._call.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        self._call.close()


class AsyncResponses(BaseResponses):
    """A client for one server that has `POST /v1/responses`.

    The tasks of one event loop may share a client. On the threads binding, any threads may. A
    forked child opens connections of its own.
    """

    async def create(
        self,
        *,
        model: str | None = None,
        input: Input | None = None,
        tools: Iterable[AnyTool] = (),
        **fields: Unpack[RequestFields],
    ) -> Response:
        """Ask for a response, and wait for the whole of it.

        Cancelling or interrupting the call closes its connection, which tells the server to stop.

        Args:
            model: The model's name. If it is None, the request names none.
            input: A string, or a list of items. Strings, images and files that stand together
                become one message from the user.
            tools: Functions, `Tool`s, `ToolSpec`s or the API's own JSON. They are offered, not run,
                and the model's calls are in the response's `calls`.
            **fields: Other `RequestFields`, such as `instructions`. They go to the server as
                they are, and those that are None are left out. The exceptions are `timeout`,
                `extra_headers` and `extra_body`, which `CallOptions` describes.

        Returns:
            The response. If it ran out of tokens, its `status` is `incomplete`.

        Raises:
            ResponseError: The request failed after any retries. The subclass says how.
            ConnectionLost: The server could not be reached.
            HandshakeError: The server's certificate is not trusted, or a proxy refused a tunnel.
            LocalProtocolError: An argument is wrong, or the client is closed.
        """
        return await self._start(model, input, tools, fields, stream=False).result()

    def stream(
        self,
        *,
        model: str | None = None,
        input: Input | None = None,
        tools: Iterable[AnyTool] = (),
        **fields: Unpack[RequestFields],
    ) -> AsyncResponseStream:
        """Ask for a response, and get its events as they are made.

        Args:
            model: The model's name. If it is None, the request names none.
            input: A string, or a list of items. Strings, images and files that stand together
                become one message from the user.
            tools: Functions, `Tool`s, `ToolSpec`s or the API's own JSON. They are offered, not run,
                and the model's calls are in the response's `calls`.
            **fields: Other `RequestFields`, such as `instructions`. They go to the server as
                they are, and those that are None are left out. The exceptions are `timeout`,
                `extra_headers` and `extra_body`, which `CallOptions` describes.

        Returns:
            A stream, which sends the request on first use. Its last event is `Finished`.

        Raises:
            LocalProtocolError: An argument is wrong. Other failures are raised by the stream.
        """
        return AsyncResponseStream(self._start(model, input, tools, fields))

    def run(
        self,
        *,
        model: str | None = None,
        input: Input | None = None,
        tools: Iterable[AnyTool] = (),
        approve: Approve | None = None,
        max_tool_rounds: int | None = None,
        **fields: Unpack[RequestFields],
    ) -> AsyncResponseStream:
        """Like `stream`, but run the tools that the model calls and ask again, until it stops.

        Args:
            model: The model's name. If it is None, the request names none.
            input: A string, or a list of items. Strings, images and files that stand together
                become one message from the user.
            tools: Functions or `Tool`s to run. A `ToolSpec` or the API's own JSON is only offered.
            approve: Is asked about each call, and the tool runs only if it returns True.
            max_tool_rounds: Replaces the client's limit of that name for this call. A round past
                the limit makes the stream raise `BadResponse`.
            **fields: Other `RequestFields`, such as `instructions`. They go to the server as
                they are, and those that are None are left out. The exceptions are `timeout`,
                `extra_headers` and `extra_body`, which `CallOptions` describes.

        Returns:
            A stream of every round's events, with a `ToolRan` for each call that is answered.

        Raises:
            LocalProtocolError: An argument is wrong. Other failures are raised by the stream.
        """
        return AsyncResponseStream(
            self._start(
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
        self,
        type: type[T],
        *,
        model: str | None = None,
        input: Input | None = None,
        **fields: Unpack[RequestFields],
    ) -> ParsedResponse[T]:
        """Like `create`, but ask for an answer of a given type.

        Cancelling or interrupting the call closes its connection, which tells the server to stop.

        Args:
            type: Any type that a tool can take, such as a dataclass or a pydantic model.
            model: The model's name. If it is None, the request names none.
            input: A string, or a list of items. Strings, images and files that stand together
                become one message from the user.
            **fields: Other `RequestFields`, such as `instructions`. They go to the server as
                they are, and those that are None are left out. The exceptions are `timeout`,
                `extra_headers` and `extra_body`, which `CallOptions` describes.

        Returns:
            The response, with the answer as a value of `type` in `parsed`.

        Raises:
            BadAnswer: The answer is not of the type, or was cut short.
            ResponseError: The request failed after any retries. The subclass says how.
            ConnectionLost: The server could not be reached.
            HandshakeError: The server's certificate is not trusted, or a proxy refused a tunnel.
            LocalProtocolError: An argument is wrong, or the client is closed.
        """
        if (given := dict[str, Any](fields)).pop("tools", None):
            raise LocalProtocolError("parse() runs no tools; call run(), and parse its history")
        answer = AnswerType(type)
        call = self._start(model, input, (), with_answer_format(answer, given), stream=False)
        return parse_answer(answer, await call.result(), self._remote.limits)

    def resume(
        self, response_id: str, starting_after: int | None = None, **options: Unpack[CallOptions]
    ) -> AsyncResponseStream:
        """Get the events of a background response, for instance in another process.

        Args:
            response_id: The response's `id`.
            starting_after: The `sequence_number` of the last event that you have had, if any.

        Keyword Args:
            timeout (float | None): Seconds for the whole call, with its retries.
            extra_headers (Mapping[str, str] | None): Headers that win over the client's.
            extra_body (Mapping[str, Any] | None): Refused, since this request has no body.

        Returns:
            A stream, which sends the request on first use. Closing it does not stop the response.

        Raises:
            LocalProtocolError: An argument is wrong. Other failures are raised by the stream.
        """
        checked, loop = self._only_options(options), ToolLoop({}, self._remote.limits)
        first = checked.apply_to(Operation.resume(response_id, starting_after))
        return AsyncResponseStream(ResponseFeed(self._pool, loop, first, checked.timeout))

    async def wait(self, response_id: str, **options: Unpack[CallOptions]) -> Response:
        """Poll a background response until it has ended, and return or raise as `create` would.

        Cancelling or interrupting this wait does not stop the response. Use `cancel` for that.

        Args:
            response_id: The response's `id`.

        Keyword Args:
            timeout (float | None): Seconds for the whole call, with its retries.
            extra_headers (Mapping[str, str] | None): Headers that win over the client's.
            extra_body (Mapping[str, Any] | None): Refused, since this request has no body.

        Raises:
            ResponseError: The request failed after any retries. The subclass says how.
            ConnectionLost: The server could not be reached.
            HandshakeError: The server's certificate is not trusted, or a proxy refused a tunnel.
            LocalProtocolError: An argument is wrong, or the client is closed.
        """
        checked, polls = self._only_options(options), itertools.count()
        poll = Operation.retrieve(response_id, judged=True)
        with self._exchange(poll, checked) as exchange:
            while (response := await exchange.result()).running:
                await exchange.scope.sleep(self._remote.retry.poll_wait(next(polls)))
                exchange.machine.follow_with(poll)
            return response

    async def retrieve(self, response_id: str, **options: Unpack[CallOptions]) -> Response:
        """Return a stored response, whatever its status. One that has failed raises nothing.

        Cancelling or interrupting the call closes its connection.

        Args:
            response_id: The response's `id`.

        Keyword Args:
            timeout (float | None): Seconds for the whole call, with its retries.
            extra_headers (Mapping[str, str] | None): Headers that win over the client's.
            extra_body (Mapping[str, Any] | None): Refused, since this request has no body.

        Raises:
            ResponseError: The request failed after any retries. The subclass says how.
            ConnectionLost: The server could not be reached.
            HandshakeError: The server's certificate is not trusted, or a proxy refused a tunnel.
            LocalProtocolError: An argument is wrong, or the client is closed.
        """
        return await self._ask(Operation.retrieve(response_id), self._only_options(options))

    async def cancel(self, response_id: str, **options: Unpack[CallOptions]) -> Response:
        """Stop a background response, and return it as it then stands.

        Cancelling or interrupting the call closes its connection, and the response may then still
        be running.

        Args:
            response_id: The response's `id`.

        Keyword Args:
            timeout (float | None): Seconds for the whole call, with its retries.
            extra_headers (Mapping[str, str] | None): Headers that win over the client's.
            extra_body (Mapping[str, Any] | None): Fields for the request's JSON.

        Raises:
            ResponseError: The request failed after any retries. The subclass says how.
            ConnectionLost: The server could not be reached.
            HandshakeError: The server's certificate is not trusted, or a proxy refused a tunnel.
            LocalProtocolError: An argument is wrong, or the client is closed.
        """
        return await self._ask(Operation.cancel(response_id), self._only_options(options))

    async def delete(self, response_id: str, **options: Unpack[CallOptions]) -> None:
        """Have the server forget a stored response.

        Cancelling or interrupting the call closes its connection, and the response may then still
        be stored.

        Args:
            response_id: The response's `id`.

        Keyword Args:
            timeout (float | None): Seconds for the whole call, with its retries.
            extra_headers (Mapping[str, str] | None): Headers that win over the client's.
            extra_body (Mapping[str, Any] | None): Refused, since this request has no body.

        Raises:
            ResponseError: The request failed after any retries. The subclass says how.
            ConnectionLost: The server could not be reached.
            HandshakeError: The server's certificate is not trusted, or a proxy refused a tunnel.
            LocalProtocolError: An argument is wrong, or the client is closed.
        """
        await self._ask(Operation.delete(response_id), self._only_options(options))

    async def input_items(
        self, response_id: str, **options: Unpack[CallOptions]
    ) -> list[dict[str, Any]]:
        """Fetch every page of a stored response's input, and return the items, oldest first.

        Cancelling or interrupting the call closes its connection.

        Args:
            response_id: The response's `id`.

        Keyword Args:
            timeout (float | None): Seconds for the whole call, with its retries.
            extra_headers (Mapping[str, str] | None): Headers that win over the client's.
            extra_body (Mapping[str, Any] | None): Refused, since this request has no body.

        Raises:
            ResponseError: The request failed after any retries. The subclass says how.
            ConnectionLost: The server could not be reached.
            HandshakeError: The server's certificate is not trusted, or a proxy refused a tunnel.
            LocalProtocolError: An argument is wrong, or the client is closed.
        """
        checked, pages = self._only_options(options), ItemPages(response_id, self._remote.limits)
        with self._exchange(Operation.input_items(response_id), checked) as exchange:
            while next_page := pages.receive(await exchange.result()):
                exchange.machine.follow_with(next_page)
        return pages.items

    async def compact(
        self,
        *,
        model: str | None = None,
        input: Input | None = None,
        **fields: Unpack[RequestFields],
    ) -> Response:
        """Have the server shorten a history.

        Cancelling or interrupting the call closes its connection, which tells the server to stop.

        Args:
            model: The model's name. If it is None, the request names none.
            input: The history, such as a stream's `history`.
            **fields: Other `RequestFields`, such as `instructions`. They go to the server as
                they are, and those that are None are left out. The exceptions are `timeout`,
                `extra_headers` and `extra_body`, which `CallOptions` describes.

        Returns:
            A response whose `output` stands in for the history, at the start of a later `input`.

        Raises:
            ResponseError: The request failed after any retries. The subclass says how.
            ConnectionLost: The server could not be reached.
            HandshakeError: The server's certificate is not trusted, or a proxy refused a tunnel.
            LocalProtocolError: An argument is wrong, or the client is closed.
        """
        options = CheckedOptions(self._remote, given := dict[str, Any](fields))
        request = {**build_request(model=model, input=input, **given), **options.body}
        return await self._ask(Operation.compact(request), options)

    async def close(self) -> None:
        """Close every connection. Requests in progress fail, and their tools are stopped.

        This waits for at most `close_timeout` for the client's tasks or threads to end. The
        connections are closed even if that wait is cancelled or interrupted.

        Raises:
            LocalProtocolError: The client was used on another event loop.
        """
        self._open = False
        if pool := self._existing_pool():
            pool.close()
            await pool.rt.join(monotonic() + self._remote.limits.close_timeout)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    async def _ask(self, operation: Operation, options: CheckedOptions) -> Response:
        with self._exchange(operation, options) as exchange:
            return await exchange.result()
