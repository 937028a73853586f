"""Maps UAI-1 exchanges to HTTP requests and responses, which any HTTP library can carry.

A client posts a packet. It gets 200 and the reply, or 202 and a status URL that it then polls. The
status URL is a secret, since whoever knows it can read the task's latest packet. Headers are any
mapping of strings, in any letter case.
"""

import contextlib
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote

import attrs

from jac_proto.errors import LocalProtocolError
from jac_proto.uai import issues
from jac_proto.uai.author import request_id
from jac_proto.uai.endpoint import Endpoint
from jac_proto.uai.envelope import (
    IntentRequest,
    IntentResponse,
    Packet,
    Party,
    Problem,
    SubError,
    TaskStatus,
)
from jac_proto.uai.exchange import Exchange, Received, Refused
from jac_proto.uai.forms import encode, parse
from jac_proto.uai.issues import InvalidPacket, Issue
from jac_proto.uai.registry import Binding
from jac_proto.uai.signing import Key, sign

_SIGNATURE_HEADER = "uai-signature"

Headers = Mapping[str, str]

_ANYONE = Party("unknown", "unknown")
_local_path = re.compile(r"/(?!/)[\w.~%!$&'()*+,;=:@/?-]*", re.ASCII).fullmatch
_unwanted = re.compile(r";q=0(\.0*)?(;|$)").search


@attrs.frozen
class HttpRequest:
    """What a client has to POST."""

    headers: dict[str, str]
    """The request's headers, with their names in lower case."""
    body: bytes
    """The encoded packet."""


@attrs.frozen
class HttpResponse:
    """What a server has to answer with."""

    status: int
    """The HTTP status."""
    headers: dict[str, str]
    """The response's headers, with their names in lower case."""
    body: bytes
    """The encoded packet."""


class HttpClient:
    """The asking side of UAI-1 over HTTP. It does no I/O.

    Args:
        endpoint: The endpoint that keeps track of the exchanges.
        binding: The name of the registry's binding to use. The default is its first.
        key: A private key, with which each packet is signed in the header `UAI-Signature`.

    Raises:
        LocalProtocolError: The registry has no such binding.
    """

    def __init__(
        self, endpoint: Endpoint, *, binding: str | None = None, key: Key | None = None
    ) -> None:
        bindings = endpoint.author.registry.bindings
        if binding is not None and binding not in bindings:
            raise LocalProtocolError(f"no binding {binding}; there are {', '.join(bindings)}")
        self._endpoint = endpoint
        self._binding = bindings[binding or next(iter(bindings))]
        self._key = key

    def post(self, request: Packet[Any], now: float) -> tuple[Exchange, HttpRequest]:
        """Open an exchange, and return it with the headers and body to POST.

        Args:
            request: A packet with an `IntentRequest`. If its answer was lost, post the same packet
                again before it expires.
            now: The current time.

        Raises:
            LocalProtocolError: `request` is not an intent request, or the endpoint refuses it.
            InvalidPacket: `request` does not fit its schema.
        """
        if not isinstance(request.body, IntentRequest):
            raise LocalProtocolError("only an intent request opens an exchange")
        headers, body = _encode_message(request, self._endpoint, self._binding, self._key)
        exchange = self._endpoint.exchange(request, now) or self._endpoint.send(request, now)
        assert exchange is not None
        return exchange, HttpRequest(headers | {"accept": self._binding.media_type}, body)

    def receive(
        self, exchange: Exchange, status: int, headers: Headers, body: bytes, now: float
    ) -> Received | Refused | None:
        """Take the answer to a POST or a poll. A bad answer never raises.

        Args:
            exchange: The exchange that was posted or polled.
            status: The response's status.
            headers: The response's headers.
            body: The response's body.
            now: The current time.

        Returns:
            `Received` or `Refused`, or None if the answer only repeats the latest packet.
        """
        author = self._endpoint.author
        self._endpoint.handle_timer(now)
        try:
            packet = parse(body, registry=author.registry, limits=author.limits)
        except InvalidPacket as error:
            cause = Issue("$", "invalid_packet", f"HTTP {status} came with no valid packet")
            return Refused("invalid_packet", [cause, *error.issues])
        if packet == exchange.last and packet.source.id != author.party.id:
            return None
        if request_id(packet) != exchange.request.message_id:
            # A server that could not read the request, or has forgotten it, cannot link to it.
            code, reason = "not_found", "it does not answer this request"
            if isinstance(packet.body, Problem):
                reason = f"the server says {issues.quote(packet.body.detail)}"
                code = packet.body.code if packet.body.code in author.registry.error_codes else code
            return Refused(code, [Issue("$", code, f"HTTP {status}: {reason}")], packet)
        return self._endpoint.receive(body, now, _header(headers, _SIGNATURE_HEADER))

    @staticmethod
    def status_path(headers: Headers) -> str | None:
        """Return the path to poll, from the `headers` of a 202.

        The result is None if there is no path, or if it could lead to another server.
        """
        location = _header(headers, "location") or ""
        return location if _local_path(location) else None


