"""What the gateway's model yields for the events of an upstream, and for its failure."""

from collections.abc import Collection, Sequence
from typing import Any

import attrs

from jac_proto.errors import JacError, ModelError
from jac_proto.model import Output
from jac_proto.responses.errors import (
    ResponseCut,
    ResponseError,
    ResponseFailed,
    ResponseRefused,
    StatusError,
)
from jac_proto.responses.events import Delta, Finished, OtherEvent
from jac_proto.responses.failure import reported_error
from jac_proto.responses.response import JSONObject, member

# A response repeats its request. Where the operator has set one of these, it may hold a secret.
_PRIVATE = frozenset(
    {"instructions", "tools", "prompt", "conversation", "metadata"}
    | {"user", "safety_identifier", "prompt_cache_key"}
)
# An error in a stream has no HTTP status. These codes and types say that it is about the key.
_KEY_REFUSALS = frozenset(
    {"invalid_api_key", "authentication_error", "auth_error", "permission_error", "401", "403"}
)


class Passage:
    """One upstream response on its way. `options` names the fields that the operator has set."""

    def __init__(self, model: str, options: Collection[str]) -> None:
        self.began = False
        self._model = model
        self._private = _PRIVATE.intersection(options)

    def outputs(self, events: Sequence[Any]) -> Sequence[Output]:
        """The events themselves, with a `Usage` before the last."""
        if self.began and len(events) == 1 and isinstance(events[0], Delta):
            return events
        outputs: list[Output] = []
        for event in events:
            if not self.began and event.type != "response.created":
                outputs.append({"type": "response.created", "response": {"model": self._model}})
            self.began = True
            if isinstance(event, Finished):
                outputs += filter(None, [event.response.usage])
                whole = {"type": "response.completed", "response": event.response.data}
                event = attrs.evolve(event, data=self._shown(event.data or whole))
            elif isinstance(event, OtherEvent) and self._private:
                event = attrs.evolve(event, data=self._shown(event.data))
            if event.type:
                outputs.append(event)
        return outputs

    def after(self, error: JacError) -> tuple[Sequence[Output], ModelError | None]:
        """What to yield after `error`, and what to raise. A model that declines has not failed."""
        if isinstance(error, ResponseRefused):
            streamed = error.data if "response" in error.data else {}
            return self.outputs([Finished(error.partial, "response.completed", streamed)]), None
        usage = error.partial.usage if isinstance(error, ResponseError) else None
        return [usage] if usage else [], as_model_error(error)

    def _shown(self, event: JSONObject) -> JSONObject:
        if not (self._private and (response := member(event, "response", dict))):
            return event
        return event | {"response": {k: v for k, v in response.items() if k not in self._private}}


def lacks_compaction(error: JacError) -> bool:
    """Whether a request for a compaction has failed because the upstream makes none."""
    return as_model_error(error).status in (404, 405, 501)


def as_model_error(error: JacError) -> ModelError:
    """A failed upstream request, in words that show neither its address nor its key."""
    if isinstance(error, ResponseFailed):
        failure = reported_error(error.data, None, {}, error.message)
        failure.status = failure.status or 502
        return _without_masked_key(failure)
    if isinstance(error, StatusError) and (error.status or 0) >= 400 and error.status != 407:
        failure = reported_error(error.data, error.status, error.headers, error.message)
        return _without_masked_key(failure)
    if isinstance(error, StatusError):  # A redirect or our proxy's 407, which shows an address.
        return ModelError(f"upstream: HTTP {error.status}", status=502, code="upstream_error")
    if isinstance(error, ResponseCut) and error.code:
        # The model may still be at work, and would run twice.
        return ModelError(f"upstream: {error}", status=504, code=error.code, should_retry=False)
    if isinstance(error, ResponseError):
        return ModelError(f"upstream: {error}", status=502, code=error.code or "upstream_error")
    return ModelError("the upstream server cannot be reached", status=502, code="upstream_error")


def _without_masked_key(failure: ModelError) -> ModelError:
    """Replace the message of a refusal of our key, which often quotes the key's start and end."""
    if failure.status in (401, 403):
        failure.args = (f"the upstream server refused the gateway (HTTP {failure.status})",)
    elif not _KEY_REFUSALS.isdisjoint((failure.code, failure.type)):
        failure.args = ("the upstream server refused the gateway",)
    return failure
