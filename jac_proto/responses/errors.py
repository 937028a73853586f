"""The errors of a Responses request, and how to read the one that a server reports."""

from collections.abc import Mapping
from contextlib import suppress

from jac_proto._support import jsontext
from jac_proto._support.request_ids import REQUEST_ID
from jac_proto.errors import ConnectionLost, JacError, ModelError
from jac_proto.responses.response import JSONObject, Response, member

# An error in a stream has no status of its own. These are the codes and types that imply one.
_STATUSES = {
    "insufficient_quota": 429,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "too_many_requests": 429,
    "server_error": 500,
    "overloaded_error": 503,
    "server_is_overloaded": 503,
    "service_unavailable_error": 503,
    "slow_down": 503,
    "context_length_exceeded": 400,
    "exceed_context_size_error": 400,
    "invalid_base64_image": 400,
    "invalid_image": 400,
    "invalid_image_format": 400,
    "invalid_image_url": 400,
    "invalid_prompt": 400,
    "invalid_request": 400,
    "invalid_request_error": 400,
    "image_file_too_large": 400,
    "image_parse_error": 400,
    "image_too_large": 400,
    "image_too_small": 400,
    "string_above_max_length": 400,
    "unsupported_image_media_type": 400,
}


class ResponseError(JacError):
    """A request ended without an answer. This is the base class of the client's other errors.

    Its text is one printable line, which does not show the key or your headers. Each argument
    becomes the attribute of the same name.

    Args:
        message: The error's text.
        status: The HTTP status.
        partial: The output that arrived before the failure.
        code: The server's error code, or the name of a limit.
        param: The request field that the server objects to.
        headers: The reply's headers.
        data: The server's JSON.
    """

    def __init__(
        self,
        message: str,
        status: int | None = None,
        partial: Response | None = None,
        code: str | None = None,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
        data: JSONObject | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        """The error's text."""
        self.status = status
        """The HTTP status, or None if no reply began."""
        self.partial = partial or Response()
        """The output that arrived before the failure."""
        self.code = code
        """The server's error code, or the name of the limit that was exceeded."""
        self.param = param
        """The request field that the server objects to."""
        self.headers = headers or {}
        """The reply's headers, with names in lower case."""
        self.data = data or {}
        """The server's JSON that ended the request, if any: an error's body, or an event."""

    @property
    def request_id(self) -> str | None:
        """The server's id for the request, by which its operator can find it in the log."""
        return self.headers.get(REQUEST_ID)


class StatusError(ResponseError):
    """The HTTP status is outside 2xx. That includes redirects, since none is followed.

    A 404 often means that the server has only Chat Completions.
    """


class ResponseFailed(ResponseError):
    """The server reported an error after a successful HTTP status."""


class ResponseRefused(ResponseError):
    """The model declined to answer, or a content filter stopped it."""


class ResponseCut(ResponseError, ConnectionLost):
    """The reply ended, or went silent, before the response was finished."""


class BadResponse(ResponseError):
    """The reply is not the Responses API, or it passed the limit that `code` names.

    A proxy's HTML page is an example of the first.
    """


class ResponseTimedOut(ResponseError, TimeoutError):
    """The call's own `timeout` has passed. This is also a `TimeoutError`."""


def reported_error(
    data: JSONObject, status: int | None, headers: Mapping[str, str], otherwise: str = ""
) -> ModelError:
    """Return the error that a server reports in `data`, which is a body or an event.

    If `status` is None, the error's code or type may imply one. `otherwise` is the message to use
    if the server gave none.
    """
    holder = member(data, "response", dict) or data
    detail = member(holder, "error", dict) or {**holder, "type": None}
    code, kind = detail.get("code"), member(detail, "type", str)
    message = member(detail, "message", str) or member(holder, "error", str) or otherwise
    return ModelError(
        message or "the response failed",
        status=status or _implied_status(data.get("status"), code, kind),
        code=str(code) if isinstance(code, str | int) else None,
        param=member(detail, "param", str) or None,
        type=kind or None,
        retry_after=_retry_after(headers),
        should_retry={"true": True, "false": False}.get(headers.get("x-should-retry", "")),
    )


def event_headers(event: JSONObject) -> dict[str, str]:
    """Return the headers, such as Retry-After, that an `error` event carries in its JSON.

    OpenAI puts them inside `error`, and some servers beside it.
    """
    headers = member(event, "headers", dict) | member(event.get("error"), "headers", dict)
    return {name.lower(): jsontext.as_text(value) for name, value in headers.items()}


def _retry_after(headers: Mapping[str, str]) -> float | None:
    """Return the seconds for which a reply's headers ask us to wait, if they do."""
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if (value := float(headers[name])) >= 0:
                return value / per_second
    if "retry-after" in headers and "date" in headers:
        # This module is slow to import, and few servers send a date.
        from email.utils import parsedate_to_datetime as parse

        # The date is measured against the server's own clock, because ours may differ.
        with suppress(ValueError, OverflowError):
            then, now = (parse(headers[n]).replace(tzinfo=None) for n in ("retry-after", "date"))
            return max(0.0, (then - now).total_seconds())
    return None


def _implied_status(*words: object) -> int | None:
    for word in map(str, words):
        if word in _STATUSES:
            return _STATUSES[word]
        if len(word) == 3 and word.isdecimal() and word[0] in "45":
            return int(word)
    return None