class HttpServer:
    """The answering side of UAI-1 over HTTP. It does no I/O.

    It answers in keyed JSON, unless the request's `Accept` names another binding's media type.

    Args:
        endpoint: The endpoint that keeps track of the exchanges.
        task_path: The start of each status URL. Give every GET under it to `poll`.
        key: A private key, with which each answer is signed in the header `UAI-Signature`.

    Raises:
        LocalProtocolError: `task_path` is not a path.
    """

    def __init__(
        self, endpoint: Endpoint, *, task_path: str = "/uai/tasks/", key: Key | None = None
    ) -> None:
        if not _local_path(task_path):
            raise LocalProtocolError("task_path must be a path, such as /uai/tasks/")
        self._endpoint = endpoint
        self._task_path = task_path
        self._key = key

    def receive(
        self, headers: Headers, body: bytes, now: float, *, requester: str | None = None
    ) -> Received | HttpResponse:
        """Take a POST. A bad request never raises.

        Args:
            headers: The request's headers.
            body: The request's body.
            now: The current time.
            requester: The name of the user whom your server has authenticated. If that user repeats
                a request that became a task, the response is the same acceptance.

        Returns:
            `Received` for you to act on and `answer`, or an `HttpResponse` to send without acting.
        """
        signature = _header(headers, _SIGNATURE_HEADER)
        outcome = self._endpoint.receive(body, now, signature, requester=requester)
        if isinstance(outcome, Received):
            return outcome
        if outcome.acceptance:
            return self._respond(outcome.acceptance, headers)
        author, packet = self._endpoint.author, outcome.packet
        errors = [SubError(issue.code, issue.message, issue.path) for issue in outcome.issues]
        problem = author.problem(outcome.code, str(outcome), errors)
        # An error linked to a replayed request would end the exchange that the first one opened.
        if packet and isinstance(packet.body, IntentRequest) and outcome.code != "replayed":
            # A reply is invalid if the request already has the highest sequence number.
            with contextlib.suppress(InvalidPacket):
                return self._respond(author.reply(packet, problem, now), headers)
        target = packet.source if packet else _ANYONE
        return self._respond(author.packet(target, problem, now), headers)

    def answer(
        self, exchange: Exchange, reply: Packet[Any], headers: Headers, now: float
    ) -> HttpResponse:
        """Record the first reply of an exchange, and return the response to its POST.

        Give later replies to `Endpoint.send`. If the exchange has expired meanwhile, the response
        is an `expired` error in place of the reply.

        Args:
            exchange: The exchange that `receive` gave.
            reply: Your reply. An acceptance makes the response a 202 with a status URL.
            headers: The headers of the POST.
            now: The current time.

        Raises:
            LocalProtocolError: The reply may not follow the exchange's latest packet.
        """
        self._endpoint.handle_timer(now)
        # The peer chose the expiry, so this is not the caller's mistake and must not raise.
        if exchange.state == "expired":
            detail = "the request expired before its answer was ready"
            error = self._endpoint.author.error(exchange.last, "expired", detail, now)
            return self._respond(error, headers)
        response = self._respond(reply, headers)
        self._endpoint.send(reply, now)
        return response

    def poll(self, path: str, headers: Headers, now: float) -> HttpResponse:
        """Return the response to a GET of a status URL.

        Args:
            path: The request's path.
            headers: The request's headers.
            now: The current time.

        Returns:
            A 202 with the latest packet while the task runs, and then its outcome. It is a 404 for
            a task that is unknown or has expired.
        """
        path = path.partition("?")[0]
        task_ref = unquote(path.removeprefix(self._task_path))
        if path.startswith(self._task_path) and (exchange := self._endpoint.task(task_ref, now)):
            return self._respond(exchange.last, headers)
        author = self._endpoint.author
        problem = author.problem("not_found", "there is no such task, or it has expired")
        return self._respond(author.packet(_ANYONE, problem, now), headers)

    def _respond(self, packet: Packet[Any], asked: Headers) -> HttpResponse:
        binding = _negotiate(self._endpoint.author.registry.bindings, _header(asked, "accept"))
        headers, body = _encode_message(packet, self._endpoint, binding, self._key)
        headers["cache-control"] = "no-store"
        match packet.body:
            case Problem(status=status):
                return HttpResponse(status, headers, body)
            case (
                IntentResponse(status="accepted")
                | TaskStatus(state="queued" | "running" | "blocked")
            ):
                task_ref = quote(packet.delivery.task_ref or "", safe="")
                return HttpResponse(202, headers | {"location": self._task_path + task_ref}, body)
        return HttpResponse(200, headers, body)


def _encode_message(
    packet: Packet[Any], endpoint: Endpoint, binding: Binding, key: Key | None
) -> tuple[dict[str, str], bytes]:
    """Return the headers and the body that carry a packet."""
    registry, limits = endpoint.author.registry, endpoint.author.limits
    headers = {"content-type": binding.media_type}
    if key:
        headers[_SIGNATURE_HEADER] = sign(packet, key, registry=registry, limits=limits)
    return headers, encode(packet, binding.form, registry=registry, limits=limits)


def _negotiate(bindings: Mapping[str, Binding], accept: str | None) -> Binding:
    """Return the first binding that `accept` names, or else the default."""
    by_type = {binding.media_type: binding for binding in bindings.values()}
    for offer in (accept or "").lower().replace(" ", "").split(","):
        media_type = offer.partition(";")[0]
        if media_type in by_type and not _unwanted(offer):
            return by_type[media_type]
    return next(iter(bindings.values()))


def _header(headers: Headers, name: str) -> str | None:
    return next((value for key, value in headers.items() if key.lower() == name), None)
