"""The ways in which a request can end without an answer."""

from collections.abc import Mapping

from jac_proto.errors import ConnectionLost, JacError
from jac_proto.responses.response import JSONObject, Response


class ResponseError(JacError):
    """A request failed. Its text is one printable line that holds no key or header."""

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


class StatusError(ResponseError):
    """The HTTP status is not a success. Redirects count, as none is followed."""


class ResponseFailed(ResponseError):
    """The server reported an error after a successful HTTP status."""


class ResponseRefused(ResponseError):
    """The model declined to answer, or a content filter stopped it."""


class ResponseCut(ResponseError, ConnectionLost):
    """The reply ended, or went silent, before the response was finished."""


class BadResponse(ResponseError):
    """The reply is not the Responses API, or went past one of our limits."""


class ResponseTimedOut(ResponseError, TimeoutError):
    """The call's own `timeout` has passed."""
