"""The Responses client for threads."""

from collections.abc import Iterable
from typing import Any, Self

from jac_bindings._driver.responses.client import AnyTool, BaseResponses, Call
from jac_bindings._driver.runtime.base import run_sync
from jac_bindings._driver.work.tools import check_tools
from jac_proto.responses import Event, Input, Response


class SyncResponseStream(Call):
    """The events of one request, which is sent on first use. Leaving the loop early is safe."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        while (event := next(self._pending, None)) is None:
            if not run_sync(self._refill()):
                raise StopIteration
        return event

    def result(self) -> Response:
        """Skip the remaining events, and give the last response."""
        return run_sync(self._result())

    def close(self) -> None:
        """Stop the request, if it is still running."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._close()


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
        """Ask for a whole response. `tools` are offered, not run; `fields` go as they are."""
        request, _ = self._prepare(model, input, tools, fields, stream=None)
        return run_sync(Call(self, request, None)._result())

    def stream(
        self,
        *,
        model: str | None = None,
        input: Input | None = None,
        tools: Iterable[AnyTool] = (),
        **fields: Any,
    ) -> SyncResponseStream:
        """Like `create`, but gives the response as it is made."""
        request, _ = self._prepare(model, input, tools, fields, stream=True)
        return SyncResponseStream(self, request, None)

    def run(
        self,
        *,
        model: str | None = None,
        input: Input | None = None,
        tools: Iterable[AnyTool] = (),
        **fields: Any,
    ) -> SyncResponseStream:
        """Like `stream`, but runs the tools that the model calls and asks again, until it stops."""
        request, toolbox = self._prepare(model, input, tools, fields, stream=True)
        return SyncResponseStream(self, request, check_tools(toolbox, blocking=True))

    def close(self) -> None:
        """Close every connection. Requests in progress fail."""
        run_sync(self._close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        run_sync(self._close())
