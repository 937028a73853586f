"""The ways in which a request can end without an answer."""

import re
from collections.abc import Mapping

from jac_proto.errors import ConnectionLost, JacError
from jac_proto.responses.response import Response

_WORD = re.compile(r"[!-~]+")
_TELLING_LENGTH = 8


class ResponseError(JacError):
    """A request failed. Its text is one printable line that never holds the API key."""

    def __init__(
        self,
        message: str,
        status: int | None = None,
        partial: Response | None = None,
        code: str | None = None,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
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


def hide_key(text: str, key: str | None) -> str:
    """`text` without any word that holds `key` or a telling part of it. Servers do quote keys."""
    if not key:
        return text
    if len(key) < _TELLING_LENGTH:
        return re.sub(rf"(?<![A-Za-z0-9]){re.escape(key)}(?![A-Za-z0-9])", "[key]", text)
    parts = [key[at : at + _TELLING_LENGTH] for at in range(len(key) - _TELLING_LENGTH + 1)]
    return _WORD.sub(lambda word: "[key]" if any(p in word[0] for p in parts) else word[0], text)
