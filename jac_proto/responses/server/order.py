"""A request that has been read and checked: what the model is asked, and how to answer."""

from collections.abc import Callable, Iterable
from typing import Any

import attrs

from jac_proto.access import AccessRecord
from jac_proto.budget import Hold
from jac_proto.model import Memo, ModelRequest, ToolCall, Usage
from jac_proto.responses.server.history import StoredResponse
from jac_proto.responses.server.shared import Shared


@attrs.define(kw_only=True)
class Order:
    """All that a reply needs to know of its request."""

    shared: Shared
    id: str
    hold: Hold
    """What the request takes of its user's budget, until its answer has been sent."""
    request: ModelRequest
    settings: dict[str, Any]
    """The keys that every form of the response repeats."""
    stream: bool
    store: bool
    call_item: Callable[[ToolCall], dict[str, Any]]
    """A model's call as an item, in the form in which the client declared the tool."""
    record: StoredResponse | None
    """What is to be remembered, if anything is."""
    websocket: bool = False
    """Whether the request came in WebSocket mode, where a failure must be one message."""
    kept: bool = False
    """Whether the response ended well, so that `record` is whole."""
    stored: bool = False
    """Whether its user can fetch it."""

    def report(self, outcome: str, usage: Usage, started_at: float) -> None:
        """Record the response, which began at this wall time."""
        if on_record := self.shared.on_record:
            request, seconds = self.request, max(0.0, self.shared.wall_time() - started_at)
            tokens = usage.input_tokens, usage.output_tokens
            on_record(
                AccessRecord.of_model(
                    "response", request.user, outcome, seconds, request.model, tokens
                )
            )

    def keep(
        self, response: dict[str, Any], output: Iterable[dict[str, Any] | Memo], now: float
    ) -> bool:
        """Remember a response that did not fail. Tells whether its user can fetch it."""
        if self.record is None:
            return False
        self.record.end(response if self.store else None, output)
        self.kept = True
        self.stored = self.store and self.shared.history.keep(self.request.user, self.record, now)
        return self.stored
