"""The gateway's machine, which decides what to send upstream and what the model yields.

One reply may take several upstream requests. A compaction is first asked of the upstream's own
endpoint, and then of its model as a summary. A request that is refused for its encrypted reasoning
is sent again without it. An overload is retried, but by default only for a client that cannot retry
by itself.

The invariant is that a client never gets the same output twice. Once any of the upstream's output
has been passed on, a failure ends the reply.
"""

import ipaddress
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from jac_proto._support import jsontext
from jac_proto.errors import ConnectionLost, JacError, ModelError
from jac_proto.gateway.conversation import ReadFile, attachments_in, in_memory, to_translate
from jac_proto.gateway.policy import Plan, Policy, without_encrypted_reasoning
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
_KEY_ERROR_CODES = frozenset(
    {"invalid_api_key", "authentication_error", "auth_error", "permission_error", "401", "403"}
)
_MAY_QUOTE_REQUEST = StatusError, ResponseFailed, BadResponse
_DEFAULT_RETRY = RetryPolicy()


class Attempt(NamedTuple):
    """One request to send to the upstream."""

    operation: Operation
    """The request, to be sent on a `ResponsesConnection`."""
    delay: float = 0.0
    """The seconds to wait before sending it."""


class RequestSize(NamedTuple):
    """How much `Gateway.start` has to go through for one request."""

    json_values: int
    """About how many values are in the JSON of a Responses request, which the walls check."""
    items: int
    """How many items of the conversation have to be translated to Responses items."""
    file_bytes: int
    """About how many bytes of uploads may be read. It is 0 only if no upload will be read."""


class Gateway:
    """An operator's settings for one upstream Responses server. It does no I/O.

    Args:
        model: The upstream's name for a model, several such names, or a mapping from the names that
            clients use to the upstream's. With one model on offer, any name gets it. With several,
            a request that names none gets the first.
        options: Fields for every upstream request. They win over a client's, and None drops a
            field. The tools in `tools` are added to the client's.
        headers: Headers for every upstream request, which win over a client's.
        allow: The fields, tool types, item types and request headers that a client may send beyond
            the default list. `"*"` allows everything but headers.
        retry: The policy by which the gateway retries for every client. Without one, it retries
            only for JAC clients, since a Responses client retries by itself.
        limits: The limits on an upstream request, such as `max_body_size`.

    Raises:
        LocalProtocolError: No model is named, a name is not a string, or `options` is not JSON or
            has a field that the gateway sets itself.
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
        """The names of the models on offer, as clients use them."""

    def measure(self, request: ModelRequest) -> RequestSize:
        """Return the size of `request`, without decoding its JSON or reading its files.

        `start` takes time and memory in proportion to this size, so a caller on an event loop can
        use it to decide where to call `start`.
        """
        conversation, source = to_translate(request), request.as_read
        files = [part for part in attachments_in(conversation) if isinstance(part, StoredFile)]
        # The extra byte makes an empty file count, since it has to be opened too.
        file_bytes = sum([file.size + 1 for file in files])
        return RequestSize(
            json_values=source.values if isinstance(source, RequestSource) else 0,
            items=len(conversation),
            file_bytes=min(file_bytes, self._policy.limits.max_body_size),
        )

    def start(self, request: ModelRequest, read: ReadFile = in_memory) -> "UpstreamCall":
        """Begin the reply to `request`.

        Args:
            request: What the server has asked of its model.
            read: A function that returns the bytes of an upload in the conversation, or None if
                they are gone. The default knows only uploads that are held in memory.

        Raises:
            ModelError: The request may not go upstream, for example because it has a field that is
                not allowed or names a model that is not on offer.
        """
        plan = self._policy.plan(request, read)
        # A Responses client retries by itself, and a JAC client cannot.
        retry = self._retry or (_DEFAULT_RETRY if plan.over_jac else None)
        return UpstreamCall(self._policy, plan, retry)


class UpstreamCall:
    """The upstream requests of one reply. `Gateway.start` makes it.

    Send the request that `next_attempt` returns, and give the events of its response to `receive`,
    or the connection's error to `fail`. Pass what those two return on to the client. Repeat until
    `next_attempt` returns None or raises.
    """

    def __init__(self, policy: Policy, plan: Plan, retry: RetryPolicy | None) -> None:
        self.cause: JacError | None = None
        """The failure that ended the reply, for the operator's log. Clients are told less."""
        self.had_output = False
        """True once any output has been passed on. No request is sent again after that."""
        self._policy = policy
        self._plan = plan
        self._retry = retry
        self._retries = 0
        self._body = plan.body
        self._url_refusal = plan.url_refusal
        self._compacting = plan.compaction is not None
        self._next: Attempt | None = self._attempt()
        self._failure: ModelError | None = None
        self._began = False

    @property
    def needs_addresses(self) -> bool:
        """True if you should call `resolved` before the first attempt.

        The request then has a URL for the upstream to fetch. That is allowed only if the upstream
        is public, since a private one would fetch from inside the operator's network.
        """
        return self._url_refusal is not None

    def resolved(self, addresses: Iterable[str]) -> None:
        """Take the IP addresses of the upstream's host.

        Args:
            addresses: Every address that the host resolves to. The upstream counts as public only
                if there is at least one and all of them are public.

        Raises:
            ValueError: One of them is not an IP address.
        """
        public = [ipaddress.ip_address(address).is_global for address in addresses]
        if public and all(public):
            self._url_refusal = None

    def next_attempt(self) -> Attempt | None:
        """Return the next request to send, or None if the reply is over.

        Call it at the start, and again after each response's last event or failure.

        Raises:
            ModelError: The reply has failed. The error is fit to show to the client.
        """
        if failure := self._url_refusal or self._failure:
            raise failure
        attempt, self._next = self._next, None
        return attempt

    def receive(self, events: Sequence[Event]) -> Sequence[Output]:
        """Take the upstream's next events, and return what the model yields for them.

        A failure in the events is not raised here. `next_attempt` then retries or raises it.
        """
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
                outputs += self._finish_compaction(event.response)
        return outputs

    def fail(self, error: JacError | OSError) -> Sequence[Output]:
        """Take the failure of the last attempt, after which `next_attempt` retries or raises.

        Args:
            error: What went wrong. An `OSError`, such as a refused connection, counts as a lost
                connection. The client then gets a 502 that does not show the upstream's address.

        Returns:
            What the model still yields, such as the usage of the failed response.
        """
        if isinstance(error, OSError):
            error = ConnectionLost(f"the connection to the upstream failed: {error}")
        failure = as_model_error(error)
        if self._compacting and failure.should_retry is not False:
            # Servers say in many ways that they have no endpoint for compaction, so any failure
            # leads to a request for a summary. Any other trouble will fail that request too.
            return self._finish_compaction(Response())
        if isinstance(error, ResponseRefused):  # A model that declines has not failed.
            streamed = error.data if "response" in error.data else {}
            return self.receive([Finished(error.partial, "response.completed", streamed)])
        if not self.had_output:
            self._next = self._unencrypted_attempt(failure) or self._retry_attempt(error)
        if not self._next:
            if self._retry and self._retry.retries:
                failure.should_retry = False  # We have retried, so the client must not.
            if self._plan.confidential and isinstance(error, _MAY_QUOTE_REQUEST):
                # Servers quote the request in their errors, whole or in part.
                failure.args = ("the upstream request failed; the gateway's log says why",)
            self.cause, self._failure = error, failure
        usage = error.partial.usage if isinstance(error, ResponseError) else None
        return [usage] if usage else []

    def _attempt(self, delay: float = 0.0) -> Attempt:
        plan, model = self._plan, self._body["model"]
        if self._compacting:
            body = jsontext.dumps(plan.compaction)
            return Attempt(Operation(body, path="/compact", headers=plan.headers, model=model))
        operation = Operation(
            jsontext.dumps(self._body),
            headers=plan.headers,
            streamed=plan.streamed,
            max_output_tokens=whole_number(self._body, "max_output_tokens"),
            model=model,
        )
        return Attempt(operation, delay)

    def _finish_compaction(self, response: Response) -> list[Output]:
        """Return the items of the upstream's compaction, or ask for a summary if it made none."""
        self._compacting = False
        summaries = [item for item in response.output if item.get("type") == "compaction"]
        if summaries and all(member(item, "encrypted_content", str) for item in summaries):
            return [*response.output, *filter(None, [response.usage])]
        self._next = self._attempt()
        return []

    def _unencrypted_attempt(self, failure: ModelError) -> Attempt | None:
        """Return an attempt without encrypted reasoning, if that is what was refused."""
        if (body := without_encrypted_reasoning(self._body, failure, self._policy.limits)) is None:
            return None
        self._body = body
        return self._attempt()

    def _retry_attempt(self, error: JacError) -> Attempt | None:
        """Return another attempt at the same request, if the retry policy allows one."""
        # If the connection was lost after the response had begun, the model may still be at work,
        # and a retry would run it twice.
        delivered = self._began and not isinstance(error, StatusError | ResponseFailed)
        delay = self._retry.wait(error, self._retries, delivered) if self._retry else None
        self._retries += 1
        return None if delay is None else self._attempt(delay)

    def _pass_on(self, event: Any, outputs: list[Output]) -> None:
        """Add to `outputs` what the model yields for one event of the upstream's."""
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
            event = _without_fields(event, self._plan.private)
        if event.type:
            outputs.append(event)


