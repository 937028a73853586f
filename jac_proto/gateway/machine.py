"""The gateway's machine: which requests one reply takes, and what its model yields.

One reply may take several upstream requests. A compaction is asked for first at the upstream's own
endpoint, and then as a summary. A request that is refused for its encrypted reasoning is asked
again more simply. An overload is retried, but only for a client that cannot retry by itself.

The invariant is that nothing is said twice: once the upstream's output has been passed on, a
failure ends the reply.
"""

import ipaddress
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from jac_proto._support import jsontext
from jac_proto.errors import JacError, ModelError
from jac_proto.gateway.conversation import ReadFile, attachments_in, in_memory, to_translate
from jac_proto.gateway.policy import Plan, Policy, without_sealing
from jac_proto.limits import DEFAULT_LIMITS, Limits
from jac_proto.model import ModelRequest, Output, StoredFile
from jac_proto.responses.client.operation import Operation
from jac_proto.responses.client.retry import RetryPolicy
from jac_proto.responses.errors import (
    BadResponse,
    ResponseCut,
    ResponseError,
    ResponseFailed,
    ResponseRefused,
    StatusError,
    reported_error,
)
from jac_proto.responses.events import Delta, Event, Failed, Finished, OtherEvent, is_output
from jac_proto.responses.response import JSONObject, Response, member, whole_number
from jac_proto.responses.server.source import RequestSource

# An error in a stream has no HTTP status. These codes and types say that it is about the key.
_KEY_REFUSALS = frozenset(
    {"invalid_api_key", "authentication_error", "auth_error", "permission_error", "401", "403"}
)
_VALUES_TO_TRANSLATE = 20  # Translating an item costs about as much as judging so many.
_QUOTING = StatusError, ResponseFailed, BadResponse
_DEFAULT_RETRY = RetryPolicy()


class Attempt(NamedTuple):
    """A request to send to the upstream, after `delay` seconds."""

    operation: Operation
    delay: float = 0.0


class Gateway:
    """An operator's settings for one upstream.

    `model` is the upstream's name for a model, several such names, or a mapping from the names
    that clients use to the upstream's. `options` are fields for every upstream request; they win
    over a client's, and None drops one. `allow` names the fields, tool types, item types and
    request headers that may pass the walls. `headers` go with every upstream request, and win over
    a client's. With `retry`, the gateway retries for every client, and without it only for JAC
    clients. Raises LocalProtocolError for a bad setting.
    """

    def __init__(
        self,
        model: str | Sequence[str] | Mapping[str, str],
        *,
        options: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        allow: Collection[str] = (),
        retry: RetryPolicy | None = None,
        limits: Limits = DEFAULT_LIMITS,
    ) -> None:
        self._policy = Policy(model, options or {}, headers or {}, allow, limits)
        self._retry = retry
        self.names = tuple(self._policy.models)
        """The names of the models on offer."""

    def work(self, request: ModelRequest) -> tuple[int, int]:
        """About how many JSON values `start` will look at, and how many file bytes it may read."""
        conversation = to_translate(request)
        files = [part for part in attachments_in(conversation) if isinstance(part, StoredFile)]
        size = min(sum([file.size + 1 for file in files]), self._policy.limits.max_body_size)
        source = request.as_read
        sent = source.values if isinstance(source, RequestSource) else 0
        return _VALUES_TO_TRANSLATE * len(conversation) + sent, size

    def start(self, request: ModelRequest, read: ReadFile = in_memory) -> "UpstreamCall":
        """Begin the reply to `request`. Raises ModelError if the request may not go upstream.

        `read` gives the bytes of a file in the conversation, or None if they are gone.
        """
        plan = self._policy.plan(request, read)
        # A Responses client retries by itself, and a JAC client cannot.
        retry = self._retry or (_DEFAULT_RETRY if plan.over_jac else None)
        return UpstreamCall(self._policy, plan, retry)


