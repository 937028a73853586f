"""Where the driver reports its work to a tracer, without importing one.

`jac_bindings.otel` sets `tracer`. While it is None, each place that would make a span costs one
test. No method takes a prompt, an answer, a tool's arguments or an error's text, so a span cannot
hold content.
"""

from contextvars import Context
from typing import Protocol

from jac_proto._transport.http.url import Url
from jac_proto.model import ModelRequest, ToolCall
from jac_proto.responses import Response
from jac_proto.session.client_turn import TurnResult


class Span(Protocol):
    """Work that has begun."""

    @property
    def traceparent(self) -> str | None:
        """The header by which a server joins this span's trace."""

    def enter(self) -> None:
        """Make this the parent of later spans in the current context, which nothing else uses."""

    def end(
        self, result: Response | TurnResult | None = None, error: BaseException | None = None
    ) -> None:
        """Record the outcome. Only the first call counts."""


class Tracer(Protocol):
    """Starts spans. The parent of each is the current span of `context`, or else of the caller."""

    def turn(self, url: Url, model: str | None, session_id: str | None) -> Span:
        """Start the span of a JAC client's turn."""

    def run(self, context: Context) -> Span:
        """Start the span of a Responses client's tool loop."""

    def response(self, url: Url, model: str | None, context: Context | None) -> Span:
        """Start the span of a request for one response, with its retries."""

    def tool(self, call: ToolCall, context: Context) -> Span:
        """Start the span of one call of a tool."""

    def reply(self, request: ModelRequest) -> Span:
        """Start the span of a server's run of its model, as a child of the client's span."""


tracer: Tracer | None = None