def _without_fields(
    event: Finished | OtherEvent, private: Collection[str]
) -> Finished | OtherEvent:
    """Return `event` without the `private` fields of its response."""
    data: JSONObject = event.undecoded
    if not (response := member(data, "response", dict)):
        return event
    shown = {name: value for name, value in response.items() if name not in private}
    return attrs.evolve(event, data=data | {"response": shown}, raw=b"")


def as_model_error(error: JacError) -> ModelError:
    """Return the client's error for a failed upstream request, which shows no address or key."""
    if isinstance(error, ResponseFailed):
        failure = reported_error(error.data, None, {}, error.message)
        failure.status = failure.status or 502
        return _without_masked_key(failure)
    if isinstance(error, StatusError) and (error.status or 0) >= 400 and error.status != 407:
        failure = reported_error(error.data, error.status, error.headers, error.message)
        return _without_masked_key(failure)
    # The message of a redirect, or of our proxy's 407, could show an address.
    if isinstance(error, StatusError):
        return ModelError(f"upstream: HTTP {error.status}", status=502, code="upstream_error")
    if isinstance(error, ResponseCut) and error.code:
        # The model may still be at work, so a retry would run it twice.
        return ModelError(f"upstream: {error}", status=504, code=error.code, should_retry=False)
    if isinstance(error, ResponseError):
        return ModelError(f"upstream: {error}", status=502, code=error.code or "upstream_error")
    return ModelError("the upstream server cannot be reached", status=502, code="upstream_error")


def _without_masked_key(failure: ModelError) -> ModelError:
    """Replace the message of a refusal of our key, which often quotes the key's start and end."""
    if failure.status in (401, 403):
        failure.args = (f"the upstream server refused the gateway (HTTP {failure.status})",)
    elif not _KEY_ERROR_CODES.isdisjoint((failure.code, failure.type)):
        failure.args = ("the upstream server refused the gateway",)
    return failure