class UpstreamCall:
    """The upstream requests of one reply. `Gateway.start` makes it.

    Send each `next_attempt`, give that reply's events to `receive`, and yield what it returns.
    """

    def __init__(self, policy: Policy, plan: Plan, retry: RetryPolicy | None) -> None:
        self.cause: JacError | None = None
        """Why the upstream failed, for the operator's log. Clients are told less."""
        self.had_output = False
        """Some output has been passed on. From now on, `receive` returns a delta as it is."""
        self._policy = policy
        self._plan = plan
        self._retry = retry
        self._retries = 0
        self._body = plan.body
        self._fetch = plan.fetch
        self._compacting = plan.compaction is not None
        self._next: Attempt | None = self._attempt()
        self._failure: ModelError | None = None
        self._began = False

    @property
    def needs_addresses(self) -> bool:
        """True if the request has a URL for the upstream to fetch, which only a public one may."""
        return self._fetch is not None

    def resolved(self, addresses: Iterable[str]) -> None:
        """Give the IP addresses of the upstream's host. With none, it counts as private."""
        public = [ipaddress.ip_address(address).is_global for address in addresses]
        if public and all(public):
            self._fetch = None

    def next_attempt(self) -> Attempt | None:
        """The next request to send, or None if the reply is over. Raises ModelError if it failed.

        Call it at the start, and again after each reply's last event.
        """
        if failure := self._fetch or self._failure:
            raise failure
        attempt, self._next = self._next, None
        return attempt

    def receive(self, events: Sequence[Event]) -> Sequence[Output]:
        """Take the upstream's next events, and return what the model yields for them."""
        if self.had_output and len(events) == 1 and isinstance(events[0], Delta):
            return (events[0],)
        outputs: list[Output] = []
        for event in events:
            if isinstance(event, Failed):
                outputs += self.fail(event.error)
            elif isinstance(event, Finished) and event.response.running:
                outputs += self.fail(BadResponse("the response has not finished"))
            elif not self._compacting:
                self._pass_on(event, outputs)
            elif isinstance(event, Finished):
                outputs += self._compacted(event.response)
        return outputs

    def fail(self, error: JacError) -> Sequence[Output]:
        """Take the failure of the last attempt, such as a connection that could not be opened."""
        failure = as_model_error(error)
        if self._compacting and failure.should_retry is not False:
            # Servers say in many ways that they have no such endpoint. If the trouble is another,
            # the request for a summary will meet it too.
            return self._compacted(Response())
        if isinstance(error, ResponseRefused):  # A model that declines has not failed.
            streamed = error.data if "response" in error.data else {}
            return self.receive([Finished(error.partial, "response.completed", streamed)])
        if not self.had_output:
            self._next = self._simpler(failure) or self._again(error)
        if not self._next:
            if self._retry and self._retry.retries:
                failure.should_retry = False  # We have retried, so the client must not.
            if self._plan.confidential and isinstance(error, _QUOTING):
                # Servers quote the request in their errors, whole or in part.
                failure.args = ("the upstream request failed; the gateway's log says why",)
            self.cause, self._failure = error, failure
        usage = error.partial.usage if isinstance(error, ResponseError) else None
        return [usage] if usage else []

    def _attempt(self, delay: float = 0.0) -> Attempt:
        plan = self._plan
        if self._compacting:
            body = jsontext.dumps(plan.compaction)
            return Attempt(Operation(body, path="/compact", headers=plan.headers))
        operation = Operation(
            jsontext.dumps(self._body),
            headers=plan.headers,
            streamed=plan.streamed,
            max_output_tokens=whole_number(self._body, "max_output_tokens"),
        )
        return Attempt(operation, delay)

    def _compacted(self, response: Response) -> list[Output]:
        """The upstream's own compaction. If `response` is none, ask the model for a summary."""
        self._compacting = False
        summaries = [item for item in response.output if item.get("type") == "compaction"]
        if summaries and all(member(item, "encrypted_content", str) for item in summaries):
            return [*response.output, *filter(None, [response.usage])]
        self._next = self._attempt()
        return []

    def _simpler(self, failure: ModelError) -> Attempt | None:
        if (body := without_sealing(self._body, failure, self._policy.limits)) is None:
            return None
        self._body = body
        return self._attempt()

    def _again(self, error: JacError) -> Attempt | None:
        # If the link was lost after the response had begun, the model may still be at work.
        delivered = self._began and not isinstance(error, StatusError | ResponseFailed)
        delay = self._retry.wait(error, self._retries, delivered) if self._retry else None
        self._retries += 1
        return None if delay is None else self._attempt(delay)

    def _pass_on(self, event: Any, outputs: list[Output]) -> None:
        if not self._began:
            self._began = True
            if event.type != "response.created":
                model = self._body["model"]
                outputs.append({"type": "response.created", "response": {"model": model}})
        self.had_output = self.had_output or is_output(event)
        if isinstance(event, Finished):
            if self._body is not self._plan.body:
                self._policy.learn(self._plan.body, self._body)
            if usage := event.response.usage:
                outputs.append(usage)
            if not event.undecoded:  # The upstream did not stream.
                whole = {"type": "response.completed", "response": event.response.data}
                event = attrs.evolve(event, data=whole)
        if self._plan.private and isinstance(event, Finished | OtherEvent):
            event = _without(event, self._plan.private)
        if event.type:
            outputs.append(event)


def _without(event: Finished | OtherEvent, private: Collection[str]) -> Finished | OtherEvent:
    """`event` without these fields of its response, which repeat settings of the operator's."""
    data: JSONObject = event.undecoded
    if not (response := member(data, "response", dict)):
        return event
    shown = {name: value for name, value in response.items() if name not in private}
    return attrs.evolve(event, data=data | {"response": shown}, raw=b"")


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
